"""The ops' kernels: autocast, then autograd, then the engine; and their results on fake tensors."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._engine import padding, passes
from .._engine.backend import current_backend, overrides
from .._engine.gemms import Gemms
from .._gates.definition import find_activation
from .._spec.layer import AUTOCAST_DEVICES, Layer, check
from . import autocast, autograd, containers, differentiable, plain, schemas, steps
from .imports import after_import
from .schemas import library

_BACKEND_NOTE = "_cutlass_glu_backend"


def as_layer(op: Any, *arguments: Any) -> Layer:
    return _bind(*arguments) if op is schemas.forward else Layer(*arguments)


def _bind(
    x: Any, w: Any, v: Any = None, b: Any = None, c: Any = None, activation: str = "silu", layout: Any = None
) -> Layer:
    """The dispatcher leaves out trailing arguments that have their default."""
    return Layer(x, w, v, b, c, None, None, activation, layout, False)


def _run(op: Any, *arguments: Any) -> Any:
    layer, saves = as_layer(op, *arguments), op is schemas.saving_forward
    outputs = passes.forward(layer, layer.backend or current_backend(), saves)
    if saves and not layer.x.is_cuda:  # An op's results must have the strides of its fake ones.
        outputs = outputs[0], *map(Tensor.copy_, passes.new_branches(layer), outputs[1:])
    if saves and layer.backend is None and overrides.backend:
        # A graph has no other place in which to hand the thread's setting to its backward.
        setattr(outputs[2].untyped_storage(), _BACKEND_NOTE, overrides.backend)
    return outputs


def _fake(op: Any, *arguments: Any) -> Any:
    check(layer := as_layer(op, *arguments))
    find_activation(layer.activation)
    out = layer.x.new_empty(layer.output_shape())
    return (out, *passes.new_branches(layer)) if op is schemas.saving_forward else out


@cache
def _engine_is_next(code: int) -> bool:
    """With no mode or subclass below, a second trip through the dispatcher would only cost time."""
    below = _torch.DispatchKeySet.from_raw_repr(code) & _torch.BELOW_AUTOGRAD
    return below.highestPriorityTypeId() == _torch.DispatchKey.CUDA


def _autograd(op: Any, keys: Any, *arguments: Any) -> Any:
    layer, is_direct = as_layer(op, *arguments), _engine_is_next(keys.raw_repr())
    if not is_direct and containers.holds_any(layer):
        return autograd.run(layer)
    if not is_direct and (reason := plain.why_always(layer)):
        out = plain.run(layer, reason)
        return (out, None, None) if op is schemas.saving_forward else out
    if not differentiable.needs_gradients(layer):
        if is_direct:
            return _run(op, *arguments)
        with _torch.below_autograd():
            return op.redispatch(keys & _torch.BELOW_AUTOGRAD, *arguments)
    if op is schemas.saving_forward:  # As in a graph that make_fx has traced below the other two.
        return (*autograd.apply(True, None, *layer._replace(recompute=False)), None, None)[:3]
    if reason := differentiable.why_plain(layer):
        return plain.run(layer, reason)
    if isinstance(layer.x, _torch.FunctionalTensor) and _torch.recomputes_custom_ops_freely():
        if not layer.recompute:
            return plain.run(layer, plain.BUDGET)
        with _torch.never_recomputed():  # Its own backward does that.
            return autograd.apply(True, None, *layer)[0]
    return autograd.apply(not is_direct, None, *layer)[0]


def _autocast(op: Any, device_type: str, *arguments: Any) -> Any:
    layer, target = as_layer(op, *arguments), torch.get_autocast_dtype(device_type)
    casts = dict(zip(map(id, layer), autocast.cast_all(layer, target, is_watched=True)[0], strict=True))
    with _torch.without_autocast():
        return op(*(casts[id(item)] for item in arguments))


def _on_a_container(_class: Any, op: Any, _types: Any, arguments: tuple[Any, ...], _keywords: Any) -> Tensor:
    if not containers.holds_any(layer := as_layer(op, *arguments)):
        check(layer)  # Names the weight that is jagged.
    return autograd.run(layer)


def _register_container(kind: type) -> None:
    """For inference mode, which skips the autograd kernel."""
    for op in (schemas.forward, schemas.layer):
        torch.library.register_torch_dispatch(op, kind, _on_a_container, lib=library)


def _as_outputs(gradients: passes.BranchGradients, like: Tensor) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0) if gradient is None else gradient for gradient in gradients)


def _noted_backend(tensor: Tensor) -> Any:
    return getattr(tensor.untyped_storage(), _BACKEND_NOTE, None) or current_backend()


def _gemm(step: Callable[..., Any], *arguments: Any) -> Any:
    from_the_first_step = arguments[step is Gemms.down_gradient]
    return step(Gemms(_noted_backend(from_the_first_step)), *arguments)


def _all_steps(is_fake: bool, dout: Tensor, saved: list[Any], needs: list[bool], *others: Any) -> Any:
    call = passes.Call(Layer(*needs), *others)
    if call.backend is None and not is_fake:
        call = call._replace(backend=_noted_backend(dout if saved[-1] is None else saved[-1]))
    found = None if is_fake else passes.backward(dout, saved, call)
    return [item for item in found or steps.backward(dout, saved, call, is_fake) if item is not None]


def _branch_gradients(dout: Tensor, source: Any, down: Any, n: int, *options: Any) -> tuple[Tensor, ...]:
    activation, layout, backend, wanted = options
    backend = backend or _noted_backend(source[1])
    inputs = {} if len(source) == 2 else dict(zip(schemas.RECOMPUTED_FROM, source, strict=True))
    kept = Layer(**inputs, down=down, activation=activation, layout=layout, backend=backend)
    gradients = passes.branch_gradients(dout, () if inputs else source, kept, n, wanted)
    for matrix in (gradients.of_w, gradients.of_v, gradients.y):
        if matrix is not None:
            setattr(matrix.untyped_storage(), _BACKEND_NOTE, backend)
            if (width := padding.padded_width(n, dout)) != n:  # An op must return the same values each time.
                matrix.unflatten(1, (matrix.shape[1] // width, width))[..., n:].zero_()
    return _as_outputs(gradients, dout)


def _fake_branch_gradients(dout: Tensor, source: Any, down: Any, n: int, *options: Any) -> tuple[Tensor, ...]:
    _, layout, _, wanted = options
    return _as_outputs(passes.new_gradients(dout, n, layout, wanted), dout)


def _as_traced(step: Callable[..., Any], *arguments: Any) -> Any:
    with _torch.without_autocast():  # A compiled graph may be called inside one.
        return step(*arguments)


def refuse_gradients(*_: Any) -> None:
    raise RuntimeError("cutlass_glu's traced backward cannot be differentiated; trace with create_graph=True")


for _op in (schemas.forward, schemas.layer, schemas.saving_forward):
    library.impl(_op, partial(_as_traced, _run, _op), "CompositeExplicitAutograd")
    library.impl(_op, partial(_autograd, _op), "Autograd", with_keyset=True)
    torch.library.register_fake(_op, partial(_fake, _op), lib=library)
    for _kind in () if _op is schemas.saving_forward else AUTOCAST_DEVICES:
        library.impl(_op, partial(_autocast, _op, _kind), f"Autocast{_kind.upper()}")
_register_container(_torch.JaggedTensor)
after_import("torch.distributed.tensor", lambda module: _register_container(module.DTensor))

_STEPS: dict[Any, tuple[Any, Any]] = {
    schemas.all_steps: (partial(_all_steps, False), partial(_all_steps, True)),
    schemas.branch_gradients: (_branch_gradients, _fake_branch_gradients),
    schemas.down_gradient: (Gemms.down_gradient, lambda dout, y, n: y.new_empty(dout.shape[1], n)),
    schemas.input_gradient: (Gemms.input_gradient, lambda d, _, w, *__: w.new_empty(d.shape[0], w.shape[1])),
    schemas.weight_gradient: (Gemms.weight_gradient, lambda _, x, rows, __: x.new_empty(rows, x.shape[1])),
}
for _op, (_step, _fake_step) in _STEPS.items():
    _kernel = partial(_gemm, _step) if _step in vars(Gemms).values() else _step
    library.impl(_op, partial(_as_traced, _kernel), "CompositeExplicitAutograd")
    torch.library.register_autograd(_op, refuse_gradients, lib=library)
    torch.library.register_fake(_op, _fake_step, lib=library)
