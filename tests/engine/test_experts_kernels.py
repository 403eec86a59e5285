"""Every kernel of the experts, forced in turn; and what the host does around them."""

import itertools
import re

import pytest
import torch
from experts import (
    WEIGHTS,
    assert_close,
    assert_right,
    by_k,
    framed,
    free_buffers_of_nan,
    host_may_not_wait,
    judge_of,
    launches_of,
    mixture,
    require_expert_kernels,
    stored_for,
    with_absent_choices,
    with_counts,
)
from guard_bands import Bands
from launches import pass_of, require
from support import (
    ACTIVATIONS,
    EXPERT_PASSES,
    HALVES,
    LAYOUTS,
    assert_same,
    each_half,
    example_gates,
    kernels_for,
    misaligned,
)

from cutlass_glu import backend, explain
from cutlass_glu._codegen.tiles import Pass
from cutlass_glu._engine.backend import forced_kernel
from cutlass_glu._engine.misfits import expert_passes
from cutlass_glu._spec.layer import Layer

pytestmark = pytest.mark.gpu


@pytest.fixture(params=kernels_for(*EXPERT_PASSES))
def kernel(request):
    require(request.param)
    with forced_kernel(request.param):
        yield request.param


def run_with(kernel, given, layout=None, in_frames=(), **options):
    """A forced kernel runs only if the weights are stored for its pass."""
    stored = stored_for(pass_of(kernel), given.merged(layout)).changed(framed, in_frames)
    x, w, v, down, *_ = stored
    assert pass_of(kernel) in expert_passes(Layer(x, w, v, down=down, layout=layout), x.dtype)[0]
    free_buffers_of_nan("cuda")
    return stored.run(layout=layout, **options)


def test_every_width_of_tile(kernel):
    most = int(re.search(r"_(\d+)x\d+x\d+", kernel)[1])
    widths = [count for width in range(16, most + 1, 16) for count in (width - 15, width)]
    counts = [0, *widths, 0, most + 1, 2 * most, 2 * most + 17, 5 * most - 3, 0]
    for dtype in HALVES:
        given = with_counts(counts, "cuda", dtype, top_k=2, k=200, n=136, h=264)
        assert_right(out := run_with(kernel, given), given)
        assert_same(run_with(kernel, given), out)
        groups = given._replace(x=given.x.repeat(2, 1)).in_groups(torch.tensor(counts).cumsum(0))
        assert_right(run_with(kernel, groups), groups)


def test_every_activation_and_layout(kernel):
    is_up = pass_of(kernel) in (Pass.EXPERT_UP, Pass.EXPERT_UP_BY_K)
    activations = [*ACTIVATIONS, example_gates()["clamped_swiglu"].name] if is_up else ["silu"] * 4
    for activation, (dtype, bias) in zip(
        activations, itertools.cycle(itertools.product(HALVES, (True, False)))
    ):
        given = with_counts([70, 3, 0, 200], "cuda", dtype, top_k=2, k=136, n=72, h=80, bias=bias)
        judge = judge_of(given, activation)
        for layout in LAYOUTS if is_up else [None]:
            assert_right(run_with(kernel, given, layout, activation=activation), given, judge=judge)


def test_many_waves_give_the_same_bits_wherever_a_token_stands(kernel):
    given = mixture("cuda", tokens=3000, experts=5, top_k=3, k=520, n=520, h=776)
    for tensor in (given.x, given.expert_ids, given.expert_weights):
        tensor[[1111, 2999]] = tensor[0].clone()
    assert_right(out := run_with(kernel, given), given)
    assert_same(out[[1111, 2999]], out[[0, 0]])


def test_neighbouring_memory_is_not_read(kernel):
    """Each operand is a window of NaN, with odd sizes, and is read in place."""
    bands, given = Bands(), with_counts([37, 0, 150, 1], "cuda", top_k=2, k=77, n=43, h=13)
    windows = stored_for(pass_of(kernel), given).changed(framed, ["x", *WEIGHTS])
    windows = windows.changed(bands.around, ["b", "c", "down_bias", "expert_weights"])
    x, w, v, down, b, c, down_bias, *_ = windows
    purposes, copies = expert_passes(Layer(x, w, v, b, c, down, down_bias), x.dtype)
    assert (pass_of(kernel) in purposes, copies) == (True, {})
    assert_right(windows.run(), given)


def test_odd_sizes_gathered_and_in_order(kernel):
    sizes = (77, 264), (333, 45), (13, 72), (128, 64)
    for dtype, (k, h), layout in zip(HALVES * 2, sizes, LAYOUTS, strict=True):
        tokens = with_absent_choices("cuda", dtype, k, h)
        groups = tokens._replace(x=framed(tokens.x[6:].repeat(3, 1))).in_groups([37, 37, 38, 301])
        groups.x[301:] = torch.nan
        for given in (tokens, groups):
            assert_right(run_with(kernel, given, layout, WEIGHTS), given)


