"""The kernels of the experts' backward, and what the host does around them."""

import itertools
from collections import Counter

import pytest
import torch
from experts import (
    WEIGHTS,
    assert_step_is_close,
    assert_step_is_right,
    by_k,
    forced_in_both_passes,
    framed,
    free_buffers_of_nan,
    host_may_not_wait,
    launches_of,
    loop,
    mixture,
    step,
    with_absent_choices,
    with_counts,
)
from launches import pass_of
from support import (
    ACTIVATIONS,
    EXPERT_GRADIENT_PASSES,
    EXPERT_PASSES,
    HALVES,
    LAYOUTS,
    assert_same,
    each_half,
    example_gates,
    kernels_for,
    kernels_launched,
)

from cutlass_glu import backend
from cutlass_glu._codegen.tiles import Pass
from cutlass_glu._ops import schemas

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper", "dual_gemm")]
each_recompute = pytest.mark.parametrize("recompute", [False, True], ids=["kept", "recompute"])
each_storage = pytest.mark.parametrize("transposed", [(), ("w", "v"), ("down",), WEIGHTS], ids="-".join)


@pytest.fixture(
    params=[
        (kernel, names)
        for kernel in kernels_for(*EXPERT_GRADIENT_PASSES)
        for names in ((), WEIGHTS)
        if pass_of(kernel) is not (Pass.EXPERT_BRANCHES_BY_K if names else Pass.EXPERT_BRANCHES)
    ],
    ids=lambda param: "-".join([param[0], *param[1]]),
)
def with_each_kernel(request):
    """Forces it, and gives the weights that must then be transposed."""
    with forced_in_both_passes(request.param[0]):
        yield request.param[1]


def stored_with(transposed, in_frames=()):
    def store(given):
        free_buffers_of_nan("cuda")
        return given.changed(by_k, transposed).changed(framed, in_frames)

    return store


@each_half
def test_every_count_of_rows(dtype, with_each_kernel):
    """Each width of a tile, each length of a last stage, and experts of more than one batch of tokens."""
    counts = [0, *(count for width in range(16, 193, 16) for count in (width - 15, width))]
    counts += [0, 0, 193, 255, 256, 257, 385, 512, 513, 1100, 0]
    tokens = with_counts(counts, "cuda", dtype, top_k=2, k=200, n=136, h=328)
    groups = tokens._replace(x=tokens.x.repeat(2, 1)).in_groups(torch.tensor(counts).cumsum(0))
    for given in (tokens, groups):
        assert_step_is_right(given, layouts=LAYOUTS, store=stored_with(with_each_kernel))


@pytest.mark.parametrize("kernel", kernels_for(*EXPERT_PASSES))
@pytest.mark.parametrize("counts", [[70, 3, 0, 400], [9, 0, 2, 17]], ids=["many", "few"])
def test_each_forward_kernel_in_a_step(kernel, counts):
    """The up kernels write the branches, and the down kernels make the gradient of x from two parts."""
    transposed = ("w", "v") if pass_of(kernel) in (Pass.EXPERT_UP_BY_K, Pass.EXPERT_DOWN) else ()
    given = with_counts(counts, "cuda", top_k=2, k=136, n=200, h=80)
    dout = torch.randn(len(given.x), 80).to(given.x)
    for layout, recompute in itertools.product((None, "interleaved"), (False, True)):
        with forced_in_both_passes(kernel):
            stored = stored_with(transposed)(given.merged(layout))
            assert_step_is_close(
                step(stored, dout, layout=layout, recompute=recompute), given, dout, layout=layout
            )


@pytest.mark.filterwarnings("error:cutlass_glu")  # Which says that a gate could not be compiled.
@pytest.mark.parametrize("activation", [*ACTIVATIONS, "clamped_swiglu", "mish_glu"])
def test_every_gate(activation):
    name = activation if activation in ACTIVATIONS else example_gates()[activation].name
    given = mixture("cuda", tokens=1024, experts=8, top_k=4)
    for transposed, recompute in (((), True), (WEIGHTS, False)):
        assert_step_is_right(given, name, ["interleaved"], stored_with(transposed), recompute=recompute)


