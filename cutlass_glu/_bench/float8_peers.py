"""The other ways to compute a layer with float8 weights: quantise x, run one merged GEMM, apply the gate.

As in our own call, all three steps are timed.
"""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import TypeAlias

import torch
from torch import Tensor

from .. import glu, moe
from .._spec.float8 import Float8Weight
from .._spec.formula import TORCH_ACTIVATIONS
from .._spec.scales import BLOCK
from .._torch import scaled_mm
from .expert_reference import ExpertTensors
from .float8_reference import Quantised
from .peers import Variants
from .reference import Tensors, merged

OURS_IN_16_BITS = "16-bit"  # Not a peer, but what float8 has to gain over.

_Layers: TypeAlias = Sequence[Quantised[Tensors]]
# Takes x's data and scales, the weight, the bias, and the result's dtype.
_Gemm: TypeAlias = Callable[[Tensor, Tensor, Float8Weight, Tensor | None, torch.dtype], Tensor]


def _scaled_mm(
    data: Tensor, scale: Tensor, w: Float8Weight, b: Tensor | None, dtype: torch.dtype, fast: bool = False
) -> Tensor:
    return scaled_mm(data, w.data.T, scale, w.scale.T, bias=b, out_dtype=dtype, use_fast_accum=fast)


def _deepgemm(data: Tensor, scale: Tensor, w: Float8Weight, b: Tensor | None, dtype: torch.dtype) -> Tensor:
    if b is not None or dtype != torch.bfloat16:
        raise ValueError("it takes no bias, and gives only bfloat16")
    branches = data.new_empty(len(data), len(w.data), dtype=dtype)
    import_module("deep_gemm").fp8_gemm_nt((data, scale), (w.data, w.scale), branches, compiled_dims="nk")
    return branches


# By the scales that they take, and their names as peers.
_GEMMS: dict[str, dict[str, _Gemm]] = {
    "blocks": {"scaled_mm": _scaled_mm, "deepgemm": _deepgemm},
    "rows": {"scaled_mm": _scaled_mm, "scaled_mm_fast": partial(_scaled_mm, fast=True)},
}


def _has_float8_gemms(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def _merged_weight(layer: Quantised[Tensors]) -> Float8Weight:
    """Raises where no peer could use it."""
    w, v = layer.weights["w"], layer.weights["v"]
    if not _has_float8_gemms(w.data.device):
        raise RuntimeError("float8 GEMMs need a GPU of compute capability 8.9 or more")
    if layer.scales == "blocks" and len(w.data) % BLOCK:
        raise ValueError(f"one GEMM with block scales needs an N that is a multiple of {BLOCK}")
    return Float8Weight(torch.cat([w.data, v.data]), torch.cat([w.scale, v.scale]))


def _gemm_and_gate(name: str, layers: _Layers, activation: str) -> Variants:
    from .triton_gate import apply_gate
    from .triton_quantise import quantise_activations

    scales = layers[0].scales
    if (gemm := _GEMMS[scales].get(name)) is None or activation not in TORCH_ACTIVATIONS:
        return {}
    calls = [(layer.wide.x, _merged_weight(layer), merged(layer.wide, "gate_first").b) for layer in layers]

    def run(i: int) -> Tensor:
        x, w, b = calls[i]
        return apply_gate(gemm(*quantise_activations(x, scales), w, b, x.dtype)[: len(x)], activation)

    return {"": run}


def _bare_gemm(layers: _Layers, activation: str) -> Variants:
    """Each peer's GEMM alone, on an x that is already quantised."""
    from .triton_quantise import quantise_activations

    weights, scales, dtype = [*map(_merged_weight, layers)], layers[0].scales, layers[0].wide.x.dtype
    inputs = [quantise_activations(layer.wide.x, scales) for layer in layers]

    def run(gemm: _Gemm, i: int) -> Tensor:
        return gemm(*inputs[i], weights[i], None, dtype)

    gemms = _GEMMS[scales].items()
    return {name: partial(run, gemm) for name, gemm in gemms if find_spec(FLOAT8_PEERS[name][1])}


def _glu_in_16_bits(layers: _Layers, activation: str) -> Variants:
    return {"": lambda i: glu(*layers[i].wide, activation=activation)}


def _moe_in_16_bits(layers: Sequence[Quantised[ExpertTensors]], activation: str) -> Variants:
    layout = layers[0].wide.layout()
    return {"": lambda i: moe(*layers[i].wide, activation=activation, layout=layout)}


# Each with the package that it needs.
FLOAT8_PEERS: dict[str, tuple[Callable[[_Layers, str], Variants], str]] = {
    "scaled_mm": (partial(_gemm_and_gate, "scaled_mm"), "triton"),
    "scaled_mm_fast": (partial(_gemm_and_gate, "scaled_mm_fast"), "triton"),
    "deepgemm": (partial(_gemm_and_gate, "deepgemm"), "deep_gemm"),
    OURS_IN_16_BITS: (_glu_in_16_bits, "torch"),
    "bare": (_bare_gemm, "torch"),
}
FLOAT8_EXPERT_PEERS = {OURS_IN_16_BITS: (_moe_in_16_bits, "torch")}