@pytest.mark.parametrize("eighths", range(4, 9))
@pytest.mark.parametrize("kernel", kernels_for(Pass.EXPERT_UP, Pass.EXPERT_DOWN), indirect=True)
def test_narrowed_tiles(kernel, eighths):
    """For few pairs. Tiles of so many eighths are the narrowest that cover these sizes in one wave."""
    columns = torch.cuda.get_device_properties().multi_processor_count // 8
    n, h = 8 * eighths * columns - 3, 16 * eighths * columns - 5
    counts = [1, 16, 0, 35, 2, 17, 5, 3]
    given = with_counts(counts, "cuda", HALVES[eighths % 2], top_k=2, k=200, n=n, h=h)
    assert_right(run_with(kernel, given, LAYOUTS[eighths % 4], WEIGHTS), given)


@pytest.mark.filterwarnings("error:cutlass_glu")  # Which says that it could not be compiled.
@pytest.mark.parametrize("kernel", kernels_for(Pass.EXPERT_UP_BY_K)[-1:], indirect=True)
def test_a_users_gate_in_the_largest_tile(kernel):
    name = example_gates()["mish_glu"].name
    tokens = mixture("cuda", tokens=500, k=77)
    for given in (tokens, tokens.in_groups([3, 3, 400, 477])):
        judge = judge_of(given, name)
        for layout in (None, "interleaved"):
            assert_right(run_with(kernel, given, layout, WEIGHTS, activation=name), given, judge=judge)


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_auto_launches_only_our_kernels_and_copies_nothing(layout):
    for names in ((), WEIGHTS):
        given = mixture("cuda", tokens=300).merged(layout).changed(by_k, names)
        route = explain(given.x, given.w, given.v, given.b, given.c, layout=layout)
        assert (route.backend, route.copies) == ("dual_gemm", ())
        assert pass_of(route.kernel) is (Pass.EXPERT_UP_BY_K if names else Pass.EXPERT_UP)
        launches = launches_of(lambda given=given: given.run(layout=layout))
        assert launches.count("dual_gemm_kernel") == 2
        assert "place_pairs" in launches


@pytest.mark.usefixtures("hopper")
def test_groups_only_read_their_offsets():
    launches = launches_of(mixture("cuda", tokens=130).in_groups([3, 3, 90, 120]).run)
    assert sorted(launches) == ["dual_gemm_kernel", "dual_gemm_kernel", "read_offsets"]


@pytest.mark.usefixtures("hopper")
def test_a_few_pairs_need_no_sort():
    assert not {"count_pairs", "place_pairs"} & {*launches_of(mixture("cuda", tokens=16, top_k=8).run)}


@pytest.mark.usefixtures("hopper")
def test_past_the_limit_of_experts():
    given = mixture("cuda", tokens=200, experts=1025, k=16, n=16, h=32)
    given.expert_ids.remainder_(4).add_(1021)
    assert "E is 1025, past the kernel's limit of 1024" in explain(*given[:3]).reasons
    assert_right(given.run(), given)
    with backend("dual_gemm"), pytest.raises(RuntimeError, match="E is 1025"):
        given.run()


@pytest.mark.usefixtures("hopper", "dual_gemm")
@pytest.mark.parametrize("size", ["n", "h"])
def test_out_of_memory_is_torchs_own_error(size):
    huge = mixture("cuda", tokens=2**19, experts=1, top_k=1, k=8, **{"n": 8, "h": 8, size: 2**20})
    with pytest.raises(torch.OutOfMemoryError):
        huge.run()
    given = mixture("cuda")
    assert_right(given.run(), given)


@pytest.mark.usefixtures("hopper", "dual_gemm")
@pytest.mark.parametrize("tokens", [1, 300])
def test_the_host_never_waits(tokens):
    given = mixture("cuda", tokens=tokens)
    for one in (given, given.in_groups([0, 1, 1, 200]), given.changed(misaligned, given.given())):
        with host_may_not_wait():
            out = one.run()
        assert_close(out, one)


@each_half
@pytest.mark.parametrize("setting", ["fallback", "dual_gemm"])
@pytest.mark.parametrize("tokens", [4, 300])
def test_a_graph_follows_new_routing(dtype, setting, tokens):
    if setting == "dual_gemm":
        require_expert_kernels()
    given, graph = mixture("cuda", dtype, tokens=tokens), torch.cuda.CUDAGraph()
    both = given, given.in_groups([0, 0, 0, 0])
    with backend(setting):
        given.run()
        with torch.cuda.graph(graph):
            outs = [one.run() for one in both]
    for low, high in ((0, 4), (2, 3), (-2, 7)):
        given.expert_ids.random_(low, high)
        both[1].offsets.random_(1, tokens + 1)
        graph.replay()
        for out, one in zip(outs, both, strict=True):
            assert_close(out, one)
