"""The public functions."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ._arguments import Tensors, check
from ._backend import backend, current_backend
from ._op import forward, needs_gradients
from ._routing import Explanation, route


def _forward_under(name: str, *arguments: Any) -> Any:
    with backend(name):
        return forward(*arguments)


def glu(
    x: Tensor,
    w: Tensor,
    v: Tensor | None = None,
    b: Tensor | None = None,
    c: Tensor | None = None,
    *,
    activation: str = "silu",
    layout: str | None = None,
    recompute: bool = False,
) -> Tensor:
    """`act(x @ w.T + b) * (x @ v.T + c)`, for x of `[..., K]`, weights of `[N, K]` and biases of `[N]`.

    Args:
        activation: `none`, `sigmoid`, `relu`, `gelu`, `fast_gelu`, `silu`, or an alias.
        layout: Without `v`, `w` is `[2N, K]` and `b` is `[2N]`, and this says where the activated rows are:
            `gate_first`, `gate_last` or `interleaved`.
        recompute: Keep only the inputs for the backward, which then computes the two branches again.
    """
    y: Tensor
    if recompute and torch.is_grad_enabled():
        # The backward may run on another thread, where this thread's backend would not hold.
        function = forward if torch.compiler.is_compiling() else partial(_forward_under, current_backend())
        y = checkpoint(
            function, x, w, v, b, c, activation, layout, use_reentrant=False, preserve_rng_state=False
        )
    else:
        y = forward(x, w, v, b, c, activation, layout)
    return y


def fused_glu(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    v: Tensor | None = None,
    c: Tensor | None = None,
    activation: str = "none",
) -> Tensor:
    """OneFlow's `flow._C.fused_glu`: `(x @ w.T + b) * act(x @ v.T + c)`.

    This is the opposite of `glu`: **`v` is activated**, or without `v` the **second** half of `w`.
    """
    if v is None:
        return glu(x, w, None, b, c, activation=activation, layout="gate_last")
    try:
        return glu(x, v, w, c, b, activation=activation)
    except (TypeError, ValueError) as error:
        swapped = error
    # Report a bad argument under the name that it has here, not the one that it has in `glu`.
    check(Tensors(x, w, v, b, c), activation, None, _autocast_target(x))
    raise swapped


def _autocast_target(x: Tensor) -> torch.dtype | None:
    kind = x.device.type
    enabled = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if enabled else None


def explain(
    x: Tensor,
    w: Tensor,
    v: Tensor | None = None,
    b: Tensor | None = None,
    c: Tensor | None = None,
    *,
    activation: str = "silu",
    layout: str | None = None,
) -> Explanation:
    """Says how `glu` would run these arguments here and now, and runs nothing.

    The result has `.backend` (`dual_gemm` or `fallback`), `.kernel` (a name or None), `.reasons` (why not
    `dual_gemm`) and `.copies` (the arguments that would be copied first). Under the `dual_gemm` setting, a
    call that has reasons raises.
    """
    tensors, autocast = Tensors(x, w, v, b, c), _autocast_target(x)
    return route(check(tensors, activation, layout, autocast), needs_gradients(tensors), autocast)
