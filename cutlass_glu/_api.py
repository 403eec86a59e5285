"""The public functions."""

from torch import Tensor

from ._codegen.tiles import Pass
from ._engine.backend import current_backend
from ._engine.routing import Explanation, route
from ._gates.definition import Gate, find_activation, name_of
from ._ops import experts
from ._ops.autograd import run
from ._ops.containers import is_jagged
from ._ops.differentiable import needs_gradients, why_plain
from ._ops.plain import why_for_weights
from ._spec.float8 import Float8Weight, with_scales_apart
from ._spec.layer import Layer, autocast_target, check, check_types
from ._spec.routed import Routed

Weight = Tensor | Float8Weight


def glu(
    x: Tensor,
    w: Weight,
    v: Weight | None = None,
    b: Tensor | None = None,
    c: Tensor | None = None,
    *,
    activation: str | Gate = "silu",
    layout: str | None = None,
    recompute: bool = False,
) -> Tensor:
    """`act(x @ w.T + b) * (x @ v.T + c)`, for x of `[..., K]`, weights of `[N, K]` and biases of `[N]`.

    Args:
        activation: `none`, `sigmoid`, `relu`, `gelu`, `fast_gelu`, `silu`, an alias, or your own `gate`.
        layout: Without `v`, `w` is `[2N, K]` and `b` is `[2N]`, and this says where the activated rows are:
            `gate_first`, `gate_last` or `interleaved`.
        recompute: Keep only the inputs for the backward, which then computes the two branches again.
    """
    return run(Layer(x, w, v, b, c, None, None, name_of(activation), layout, bool(recompute)))


def gated_mlp(
    x: Tensor,
    w: Weight,
    v: Weight | None,
    down: Weight,
    b: Tensor | None = None,
    c: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    activation: str | Gate = "silu",
    layout: str | None = None,
    recompute: bool = False,
) -> Tensor:
    """`F.linear(glu(x, w, v, b, c), down, down_bias)`, with a faster backward for which y is not kept.

    `down` is `[out_features, N]`, and `v` is None with a merged weight. The keywords are those of `glu`.
    """
    if down is None:
        raise TypeError("down is None; expected a tensor of [out_features, N]")
    return run(Layer(x, w, v, b, c, down, down_bias, name_of(activation), layout, bool(recompute)))


def moe(
    x: Tensor,
    w: Weight,
    v: Weight | None,
    down: Weight,
    expert_ids: Tensor,
    expert_weights: Tensor,
    b: Tensor | None = None,
    c: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    activation: str | Gate = "silu",
    layout: str | None = None,
    recompute: bool = False,
) -> Tensor:
    """For each token, the sum over its choices of the choice's weight times that expert's `gated_mlp` of it.

    Each weight and bias is that of `gated_mlp` with a leading E, and the keywords are the same. Pass a weight
    that is stored as `[E, K, N]` as its `.mT`, which is not copied.

    Args:
        expert_ids: `[..., top_k]` of int32 or int64, with x's leading sizes. One outside `[0, E)` adds
            nothing.
        expert_weights: Of the same shape, and of any float dtype.
    """
    layer = Layer(x, w, v, b, c, down, down_bias, name_of(activation), layout, bool(recompute))
    return experts.run(Routed(layer, expert_ids, expert_weights, None))


def grouped_mlp(
    x: Tensor,
    w: Weight,
    v: Weight | None,
    down: Weight,
    offsets: Tensor,
    b: Tensor | None = None,
    c: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    activation: str | Gate = "silu",
    layout: str | None = None,
    recompute: bool = False,
) -> Tensor:
    """Each expert's `gated_mlp` of its own rows, for an x of `[R, K]` that is sorted by expert. See `moe`.

    Args:
        offsets: `[E]` of int32 or int64, on x's device: where each expert's rows end. Each is read as at
            least the one before, and at most R. Rows past the last give zeros.
    """
    if offsets is None:
        raise TypeError("offsets is None; expected a tensor")
    layer = Layer(x, w, v, b, c, down, down_bias, name_of(activation), layout, bool(recompute))
    return experts.run(Routed(layer, None, None, offsets))


def _checked(layer: Layer, has_experts: bool = False) -> Layer:
    check_types(layer := with_scales_apart(layer))
    layer = layer._replace(x=layer.x.values()) if is_jagged(layer.x) and not has_experts else layer
    check(layer, autocast_target(layer.x), has_experts)
    return layer


def fused_glu(
    x: Tensor,
    w: Weight,
    b: Tensor | None = None,
    v: Weight | None = None,
    c: Tensor | None = None,
    activation: str | Gate = "none",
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
    _checked(Layer(x, w, v, b, c))
    raise swapped


def explain(
    x: Tensor,
    w: Weight,
    v: Weight | None = None,
    b: Tensor | None = None,
    c: Tensor | None = None,
    *,
    activation: str | Gate = "silu",
    layout: str | None = None,
    recompute: bool = False,
) -> Explanation:
    """Says how `glu` would run these arguments here and now, and runs nothing.

    The result has `.backend` (`dual_gemm` or `fallback`), `.kernel` (a name or None), `.reasons` (why not
    `dual_gemm`) and `.copies` (the arguments that would be copied first). Under the `dual_gemm` setting, a
    call that has reasons raises.

    With a w of `[E, N, K]` it speaks of `moe` and `grouped_mlp`, and x stands for the rows of all experts.
    """
    stored = w.data if isinstance(w, Float8Weight) else w
    has_experts = isinstance(stored, Tensor) and stored.dim() == 3
    layer = _checked(Layer(x, w, v, b, c, layout=layout), has_experts)
    known, trains = find_activation(activation), needs_gradients(layer)
    purpose = Pass.SAVE if trains and not recompute and not layer.scales() else Pass.FORWARD
    plain_because = why_for_weights(layer) or (why_plain(layer) if trains else None)
    expert_rows = Routed(layer).rows() if has_experts else None
    return route(layer, known, current_backend(), purpose, autocast_target(x), plain_because, expert_rows)
