"""Which of torch's ops can be part of a GLU, whatever the numbers and the number of tokens."""

import sys
from collections.abc import Sequence
from typing import Any

# Smooth functions, which a few numbers pin down. A clamp or a test for NaN might show on none of them.
_ARITHMETIC = "add sub rsub mul div neg reciprocal pow sqrt exp tanh erf erfc sigmoid silu gelu relu glu"
COPIES = ("_to_copy", "clone", "_unsafe_view", "alias", "detach")
_ALLOWED = {*_ARITHMETIC.split(), *COPIES}
# These may leave the probe's few tokens as they are, and not others. By the place of their `dim`.
_CUTS = {"slice": 1, "select": 1, "squeeze": 1, "unbind": 1, "split": 2, "split_with_sizes": 2}


def stem_of(op: Any) -> str:
    return str(op.overloadpacket.__name__).removesuffix("_")


def is_elementwise(op: Any, args: Sequence[Any], token_dims: int) -> bool:
    name = stem_of(op)
    if name not in _CUTS:
        return name in _ALLOWED or (op.is_view and name not in ("as_strided", "unfold"))
    dim = args[_CUTS[name]] if len(args) > _CUTS[name] else 0
    is_whole = name == "slice" and tuple(args[2:]) in ((), (0, sys.maxsize), (None, None))
    return is_whole or (isinstance(dim, int) and dim % args[0].dim() >= token_dims)
