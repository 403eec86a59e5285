"""`patch` gives each gated block a subclass of its own class, whose forward tries the op first."""

import inspect
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache, partial, wraps
from typing import Any, cast

import torch
from torch import Tensor, nn

from .._arguments import autocast_target
from .._containers import is_dtensor
from . import tensor_parallel
from .fusion import obstacle, run_fused
from .linears import SPECIAL_WEIGHT, is_hooked, why_not_plain
from .modules import GLU, GatedMLP
from .recipe import Recipe
from .recognition import NoGluError, recognise
from .shadows import setting_at

_RECIPE = "_cutlass_glu_recipe"


@dataclass
class Report:
    patched: list[str] = field(default_factory=list)
    """The names of the blocks that now run fused."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Blocks that look gated but do not run fused, each with the reason."""

    def __str__(self) -> str:
        groups: dict[str, list[str]] = defaultdict(list, {"fused": self.patched})
        for name, reason in self.skipped.items():
            groups[f"skipped, since {reason}"].append(name)
        return "\n".join(
            f"{len(names)} {label}{': ' * bool(names)}{', '.join(name or '(the model)' for name in names)}"
            for label, names in groups.items()
        )


def _is_as_traced(block: Any, recipe: Recipe) -> bool:
    for name, kind in recipe.inlined:
        child: Any = getattr(block, name, None)
        if type(child) is not kind or is_hooked(child):
            return False
    for path, value in recipe.settings:  # noqa: SIM110 (a generator costs host time)
        if setting_at(block, path) != value:
            return False
    return True


def _cast_for(linear: nn.Linear, y: Tensor) -> Tensor:
    out: Tensor = linear(y.to(linear.weight.dtype))
    return out


def _with_casts(tail: list[Any], x: Tensor) -> list[Any] | None:
    """T5 keeps its last Linear in float32 and casts for it. The trace, in one dtype, never saw that."""
    for index, module in enumerate(tail):
        weight = module.weight if type(module) is nn.Linear else next(module.parameters(), None)
        if (
            weight is None
            or weight.dtype == x.dtype
            or not weight.is_floating_point()
            or not hasattr(module, "in_features")
        ):
            continue
        if why_not_plain(module):
            return None
        tail[index] = partial(_cast_for, module)
    return tail


def _try_fused(block: Any, x: Any) -> Tensor | None:
    recipe = getattr(block, _RECIPE, None)
    if (
        recipe is None
        or not isinstance(x, Tensor)
        or x.dim() not in recipe.ranks
        or not _is_as_traced(block, recipe)
    ):
        return None
    autocast = autocast_target(x)
    if x.dtype not in recipe.dtypes or (autocast is not None and autocast not in recipe.autocast_dtypes):
        return None
    children = []
    for name in recipe.projections + recipe.tail:
        child = getattr(block, name, None)
        if not isinstance(child, nn.Module):
            return None
        children.append(child)
    count, layout = len(recipe.projections), recipe.form.layout
    if (
        layout
        and children[0]._forward_hooks
        and not torch.compiler.is_compiling()
        and tensor_parallel.would_mispair(children[0], layout, x.dim())
    ):
        raise RuntimeError(f"in this {type(block).__name__}, {tensor_parallel.MISPAIRED}")
    tail = _with_casts(children[count:], x) if recipe.tail and autocast is None else children[count:]
    return None if tail is None else run_fused(x, children[:count], recipe.form, tail)


def _new_patched(original: Any) -> nn.Module:
    return object.__new__(_patched_class(original, original.forward))


@cache
def _patched_class(original: Any, traced_forward: Any) -> type[nn.Module]:
    keyword = [*inspect.signature(traced_forward).parameters, None][1]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        out = None
        if len(args) + len(kwargs) == 1 and original.forward is traced_forward:
            out = _try_fused(self, args[0] if args else kwargs.get(keyword or ""))
        return original.forward(self, *args, **kwargs) if out is None else out

    def reduce(self: Any, protocol: int) -> Any:
        """Pickle and deepcopy could not find this class by its name."""
        reduced = original.__reduce_ex__(self, max(protocol, 2))
        return (_new_patched, (original,), *reduced[2:]) if type(self) is patched else reduced

    # The name stays, since libraries choose what to shard or offload by it.
    members = {
        "forward": wraps(original.forward, updated=())(forward),
        "__reduce_ex__": reduce,
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__doc__": original.__doc__,
        "_cutlass_glu_original": original,
    }
    patched: type[nn.Module] = type(original)(original.__name__, (original,), members)
    return patched


def _why_unfused(block: nn.Module, recipe: Recipe) -> str | None:
    projections = [getattr(block, name) for name in recipe.projections]
    if "forward" in vars(block):
        return "its forward has been replaced or wrapped"
    if tensor_parallel.would_mispair(projections[0], recipe.form.layout):
        return tensor_parallel.MISPAIRED
    for name, projection in zip(recipe.projections, projections, strict=True):
        reason = obstacle(projection)
        # FSDP gathers its DTensors for each call.
        is_gathered = reason == SPECIAL_WEIGHT and all(map(is_dtensor, projection.parameters()))
        if reason and not is_gathered and not tensor_parallel.are_column_parallel(projections):
            return f"{name} {reason}"
    return next((f"{name} has a hook" for name, _ in recipe.inlined if is_hooked(getattr(block, name))), None)


def _restore(block: nn.Module) -> None:
    vars(block).pop(_RECIPE, None)
    # If another library has subclassed ours since, ours stays, and without a recipe does nothing.
    if original := vars(type(block)).get("_cutlass_glu_original"):
        block.__class__ = original


def _blocks(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model is a {type(model).__name__}; expected a torch.nn.Module, such as a pipeline's unet"
        )
    return [
        (name, block)
        for name, block in model.named_modules()
        if not isinstance(block, GLU | GatedMLP | torch.jit.ScriptModule)
    ]


def patch(model: nn.Module) -> Report:
    """Makes every GLU in `model` run fused, in place. No weight is copied or moved, and no name changes.

    A block is recognised by what it computes. On each call it checks that its Linears are still plain, or
    have LoRA adapters, and otherwise runs its own forward. Each call of this reports on the model anew.
    """
    report = Report()
    for name, block in _blocks(model):
        _restore(block)
        try:
            recipe = recognise(block)
        except NoGluError as error:
            if str(error):
                report.skipped[name] = str(error)
            continue
        if reason := _why_unfused(block, recipe):
            report.skipped[name] = reason
            continue
        if not hasattr(block, "_cutlass_glu_original"):
            block.__class__ = _patched_class(cast(Any, type(block)), type(block).forward)
        vars(block)[_RECIPE] = recipe
        report.patched.append(name)
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`."""
    for _, block in _blocks(model):
        _restore(block)
