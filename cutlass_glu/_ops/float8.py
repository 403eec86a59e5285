"""A product with a float8 weight as an op. A compiler that saw its steps would keep the widened weight."""

from functools import partial

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._engine import float8
from .._engine.float8 import Scaled
from .._torch import FakeTensor, FunctionalTensor, forward_mode_level
from . import schemas
from .schemas import library


def linear(x: Tensor, weight: Tensor | Scaled, bias: Tensor | None = None) -> Tensor:
    is_traced = is_compiling() or isinstance(x, (FakeTensor, FunctionalTensor))
    is_hidden = is_traced and forward_mode_level() < 0  # The op would drop a tangent.
    return float8.linear(x, weight, bias, schemas.float8_product if is_hidden else None)


def _fake(rows: Tensor, data: Tensor, _scale: Tensor, _dtype: torch.dtype, is_reversed: bool) -> Tensor:
    return rows.new_empty(rows.shape[0], data.shape[is_reversed], dtype=torch.float32)


_op = schemas.float8_product
library.impl(_op, float8.product, "CompositeExplicitAutograd")
torch.library.register_fake(_op, _fake, lib=library)
torch.library.register_autograd(
    _op, partial(float8.backward, _op), setup_context=float8.remember, lib=library
)