def test_odd_sizes_in_windows_of_nan(with_each_kernel):
    sizes = (77, 43, 13), (333, 129, 45), (8, 8, 8), (64, 193, 264)
    for dtype, (k, n, h), layout in zip(HALVES * 2, sizes, LAYOUTS, strict=True):
        tokens = with_counts([130, 0, 1, 259], "cuda", dtype, top_k=3, k=k, n=n, h=h)
        for given in (tokens, tokens.in_groups([37, 37, 38, 120])):
            dout = framed(torch.randn(len(given.x), h).to(given.x))
            stored = stored_with(with_each_kernel, ["x", *WEIGHTS])(given.merged(layout))
            assert_step_is_close(step(stored, dout, layout=layout), given, dout, layout=layout)


def test_absent_choices_and_a_token_of_nan():
    given = with_absent_choices("cuda", torch.bfloat16, 72, 136)
    dout = torch.randn(len(given.x), 136).to(given.x)
    assert_step_is_close(step(stored_with(())(given), dout), given, dout)


def test_a_row_of_nan_spoils_no_other_experts_gradients(with_each_kernel):
    given = with_counts([70, 1, 130, 64, 3], "cuda").changed(by_k, with_each_kernel)
    dout, others = torch.randn(len(given.x), 56).to(given.x), [0, 2, 3, 4]
    expected = step(given, dout)
    for tensor in (given.x, dout):
        tensor[given.expert_ids[:, 0] == 1] = torch.nan
    found = step(given, dout)
    for name in (*WEIGHTS, "b", "c", "down_bias"):
        assert found[name][1].isnan().all(), name
        assert_same(found[name][others], expected[name][others])


def test_many_waves_give_the_same_bits(with_each_kernel):
    given = mixture("cuda", tokens=3000, experts=37, top_k=3, k=520, n=392, h=776).changed(
        by_k, with_each_kernel
    )
    given.expert_ids.masked_fill_(given.expert_ids % 5 == 0, 1)  # Some are empty, and one is large.
    assert_step_is_right(given, recompute=True)
    dout = torch.randn(3000, 776).to(given.x)
    first = step(given, dout)
    for recompute in (False, True, False):
        assert_same(step(given, dout, recompute=recompute), first)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("backends", [("fallback", "dual_gemm"), ("dual_gemm", "fallback")], ids="-".join)
def test_each_backend_reads_the_others_branches(backends, layout):
    given = mixture("cuda", tokens=300)
    given.expert_ids[::5, 0] = -1
    stored, dout = given.merged(layout), torch.randn(300, 56).to(given.x)
    x, w, v, down, b, c, down_bias, *routing = stored
    tensors = [x, w, v, b, c, down, down_bias, *routing, *[None] * 4]
    _, branches = schemas.saving_experts(*tensors, "silu", layout, False, backends[0])
    needs = [tensor is x or tensor is w for tensor in tensors]
    found = schemas.expert_gradients(dout, tensors, "silu", layout, needs, branches, backends[1])
    assert_step_is_close(dict(zip("xw", found, strict=True)), given, dout, layout=layout)


def launches_of_backward(given, names=None, **options):
    leaves = given.trainable(names)
    out = leaves.run(**options)
    dout, wanted = torch.randn_like(out), [leaf for leaf in leaves.floats().values() if leaf.requires_grad]
    return Counter(launches_of(lambda: torch.autograd.grad(out, wanted, dout, retain_graph=True)))


@each_recompute
@each_storage
@pytest.mark.parametrize("layout", LAYOUTS)
def test_auto_launches_only_our_kernels_and_copies_nothing(layout, transposed, recompute):
    given = mixture("cuda").merged(layout).changed(by_k, transposed)
    with backend("auto"):
        assert (
            launches_of_backward(given, layout=layout, recompute=recompute)["dual_gemm_kernel"]
            == 4 + recompute
        )


