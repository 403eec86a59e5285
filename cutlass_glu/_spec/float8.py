"""Weights in float8: their record, the forms of their scales, and the check of a call that has them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .formula import widened
from .layer import Layer, autocast_dtype, autocast_target, check, check_place, check_type

BLOCK = 128
_WEIGHTS = ("w", "v", "down")
_HALVES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True, eq=False)
class Float8Weight:
    """A weight that stands for `data * scale`. Neither tensor is cast by autocast or given a gradient.

    Args:
        data: `float8_e4m3fn`, with the weight's shape of `[N, K]`.
        scale: Of any float dtype. It is one number, or `[N, 1]` for rows, or `[ceil(N/128), ceil(K/128)]`
            for blocks. A merged weight may also have `[2, 1]`, for its branches. Experts add a leading
            E or 1.
    """

    data: Tensor
    scale: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.data.shape


Float8Weight.__module__ = "cutlass_glu"  # As pickles will name it.


def float8_weights(layer: Layer) -> dict[str, Float8Weight]:
    return {name: one for name in _WEIGHTS if isinstance(one := getattr(layer, name), Float8Weight)}


def _check_parts(name: str, weight: Float8Weight, x: Tensor) -> None:
    for part, tensor in (("data", weight.data), ("scale", weight.scale)):
        check_type(f"{name}.{part}", tensor)
        check_place(f"{name}.{part}", tensor, x)
    if weight.data.dtype != torch.float8_e4m3fn:
        raise TypeError(f"{name}.data has dtype {weight.data.dtype}; expected torch.float8_e4m3fn")
    if not weight.scale.is_floating_point():
        raise TypeError(
            f"{name}.scale has dtype {weight.scale.dtype}; expected a float dtype, such as torch.float32, "
            "torch.bfloat16 or torch.float8_e8m0fnu"
        )


def _scale_form(name: str, weight: Float8Weight, layout: str | None) -> str:
    """What each scale is for."""
    *experts, rows, columns = weight.shape
    blocks = [-(-rows // BLOCK), -(-columns // BLOCK)]
    forms = {"tensor": [1, 1], "row": [rows, 1]}
    if not layout or rows % (2 * BLOCK) == 0:
        forms["block"] = blocks
    if layout:
        forms["branch"] = [2, 1]
    if weight.scale.numel() == 1:
        return "tensor"
    found = [*weight.scale.shape]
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


def _with_full_scale(weight: Float8Weight, form: str, layout: Any) -> Float8Weight:
    *experts, rows, _ = weight.shape
    scale = widened(weight.scale.detach())
    if form == "branch" and layout == "interleaved":
        scale = scale.tile(rows // 2, 1)
    elif form == "branch":
        scale = scale.repeat_interleave(rows // 2, -2)
    elif scale.numel() == 1:
        scale = scale.reshape(1, 1)
    sizes = scale.shape[-2:] if form == "block" else (rows, 1)
    return Float8Weight(weight.data.detach(), scale.expand(*experts, *sizes))


def prepared(layer: Layer, has_experts: bool = False) -> Layer:
    """Checks a layer that has float8 weights, and casts its other tensors as autocast would.

    Each scale is then of at least float32, is for rows or for blocks, and has the weight's own E.
    """
    weights, x = float8_weights(layer), layer.x
    check_type("x", x)
    target = autocast_target(x)
    if autocast_dtype(x.dtype, target) not in _HALVES:
        raise TypeError(f"x has dtype {x.dtype}; expected torch.float16 or torch.bfloat16 beside float8")
    for name, weight in weights.items():
        _check_parts(name, weight, x)
    stand_ins = layer._replace(**{name: x.new_empty(()).expand(one.shape) for name, one in weights.items()})
    check(stand_ins, target, has_experts)

    forms = {
        name: _scale_form(name, one, layer.layout if name == "w" else None) for name, one in weights.items()
    }
    kinds = {None: "a tensor", "block": "a Float8Weight with block scales"}
    of_w, of_v = (kinds.get(forms.get(name), "a Float8Weight without block scales") for name in "wv")
    if layer.v is not None and of_w != of_v:
        raise TypeError(f"v is {of_v}; expected {of_w}, as w is")

    ordinary = {name: one for name, one in layer.tensors().items() if name not in weights}
    return layer._replace(
        **{name: one.to(autocast_dtype(one.dtype, target)) for name, one in ordinary.items()},
        **{name: _with_full_scale(one, forms[name], layer.layout) for name, one in weights.items()},
    )
