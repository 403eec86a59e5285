"""`patch` gives each gated block a subclass of its own class, whose forward tries the op first."""

import sys
import threading
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from .._reading.with_torch import home_of
from .._torch import without_function_modes
from . import accelerate, float8, transformers
from .classes import (
    RECOMPUTE,
    Patched,
    has_our_forward,
    original_of,
    patched_class,
    read_experts,
    read_forward,
)
from .expert_lora import innermost, is_wrapper
from .experts_module import Experts
from .fusion import why_watched
from .linears import first_weight, is_shaped_like_a_glu, own_linears
from .modules import GLU, GatedMLP
from .other_experts import calls_our_experts, why_not_fused
from .readings import MEMORY, UNPATCHED, Memory, reading_of
from .recognition import Reading
from .report import Report, coverage
from .tensors import COUNTS_TOKENS, CUTS_TOKENS

_lock = threading.RLock()
_LIGERS = "Liger has replaced its forward; give Liger swiglu=False, or geglu=False for Gemma"


def _blocks(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model is a {type(model).__name__}; expected a torch.nn.Module, such as a pipeline's unet"
        )
    return [
        (name, block)
        for name, block in model.named_modules()
        if not isinstance(block, GLU | GatedMLP | Experts | torch.jit.ScriptModule)
    ]


def _kind_of_x(module: nn.Module, usual: torch.dtype) -> tuple[torch.dtype, torch.device]:
    """That of its weights. Beside quantised ones, x has the model's `usual` dtype."""
    if (quantised := next((one for one in module.parameters() if one.dtype.itemsize == 1), None)) is not None:
        return usual, quantised.device
    weight = first_weight(module)
    return (torch.float32, torch.device("cpu")) if weight is None else (weight.dtype, weight.device)


def _likely_inputs(block: nn.Module, usual: torch.dtype) -> list[Tensor]:
    """For each Linear, x as it might take it. It has no tokens, and only its kind is ever looked at."""
    linears = own_linears(block, unwraps=True)
    kinds = dict.fromkeys((vars(linear)["in_features"], *_kind_of_x(linear, usual)) for linear in linears)
    return [
        torch.empty(*[0] * (rank - 1), max(width, 0), dtype=dtype, device=device)
        for rank in (3, 2, 4)
        for width, dtype, device in kinds
    ]


def _gathered_by_fsdp(model: nn.Module) -> set[int]:
    """The ids of the modules whose weights FSDP gathers for each call."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    gathered: set[int] = set()
    for module in model.modules() if fsdp else ():
        if fsdp and isinstance(module, fsdp.FSDPModule) and id(module) not in gathered:
            gathered.update(map(id, module.modules()))
    return gathered


def _rehearse(block: nn.Module, is_gathered: bool, usual: torch.dtype, kept: set[Reading]) -> Reading | None:
    """What the block's next call would decide. `kept` holds the readings, so that like blocks find them."""
    if transformers.uses_interface(type(experts := innermost(block))):
        dtype, device = _kind_of_x(experts, usual)
        x = torch.empty(0, 0, dtype=dtype, device=device)
        kept.add(found := reading_of(block, x, "", read_experts, is_gathered))
        return found
    readings = []
    for x in _likely_inputs(block, usual):
        readings.append(found := reading_of(block, x, None, read_forward, is_gathered))
        kept.add(found)
        # Go on only if the block cannot take such an x. Else the report would be untrue of the usual one.
        takes_x = found.has_gate and found.fits_x and CUTS_TOKENS not in found.reason
        if found.plan or takes_x or COUNTS_TOKENS in found.reason:
            return found
    return max(readings, key=lambda reading: (reading.fits_x, reading.has_gate), default=None)


def _has_its_classes_forward(block: nn.Module) -> bool:
    """Perhaps under a hook of accelerate's, which then goes on running around ours."""
    kinds: list[Any] = [type(block), original_of(type(block))]
    own = vars(block).get(accelerate.innermost_name(block))
    return "forward" not in vars(block) or any(
        accelerate.is_bound(own, block, kind.forward) for kind in kinds
    )


