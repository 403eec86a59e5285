"""The ops that compilers, tracers and dispatch modes see.

`forward` is public. Exports also store `_layer` and `_experts`, and once decomposed `_saving_forward`.
The steps of the backward are separate, so that a graph can drop one, and free each matrix once it is spent.
A schema may only gain optional arguments at its end: torch.compile's cache on disk holds calls of all of
them, and outlasts an upgrade.
"""

from typing import Any

import torch

library = torch.library.Library("cutlass_glu", "FRAGMENT")

_SCALES = "Tensor? w_scale=None, Tensor? v_scale=None, Tensor? down_scale=None"
_LAYER = (
    "Tensor x, Tensor w, Tensor? v, Tensor? b, Tensor? c, Tensor? down, Tensor? down_bias, str activation, "
    "str? layout, bool recompute, str? backend, Tensor? low_x=None, Tensor? low_w=None, Tensor? low_v=None, "
    f"{_SCALES}"
)
RECOMPUTED_FROM = ("x", "w", "v", "b", "c", "low_x", "low_w", "low_v")


def _define(schema: str) -> Any:
    return getattr(torch.ops.cutlass_glu, library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))).default


forward = _define(
    "forward(Tensor x, Tensor w, Tensor? v=None, Tensor? b=None, Tensor? c=None, "
    'str activation="silu", str? layout=None) -> Tensor'
)
layer = _define(f"_layer({_LAYER}) -> Tensor")
saving_forward = _define(f"_saving_forward({_LAYER}) -> (Tensor, Tensor, Tensor)")
# `kept` is the gate and the value, or else what they are recomputed from.
branch_gradients = _define(
    "_branch_gradients(Tensor dout, Tensor?[] kept, Tensor? down, SymInt n, str activation, str? layout, "
    "str? backend, bool[] wanted) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
down_gradient = _define("_down_gradient(Tensor dout, Tensor y, SymInt n) -> Tensor")
input_gradient = _define(
    "_input_gradient(Tensor of_w, Tensor? of_v, Tensor w, Tensor? v, str? layout) -> Tensor"
)
weight_gradient = _define("_weight_gradient(Tensor gradient, Tensor x, SymInt rows, str? layout) -> Tensor")
# All of those, for a small layer. It takes what the node has saved, and gives the needed gradients in order.
all_steps = _define(
    "_all_steps(Tensor dout, Tensor?[] saved, bool[] needs, int bits, str activation, str? layout, "
    "str? backend, int split, int rows) -> Tensor[]"
)
# It has either ids and their weights, or offsets.
_EXPERTS = (
    "Tensor x, Tensor w, Tensor? v, Tensor? b, Tensor? c, Tensor down, Tensor? down_bias, "
    "Tensor? expert_ids, Tensor? expert_weights, Tensor? offsets, Tensor? up_a, Tensor? up_b, "
    f"Tensor? down_a, Tensor? down_b, str activation, str? layout, bool recompute, str? backend, {_SCALES}"
)
experts = _define(f"_experts({_EXPERTS}) -> Tensor")
saving_experts = _define(f"_saving_experts({_EXPERTS}) -> (Tensor, Tensor)")
# It takes the tensors of `_experts`, with any scales last, and any branches that were kept. It gives the
# needed gradients in order.
expert_gradients = _define(
    "_gradients_of_experts(Tensor dout, Tensor?[] tensors, str activation, str? layout, bool[] needs, "
    "Tensor? branches, str? backend) -> Tensor[]"
)
float8_product = _define(
    "_float8_product(Tensor rows, Tensor data, Tensor scale, ScalarType dtype, bool is_reversed) -> Tensor"
)
