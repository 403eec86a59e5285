"""Checks a call's arguments, and names the first that is unfit."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._codegen.activations import SPELLINGS, Activation
from ._codegen.programs import Program
from ._gates.definition import DEFINED, Gate, require_current

LAYOUTS = ("gate_first", "gate_last", "interleaved")  # In the order of cutlass_glu::Layout, after kSplit.
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")


class Tensors(NamedTuple):
    x: Tensor
    w: Tensor
    v: Tensor | None
    b: Tensor | None
    c: Tensor | None

    def given(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in zip(self._fields, self, strict=True) if tensor is not None}


class Down(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class Call(NamedTuple):
    """Arguments that have passed `check`."""

    tensors: Tensors
    activation: Activation
    layout: str | None
    down: Down | None = None
    low_rank: Tensors | None = None  # A second x, w and v, whose products join the branches.

    def down_inputs(self) -> tuple[Tensor | None, Tensor | None]:
        return self.down or (None, None)

    def low_rank_inputs(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        term = self.low_rank
        return (None, None, None) if term is None else (term.x, term.w, term.v)

    def inputs(self) -> tuple[Tensor | None, ...]:
        return *self.tensors, *self.down_inputs(), *self.low_rank_inputs()

    @property
    def n(self) -> int:
        rows = self.tensors.w.shape[0]
        return rows // 2 if self.layout else rows

    @property
    def y_shape(self) -> tuple[int, ...]:
        return (*self.tensors.x.shape[:-1], self.n)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (*self.tensors.x.shape[:-1], self.n if self.down is None else self.down.weight.shape[0])


def known_activation(name: str | Gate) -> Activation:
    if isinstance(name, Gate):
        return name._program
    if isinstance(name, str) and name.lower() in SPELLINGS:
        return SPELLINGS[name.lower()]
    if isinstance(name, str) and name.lower() in DEFINED:
        return DEFINED[name.lower()]._program
    raise ValueError(
        f"activation is {name!r}; expected one of {', '.join(SPELLINGS)}, "
        "or a function with @cutlass_glu.gate, or the name of one that this process has defined"
    )


def find_activation(name: str | Gate) -> Activation:
    """For a new use, so a user's gate must still be what its function computes."""
    found = known_activation(name)
    if isinstance(found, Program):
        require_current(name if isinstance(name, Gate) else found.name)
    return found


def name_of(activation: str | Gate) -> str:
    """For an op, which checks it."""
    return activation if isinstance(activation, str) else find_activation(activation).name


def _check_layout(tensors: Tensors, layout: str | None) -> None:
    listed = ", ".join(LAYOUTS)
    if tensors.v is not None and layout is not None:
        raise ValueError(
            f"layout is {layout!r} though v is given; a layout ({listed}) is for a merged w alone"
        )
    if tensors.v is None and layout not in LAYOUTS:
        raise ValueError(f"layout is {layout!r}; without v, w is a merged weight and needs one of {listed}")
    if tensors.v is None and tensors.c is not None:
        raise ValueError("c is given with a merged weight; expected None, with both biases in b")


def _check_shapes(tensors: Tensors) -> None:
    x, w, v, b, c = tensors
    if x.dim() < 1:
        raise ValueError("x has shape []; expected [..., K]")
    if w.dim() != 2 or w.shape[1] != x.shape[-1]:
        rows = "2N" if v is None else "N"
        raise ValueError(
            f"w has shape {list(w.shape)}; expected [{rows}, {x.shape[-1]}] for x of {list(x.shape)}"
        )
    if v is None and w.shape[0] % 2 != 0:
        raise ValueError(f"w has {w.shape[0]} rows; expected an even number in a merged weight")
    for name, tensor, expected in (("v", v, w.shape), ("b", b, w.shape[:1]), ("c", c, w.shape[:1])):
        if tensor is not None and tensor.shape != expected:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {list(expected)}, to match w")


def check_types(named: dict[str, Any]) -> None:
    for name, item in named.items():
        if not isinstance(item, Tensor) and (item is not None or name in ("x", "w")):
            found = "None" if item is None else f"a {type(item).__name__}"
            raise TypeError(f"{name} is {found}; expected a tensor")


def autocast_target(x: Tensor) -> torch.dtype | None:
    kind = "cuda" if x.is_cuda else x.device.type  # The first takes less host time.
    enabled = kind in AUTOCAST_DEVICES and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if enabled else None