@pytest.mark.parametrize(
    ("name", "launches"),
    [
        ("x", {"dual_gemm_kernel": 2, "sum_choices": 1}),
        ("v", {"dual_gemm_kernel": 2}),
        ("down", {"dual_gemm_kernel": 2}),
        ("b", {"dual_gemm_kernel": 1, "sum_rows": 1}),
        ("down_bias", {"sum_rows": 1}),
        ("expert_weights", {"dual_gemm_kernel": 1, "add_dots": 1}),
    ],
)
def test_nothing_is_launched_for_a_frozen_input(name, launches):
    assert launches_of_backward(mixture("cuda"), [name]) == {"place_pairs": 1, "weigh_rows": 1, **launches}


def test_the_fallbacks_backward_follows_the_forwards_setting():
    leaves = mixture("cuda").trainable()
    with backend("fallback"):
        out = leaves.run()
    names = kernels_launched(lambda: out.sum().backward(retain_graph=True))
    assert any("gate_backward" in name for name in names)
    assert not any("dual_gemm_kernel" in name for name in names)


@pytest.mark.parametrize(
    ("setting", "dtype"),
    [("auto", torch.float16), ("auto", torch.bfloat16), ("fallback", torch.bfloat16)],
    ids=str,
)
def test_the_host_never_waits(setting, dtype):
    tokens = mixture("cuda", dtype)
    dout = torch.randn(96, 56).to(tokens.x)
    for given in (tokens, tokens.in_groups([0, 1, 1, 90])):
        with backend(setting):
            expected = step(given, dout)
            with host_may_not_wait():
                found = step(given, dout)
        assert_same(found, expected)


@each_recompute
@each_half
def test_a_graph_of_a_step_follows_new_routing(dtype, recompute):
    given, graph = mixture("cuda", dtype), torch.cuda.CUDAGraph()
    dout = torch.randn(96, 56).to(given.x)
    step(given, dout, recompute=recompute)
    with torch.cuda.graph(graph):
        results = step(given, dout, recompute=recompute)
    for low, high in ((-1, 3), (2, 3)):
        given.expert_ids.random_(low, high)
        graph.replay()
        assert_same(results, step(given, dout, recompute=recompute))


def test_a_graph_that_the_fallback_would_have_to_wait_in_is_refused(monkeypatch):
    given = mixture("cuda", torch.float16)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with backend("fallback"), pytest.raises(RuntimeError, match="a CUDA graph cannot hold the gradients"):
        step(given)


@pytest.mark.parametrize(("tokens", "takes_kernels"), [(2**19, True), (2**20, False)])
def test_a_float16_gradient_over_very_many_rows_of_one_expert(tokens, takes_kernels):
    given = mixture("cuda", torch.float16, tokens=tokens, experts=1, top_k=1, n=64, h=64, bias=False)
    dout = torch.randn(tokens, 64).to(given.x) / 32
    exact, eager = (step(tensors, dout, loop) for tensors in (given.changed(torch.Tensor.double), given))
    with backend("auto"):
        found, out = step(given, dout), given.trainable().run()
    for name in WEIGHTS:
        assert (found[name] - exact[name]).norm() <= 2 * (eager[name] - exact[name]).norm(), name
    launched = kernels_launched(lambda: out.backward(dout, retain_graph=True))
    assert any("dual_gemm_kernel" in name for name in launched) == takes_kernels


def test_out_of_memory_is_torchs_own_error():
    """Only the rows of x's gradient are too large."""
    huge = mixture("cuda", tokens=2**9, experts=1, top_k=2**10, k=2**18, n=8, h=8, bias=False).trainable(
        ["x"]
    )
    out = huge.run()
    with pytest.raises(torch.OutOfMemoryError):
        out.sum().backward()
    assert_step_is_right(mixture("cuda"))
