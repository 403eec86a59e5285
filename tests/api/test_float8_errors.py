"""What a bad call with float8 weights is told."""

import re

import pytest
import torch
from experts import mixture
from float8_layers import E4M3, in_float8, ours

from cutlass_glu import Float8Weight, explain, glu, moe

DATA, X = torch.zeros(384, 320).to(E4M3), torch.zeros(2, 320, dtype=torch.bfloat16)
GOOD = Float8Weight(DATA, torch.ones(()))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"v": Float8Weight(DATA, torch.ones(384))},
            ValueError,
            "v.scale has shape [384]; expected a single element, or [1, 1] for each tensor, "
            "[384, 1] for each row, [3, 3] for each block",
        ),
        ({"w": Float8Weight(DATA, torch.ones(1, 384))}, ValueError, "w.scale has shape [1, 384]"),
        ({"w": Float8Weight(DATA, torch.ones(2, 1))}, ValueError, "w.scale has shape [2, 1]"),
        ({"w": Float8Weight(DATA, torch.ones(1, 3, 3))}, ValueError, "w.scale has shape [1, 3, 3]"),
        (
            {"w": Float8Weight(DATA, torch.ones(3, 3)), "v": None, "layout": "gate_first"},
            ValueError,
            "its N of 192 is no multiple of 128",
        ),
        ({"w": Float8Weight(DATA, 1.0)}, TypeError, "w.scale is a float; expected a tensor"),
        ({"w": Float8Weight(None, GOOD.scale)}, TypeError, "w.data is None; expected a tensor"),
        (
            {"w": Float8Weight(DATA, torch.tensor(1))},
            TypeError,
            "w.scale has dtype torch.int64; expected a float",
        ),
        ({"w": Float8Weight(DATA, GOOD.scale.to("meta"))}, ValueError, "w.scale is on meta; expected cpu"),
        (
            {"w": Float8Weight(DATA.to(torch.float8_e5m2), GOOD.scale)},
            TypeError,
            "expected torch.float8_e4m3fn",
        ),
        (
            {"w": Float8Weight(DATA[:, :64], GOOD.scale)},
            ValueError,
            "w has shape [384, 64]; expected [N, 320]",
        ),
        ({"v": DATA.bfloat16()}, TypeError, "v is a tensor; expected a Float8Weight without block scales"),
        ({"v": Float8Weight(DATA, torch.ones(3, 3))}, TypeError, "v is a Float8Weight with block scales"),
        ({"x": X.float()}, TypeError, "x has dtype torch.float32; expected torch.float16 or torch.bfloat16"),
        ({"w": DATA, "v": DATA}, TypeError, "or a Float8Weight that has its scale too"),
        (
            {
                "x": X[:, :128],
                "w": Float8Weight(DATA[:256, :128], torch.ones(2, 1)),
                "v": None,
                "layout": "interleaved",
            },
            ValueError,
            "could be for blocks or for interleaved branches; expected [256, 1]",
        ),
        ({"b": GOOD}, TypeError, "b is a Float8Weight; expected a tensor"),
    ],
)
def test_bad_arguments(changes, error, message):
    for function in (glu, explain):
        with pytest.raises(error, match=re.escape(message)):
            function(**{"x": X, "w": GOOD, "v": GOOD} | changes)


def test_autocast_does_not_change_the_dtype_that_an_error_names():
    wide = Float8Weight(GOOD.data.float(), GOOD.scale)
    with torch.autocast("cpu"), pytest.raises(TypeError, match=r"w\.data has dtype torch\.float32"):
        glu(X, wide, GOOD)


def test_bad_arguments_of_experts():
    given, _ = in_float8(mixture(), "row")
    with pytest.raises(ValueError, match=r"down.scale has shape \[4\]; .* \[4, 56, 1\] for each row.* of E"):
        ours(given._replace(down=Float8Weight(given.down.data, torch.ones(4))))
    with pytest.raises(TypeError, match="expert_weights is None"):
        moe(given.x, given.w, given.v, given.down, given.expert_ids, None)
    with pytest.raises(TypeError, match="down is None"):
        moe(given.x, given.w, given.v, None, given.expert_ids, given.expert_weights)