def autocast_dtype(tensor: Tensor, target: torch.dtype | None) -> torch.dtype:
    """The dtype of `tensor` under an autocast to `target`, which leaves float64 alone."""
    dtype = tensor.dtype
    return target if target is not None and dtype in DTYPES and dtype != torch.float64 else dtype


def _check_kinds(named: dict[str, Tensor], x: Tensor, autocast: torch.dtype | None) -> None:
    device, dtype = x.device, autocast_dtype(x, autocast)
    for name, tensor in named.items():
        if tensor.is_nested or tensor.layout != torch.strided:
            raise TypeError(
                f"{name} is {'nested' if tensor.is_nested else tensor.layout}; expected a dense tensor"
            )
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}; expected {device}, where x is")
        if tensor.dtype not in DTYPES:
            raise TypeError(f"{name} has dtype {tensor.dtype}; expected one of {', '.join(map(str, DTYPES))}")
        if autocast_dtype(tensor, autocast) != dtype:
            raise TypeError(f"{name} has dtype {tensor.dtype}; expected {x.dtype}, the dtype of x")


def check(
    tensors: Tensors, activation: str | Gate, layout: str | None, autocast: torch.dtype | None = None
) -> Call:
    """With `autocast`, dtypes are judged as they will be after the cast."""
    _check_kinds(tensors.given(), tensors.x, autocast)
    _check_layout(tensors, layout)
    _check_shapes(tensors)
    return Call(tensors, find_activation(activation), layout)


def _checked_down(call: Call, down: Tensor, bias: Tensor | None) -> Down:
    _check_kinds({"down": down} if bias is None else {"down": down, "down_bias": bias}, call.tensors.x, None)
    if down.dim() != 2 or down.shape[1] != call.n:
        raise ValueError(f"down has shape {list(down.shape)}; expected [out_features, {call.n}], to match w")
    if bias is not None and bias.shape != down.shape[:1]:
        raise ValueError(
            f"down_bias has shape {list(bias.shape)}; expected {list(down.shape[:1])}, to match down"
        )
    return Down(down, bias)


def _checked_low_rank(call: Call, x: Tensor, w: Tensor, v: Tensor | None) -> Tensors:
    term = check(Tensors(x, w, v, None, None), call.activation.name, call.layout)
    _check_kinds({"the low-rank term": x}, call.tensors.x, None)
    if term.y_shape != call.y_shape:
        raise ValueError(f"the low-rank term has shape {list(term.y_shape)}; expected {list(call.y_shape)}")
    return term.tensors


class LayerArguments(NamedTuple):
    """Those of the op `_layer`. Programs have stored its calls, so new ones go last, with a default."""

    x: Tensor
    w: Tensor
    v: Tensor | None
    b: Tensor | None
    c: Tensor | None
    down: Tensor | None
    down_bias: Tensor | None
    activation: str
    layout: str | None
    recompute: bool
    backend: str | None  # None leaves it to the setting at run time.
    low_x: Any = None
    low_w: Any = None
    low_v: Tensor | None = None

    @staticmethod
    def of(call: Call, recompute: bool, backend: str | None) -> "LayerArguments":
        options = call.activation.name, call.layout, recompute, backend
        return LayerArguments._make((*call.tensors, *call.down_inputs(), *options, *call.low_rank_inputs()))

    # These are methods, since torch.compile 2.10 cannot trace a named tuple's property.

    def glu_inputs(self) -> tuple[Any, ...]:
        return self.x, self.w, self.v, self.b, self.c

    def inputs(self) -> tuple[Any, ...]:
        return *self.glu_inputs(), self.down, self.down_bias, self.low_x, self.low_w, self.low_v

    def mlp_inputs(self) -> dict[str, Any]:
        """The tensors that a user passes to `gated_mlp`, by name."""
        return Tensors(*self.glu_inputs())._asdict() | {"down": self.down, "down_bias": self.down_bias}

    def checked(self) -> Call:
        call = check(Tensors(*self.glu_inputs()), self.activation, self.layout)
        down = None if self.down is None else _checked_down(call, self.down, self.down_bias)
        low_rank = None if self.low_x is None else _checked_low_rank(call, self.low_x, self.low_w, self.low_v)
        return Call(call.tensors, call.activation, call.layout, down, low_rank)
