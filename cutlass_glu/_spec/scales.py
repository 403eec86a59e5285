"""The forms that the scales of a float8 weight may have. `bindings/weights.h` knows the same ones."""

from typing import Any

import torch
from torch import Tensor

BLOCK = 128
SCALES = {"w": "w_scale", "v": "v_scale", "down": "down_scale"}  # The fields of a Layer.


def check_dtypes(name: str, data: Tensor, scale: Tensor) -> None:
    if data.dtype != torch.float8_e4m3fn:
        raise TypeError(f"{name}.data has dtype {data.dtype}; expected torch.float8_e4m3fn")
    if not scale.is_floating_point():
        raise TypeError(
            f"{name}.scale has dtype {scale.dtype}; expected a float dtype, such as torch.float32, "
            "torch.bfloat16 or torch.float8_e8m0fnu"
        )


def scale_form(name: str, data: Tensor, scale: Tensor, layout: str | None) -> str:
    """What each scale is for: the `tensor`, a `row`, a `block` or a `branch`."""
    *experts, rows, columns = data.shape
    blocks = [-(-rows // BLOCK), -(-columns // BLOCK)]
    forms = {"tensor": [1, 1], "row": [rows, 1]}
    if not layout or rows % (2 * BLOCK) == 0:
        forms["block"] = blocks
    if layout:
        forms["branch"] = [2, 1]
    if scale.numel() == 1:
        return "tensor"
    found = [*scale.shape]
    has_right_start = found[:-2] in (experts, [1] * len(experts))
    if layout == "interleaved" and found[-2:] == forms.get("block") == forms["branch"]:
        raise ValueError(
            f"{name}.scale has shape {found}, which could be for blocks or for interleaved branches; "
            f"expected {[*experts, rows, 1]}, with a scale for each row"
        )
    for form, sizes in forms.items():
        if has_right_start and found[-2:] == sizes:
            return form
    if has_right_start and found[-2:] == blocks:
        raise ValueError(
            f"{name} is merged and has block scales, but its N of {rows // 2} is no multiple of {BLOCK}; "
            "checkpoints disagree on where its second half's blocks start, so pass w and v apart"
        )
    listed = ", ".join(f"{[*experts, *sizes]} for each {form}" for form, sizes in forms.items())
    shared = ", each of which may have 1 in place of E" * bool(experts)
    raise ValueError(f"{name}.scale has shape {found}; expected a single element, or {listed}{shared}")


def full_scale(data: Tensor, scale: Tensor, form: str, layout: Any) -> Tensor:
    """For rows or for blocks, and with the weight's own E."""
    *experts, rows, _ = data.shape
    if form == "branch" and layout == "interleaved":
        scale = scale.tile(rows // 2, 1)
    elif form == "branch":
        scale = scale.repeat_interleave(rows // 2, -2)
    elif scale.numel() == 1:
        scale = scale.reshape(1, 1)
    return scale.expand(*experts, *(scale.shape[-2:] if form == "block" else (rows, 1)))
