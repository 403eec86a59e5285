"""Products with a float8 weight, in torch's ops. It is widened a few rows at a time, and never kept so."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._spec.formula import widened
from .._spec.layer import Layer
from .._spec.layouts import as_rows
from .._spec.scales import BLOCK, full_scale
from .._torch import allows_fp16_accumulation, without_autocast

_PART_ELEMENTS = 2**24
_LARGEST_SHARE = 128  # Times float8's largest number, this still fits float16.


def _in_float32(left: Tensor, right: Tensor) -> Tensor:
    # torch refuses a float32 result where it may add in float16.
    if (
        left.is_cuda
        and left.itemsize == 2
        and not (left.dtype is torch.float16 and allows_fp16_accumulation())
    ):
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()


def _parts(data: Tensor, scale: Tensor, dtype: torch.dtype, height: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Some rows of the weight in `dtype`, and for each a factor that is left out of them.

    So a row's scale is never rounded, and a small one cannot push its row out of float16's range.
    """
    rows, columns = data.shape
    scale = scale if len(scale) == rows else scale.repeat_interleave(BLOCK, 0)[:rows]
    for stored, shares in zip(data.split(height), scale.split(height), strict=True):
        part, factors = stored.to(dtype), shares
        if scale.shape[1] > 1:
            factors = shares.abs().amax(1, keepdim=True) / _LARGEST_SHARE
            shares = (shares / factors).where(shares != 0, 0).repeat_interleave(BLOCK, 1)[:, :columns]
            part = (part * shares).to(dtype)
        # torchao stores a row of zeros as a scale of 0, with data of NaN.
        yield part.where(shares != 0, 0), factors.T


def product(rows: Tensor, data: Tensor, scale: Tensor, dtype: torch.dtype, is_reversed: bool) -> Tensor:
    """`rows @ weight.T` in float32, or if it `is_reversed`, `rows @ weight`. The GEMMs read `dtype`."""
    if data.numel() == 0:
        return rows.new_zeros(len(rows), data.shape[is_reversed], dtype=torch.float32)
    height = max(_PART_ELEMENTS // data.shape[1], 1)
    parts = _parts(data, scale, dtype, height)
    with without_autocast():
        if not is_reversed:
            columns = [_in_float32(rows.to(dtype), part.T) * factors for part, factors in parts]
            return torch.cat(columns, 1).float()
        pairs = zip(rows.split(height, 1), parts, strict=True)
        terms = (_in_float32((own * factors).to(dtype), part) for own, (part, factors) in pairs)
        return sum(terms, next(terms))


def remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, data, scale, ctx.dtype, ctx.is_reversed = inputs
    # Autograd refuses to save a tensor that was made in inference mode.
    ctx.inferred = (data, scale) if data.is_inference() or scale.is_inference() else None
    if not ctx.inferred:
        ctx.save_for_backward(data, scale)
        ctx.save_for_forward(data, scale)


def _for_gradients(dtype: torch.dtype) -> torch.dtype:
    """Times its factor, a gradient would be too small for float16."""
    return torch.float32 if dtype == torch.float16 else dtype


def backward(multiply: Callable[..., Tensor], ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    d_rows = multiply(
        dout, *(ctx.inferred or ctx.saved_tensors), _for_gradients(ctx.dtype), not ctx.is_reversed
    )
    return d_rows, None, None, None, None


class _Product(torch.autograd.Function):
    generate_vmap_rule = True
    forward, setup_context = staticmethod(product), staticmethod(remember)

    @staticmethod
    def backward(ctx: Any, *douts: Tensor) -> tuple[Tensor | None, ...]:
        return backward(_Product.apply, ctx, *douts)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return _Product.apply(tangents[0], *(ctx.inferred or ctx.saved_tensors), ctx.dtype, ctx.is_reversed)


@dataclass(frozen=True)
class Scaled:
    """Stands in for a weight's tensor in the fallback. Its scale is for rows or blocks, and has its own E."""

    data: Tensor
    scale: Tensor
    is_transposed: bool = False

    @property
    def shape(self) -> torch.Size:
        return self.data.mT.shape if self.is_transposed else self.data.shape

    @property
    def mT(self) -> "Scaled":  # noqa: N802 (as a tensor's)
        return replace(self, is_transposed=not self.is_transposed)

    def __getitem__(self, expert: int) -> "Scaled":
        """Zeros if there are no experts."""
        data, scale = (
            one[expert] if len(one) else one.new_zeros(one.shape[1:]) for one in (self.data, self.scale)
        )
        return replace(self, data=data, scale=scale)


def for_fallback(layer: Layer) -> Layer:
    """A checked layer, with each float8 weight as a Scaled."""
    weights = {}
    for name, scale in layer.scales().items():
        if (data := getattr(layer, name)) is not None:  # A backward may not have kept it.
            form = str(layer.scale_form(name))
            weights[name] = Scaled(
                data.detach(), full_scale(data, widened(scale.detach()), form, layer.layout)
            )
    return layer._replace(**weights) if weights else layer


def linear(x: Tensor, weight: Tensor | Scaled, bias: Tensor | None = None, multiply: Any = None) -> Tensor:
    """As `F.linear`. `multiply` may stand in for `product`."""
    if not isinstance(weight, Scaled):
        return F.linear(x, weight, bias)
    dtype = _for_gradients(x.dtype) if weight.is_transposed else x.dtype
    sums: Tensor = (multiply or _Product.apply)(
        as_rows(x), weight.data, weight.scale, dtype, weight.is_transposed
    )
    out = (sums if bias is None else sums + bias).to(x.dtype)
    return out.view(*x.shape[:-1], weight.shape[0])