def _set_class(block: nn.Module, kind: Any) -> None:
    is_rebound = "forward" in vars(block) and _has_its_classes_forward(block)
    object.__setattr__(block, "__class__", kind)
    if is_rebound:
        vars(block)[accelerate.innermost_name(block)] = MethodType(kind.forward, block)


def _restore(block: nn.Module) -> None:
    if not isinstance(block, Patched):
        return
    vars(block).pop(RECOMPUTE, None)
    if original_of(type(block)) is not type(block) and has_our_forward(type(block)):
        _set_class(block, original_of(type(block)))
        vars(block).pop(MEMORY, None)
    else:  # Someone has subclassed or changed our class, so it has to stay.
        vars(block)[MEMORY] = UNPATCHED


def _why_untouchable(block: nn.Module) -> str | None:
    if not _has_its_classes_forward(block) or (
        isinstance(block, Patched) and not has_our_forward(type(block))
    ):
        return "its forward has been replaced or wrapped; undo that, or patch before it is wrapped"
    is_in_the_way = not isinstance(block, Patched) and is_parametrized(block)
    return (
        "it has parametrizations, which could not then be removed; remove them first"
        if is_in_the_way
        else None
    )


def _is_ligers(block: nn.Module) -> bool:
    forward = vars(block).get(accelerate.innermost_name(block), type(block).forward)
    return home_of(getattr(forward, "__func__", forward)).startswith("liger_kernel.")


def _patch_block(
    block: nn.Module, is_gathered: bool, usual: torch.dtype, recompute: bool, kept: set[Reading]
) -> str | None:
    """Why it is not fused: None if it is, and an empty text if it has no gate of its own."""
    if is_wrapper(type(block)) and not isinstance(innermost(block), Patched):  # The set has the reason.
        _restore(block)
        return ""
    if isinstance(block, Patched):
        vars(block).update({RECOMPUTE: True}) if recompute else vars(block).pop(RECOMPUTE, None)
    reading = _rehearse(block, is_gathered, usual, kept)
    if reading is None or not (reading.plan or reading.awaits_autocast):
        _restore(block)
        if calls_our_experts(block):  # It is left out, as `Experts` is.
            return ""
        if reading and (reading.has_gate or is_shaped_like_a_glu(block)):
            return _LIGERS if _is_ligers(block) else reading.reason
        reason = why_not_fused(block)
        return _LIGERS if reason and _is_ligers(block) else reason
    if obstacle := _why_untouchable(block):
        _restore(block)
        return "" if reading.wraps_a_block else _LIGERS if _is_ligers(block) else obstacle
    if not isinstance(block, Patched):
        _set_class(block, patched_class(type(block)))
        return _patch_block(block, is_gathered, usual, recompute, kept)  # A guard is for one class.
    vars(block)[MEMORY] = Memory() if is_gathered else Memory(reading)
    return "" if reading.wraps_a_block else reading.reason or why_watched()


def patch(model: nn.Module, recompute: bool = False) -> Report:
    """Makes every GLU and set of experts in `model` run fused, in place.

    No weight is copied or moved, and no name changes.

    A block is recognised by reading its forward, which is not run. Each call checks everything that the
    forward reads, and runs that forward where the op may not stand in. Each `patch` reports anew.

    Args:
        recompute: Keep only each block's input for the backward, as with `glu`.
    """
    report, blocks = Report(), _blocks(model)
    kept: set[Reading] = set()
    with _lock, without_function_modes():
        gathered, usual = _gathered_by_fsdp(model), float8.activation_dtype(model)
        # Children first, since a module around a patched block may be fused with it.
        reasons = [
            _patch_block(block, id(block) in gathered, usual, recompute, kept)
            for _, block in reversed(blocks)
        ]
        for (name, block), reason in zip(blocks, reversed(reasons), strict=True):
            if reason is None and not is_wrapper(type(block)):  # The report names the set inside it.
                report.patched.append(name)
            elif reason:
                report.skipped[name] = reason
        report.coverage = coverage(blocks, report)
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`."""
    with _lock:
        for _, block in _blocks(model):
            _restore(block)
