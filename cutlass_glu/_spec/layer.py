"""The one record of a call, and the check that names the first of its arguments that is unfit."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch import FakeTensor, FunctionalTensor, JaggedTensor
from .layouts import split_of
from .scales import SCALES, check_dtypes, scale_form

LAYOUTS = ("gate_first", "gate_last", "interleaved")  # In the order of cutlass_glu::Layout, after kSplit.
_LISTED = ", ".join(LAYOUTS)
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")
ORDINARY_TYPES = (Tensor, torch.nn.Parameter, type(None), FakeTensor, FunctionalTensor)
TENSORS = ("x", "w", "v", "b", "c", "down", "down_bias", "low_x", "low_w", "low_v")


class Layer(NamedTuple):
    """The arguments of the op `_layer`. Programs have stored its calls, so new ones go last.

    The backward also uses it for one flag, or one gradient, for each tensor.
    """

    x: Any = None
    w: Any = None
    v: Any = None
    b: Any = None
    c: Any = None
    down: Any = None
    down_bias: Any = None
    activation: Any = None
    layout: Any = None
    recompute: Any = None
    backend: Any = None  # None leaves it to the setting at run time.
    low_x: Any = None  # A second x, w and v, whose products join the branches. See `split_of`.
    low_w: Any = None
    low_v: Any = None
    w_scale: Any = None  # A weight that has one is the data of a Float8Weight.
    v_scale: Any = None
    down_scale: Any = None

    # These are methods, since torch.compile 2.10 cannot trace a named tuple's property.

    def tensors(self) -> dict[str, Any]:
        return {name: tensor for name in TENSORS if (tensor := getattr(self, name)) is not None}

    def scales(self) -> dict[str, Any]:
        """By the names of their weights."""
        return {name: getattr(self, own) for name, own in SCALES.items() if getattr(self, own) is not None}

    def scale_form(self, name: str) -> str | None:
        if (scale := getattr(self, SCALES[name])) is None:
            return None
        return scale_form(name, getattr(self, name), scale, self.layout if name == "w" else None)

    def n(self) -> int:
        rows: int = self.w.shape[-2]
        return rows // 2 if self.layout else rows

    def output_shape(self) -> tuple[int, ...]:
        return (*self.x.shape[:-1], self.n() if self.down is None else self.down.shape[-2])


def is_dtensor(tensor: object) -> bool:
    # Slow to import, and there can be none before someone has. Dynamo cannot safely read `sys.modules`.
    module = getattr(torch.distributed, "tensor", None)
    return module is not None and isinstance(tensor, module.DTensor)


def redefines_ops(tensor: object) -> bool:
    """Whether it is of a subclass that may give an op another meaning, and that we do not know."""
    kind = type(tensor)
    if kind in ORDINARY_TYPES or not isinstance(tensor, Tensor):
        return False
    if isinstance(tensor, (FakeTensor, JaggedTensor)) or is_dtensor(tensor):
        return False
    others = [base for base in kind.__mro__ if not any(issubclass(known, base) for known in ORDINARY_TYPES)]
    return any(
        name in base.__dict__ for base in others for name in ("__torch_function__", "__torch_dispatch__")
    )


def autocast_target(x: Tensor) -> torch.dtype | None:
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type  # The last takes more host time.
    return (
        torch.get_autocast_dtype(kind)
        if kind in AUTOCAST_DEVICES and torch.is_autocast_enabled(kind)
        else None
    )


def autocast_dtype(dtype: torch.dtype, target: torch.dtype | None) -> torch.dtype:
    """Under an autocast to `target`, which leaves float64 alone."""
    return target if target is not None and dtype in DTYPES and dtype != torch.float64 else dtype


def check_type(name: str, item: object) -> None:
    if not isinstance(item, Tensor):
        found = "None" if item is None else f"a {type(item).__name__}"
        raise TypeError(f"{name} is {found}; expected a tensor")


def check_types(layer: Layer) -> None:
    for name in TENSORS:
        item = getattr(layer, name)
        if not isinstance(item, Tensor) and (item is not None or name in ("x", "w")):
            check_type(name, item)


def check_place(name: str, tensor: Tensor, x: Tensor) -> None:
    if tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError(
            f"{name} is {'nested' if tensor.is_nested else tensor.layout}; expected a dense tensor"
        )
    if tensor.device != x.device:
        raise ValueError(f"{name} is on {tensor.device}; expected {x.device}, where x is")


def check_kind(name: str, tensor: Tensor, x: Tensor, autocast: torch.dtype | None) -> None:
    check_place(name, tensor, x)
    if tensor.dtype not in DTYPES:
        expected = ", ".join(map(str, DTYPES))
        if tensor.dtype == torch.float8_e4m3fn and name in ("w", "v", "down"):
            expected += ", or a Float8Weight that has its scale too"
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected one of {expected}")
    if autocast_dtype(tensor.dtype, autocast) != autocast_dtype(x.dtype, autocast):
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected {x.dtype}, the dtype of x")


def _mismatch(name: str, tensor: Tensor, expected: object, model: str) -> ValueError:
    return ValueError(f"{name} has shape {list(tensor.shape)}; expected {expected}, to match {model}")


def check_layout(layer: Layer) -> None:
    v, layout = layer.v, layer.layout
    if v is not None and layout is not None:
        raise ValueError(
            f"layout is {layout!r} though v is given; a layout ({_LISTED}) is for a merged w alone"
        )
    if v is None and layout not in LAYOUTS:
        raise ValueError(f"layout is {layout!r}; without v, w is a merged weight and needs one of {_LISTED}")
    if v is None and layer.c is not None:
        raise ValueError("c is given with a merged weight; expected None, with both biases in b")


def _check_shapes(layer: Layer, has_experts: bool) -> None:
    x, w, v = layer.x, layer.w, layer.v
    if x.ndim < 1:
        raise ValueError("x has shape []; expected [..., K]")
    if len(shape := w.shape) != 2 + has_experts or shape[-1] != x.shape[-1]:
        expected = (
            f"[{'E, ' * has_experts}{'2N' if v is None else 'N'}, {x.shape[-1]}] for x of {list(x.shape)}"
        )
        raise ValueError(f"w has shape {list(w.shape)}; expected {expected}")
    if v is None and shape[-2] % 2 != 0:
        raise ValueError(f"w has {shape[-2]} rows; expected an even number in a merged weight")
    for name, tensor, sizes in (("v", v, shape), ("b", layer.b, shape[:-1]), ("c", layer.c, shape[:-1])):
        if tensor is not None and tensor.shape != sizes:
            raise _mismatch(name, tensor, list(sizes), "w")
    if (down := layer.down) is not None and (
        down.dim() != len(shape) or down.shape[:-2] != shape[:-2] or down.shape[-1] != layer.n()
    ):
        experts = f"{shape[0]}, " if has_experts else ""
        raise _mismatch("down", down, f"[{experts}out_features, {layer.n()}]", "w")
    if layer.down_bias is not None and layer.down_bias.shape != down.shape[:-1]:
        raise _mismatch("down_bias", layer.down_bias, list(down.shape[:-1]), "down")


def _check_float8_kinds(layer: Layer, autocast: torch.dtype | None) -> None:
    x = layer.x
    if autocast_dtype(x.dtype, autocast) not in (torch.float16, torch.bfloat16):
        raise TypeError(f"x has dtype {x.dtype}; expected torch.float16 or torch.bfloat16 beside float8")
    for name, scale in layer.scales().items():
        check_type(f"{name}.data", data := getattr(layer, name))
        check_place(f"{name}.data", data, x)
        check_place(f"{name}.scale", scale, x)
        check_dtypes(name, data, scale)


def _check_scale_forms(layer: Layer) -> None:
    kinds = {None: "a tensor", "block": "a Float8Weight with block scales"}
    of_w, of_v, _ = (
        kinds.get(layer.scale_form(name), "a Float8Weight without block scales") for name in SCALES
    )
    if layer.v is not None and of_w != of_v:
        raise TypeError(f"v is {of_v}; expected {of_w}, as w is")


def check(layer: Layer, autocast: torch.dtype | None = None, has_experts: bool = False) -> None:
    """All but the activation's name. With `autocast`, dtypes are judged as they will be after the cast."""
    if not (isinstance(x := layer.x, Tensor) and isinstance(layer.w, Tensor)):
        check_types(layer)
    usual = x.dtype if x.dtype in DTYPES else None, x.device, torch.strided, False
    if scales := layer.scales():
        _check_float8_kinds(layer, autocast)
    for name, item in layer.tensors().items():
        if name in scales:
            continue
        if not (isinstance(item, Tensor) and (item.dtype, item.device, item.layout, item.is_nested) == usual):
            check_types(layer)
            check_kind(name, item, x, autocast)
    check_layout(layer)
    _check_shapes(layer, has_experts)
    if scales:
        _check_scale_forms(layer)
    if layer.low_x is not None:
        found = [[*item.shape] for item in (layer.low_x, layer.low_w, layer.low_v) if item is not None]
        rank, split = found[0][-1], split_of(layer.low_x, layer.low_w)
        ranks = [rank] if layer.layout else [split or rank, rank - split]
        if found != (expected := [[*x.shape[:-1], rank], *([layer.w.shape[0], part] for part in ranks)]):
            raise ValueError(f"the low-rank term has shapes {found}; expected {expected}")
