"""Matrices with aligned rows.

cuBLAS is up to nine times slower if either a stride or an extent is no multiple of eight. For such an N, the
matrices that stay inside a layer get more columns, and its GEMMs run over those too.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# matrices.h has the same three numbers.
ALIGNMENT = 8
_PITCH = 32  # Keeps the kernels' stores on whole memory sectors.
MIN_ROWS_TO_PAD = 256  # With fewer tokens, copies take longer than they save, so GEMMs skip the padding.


def padded_width(n: int, like: Tensor) -> int:
    return (n + _PITCH - 1) // _PITCH * _PITCH if like.is_cuda and n % ALIGNMENT != 0 else n


def without_padding(matrix: Tensor, n: int) -> Tensor:
    return matrix if matrix.shape[1] == n else matrix[:, :n]


def new_aligned(like: Tensor, m: int, n: int) -> Tensor:
    return like.new_empty_strided((m, n), (padded_width(n, like), 1))


def new_padded(like: Tensor, m: int, n: int, zeroed: bool) -> Tensor:
    """The padding must be `zeroed` for a GEMM that sums over it. The first n columns are left empty."""
    matrix = like.new_empty(m, padded_width(n, like))
    if zeroed and matrix.shape[1] != n:
        matrix[:, n:].zero_()
    return matrix


def padded(matrix: Tensor, zeroed: bool) -> Tensor:
    m, n = matrix.shape
    if padded_width(n, matrix) == n:
        return matrix
    copy = new_padded(matrix, m, n, zeroed)
    copy[:, :n].copy_(matrix)
    return copy


def aligned_copy(tensor: Tensor) -> Tensor:
    """For the kernels, which never read the padding."""
    *leading, k = tensor.shape
    return tensor.new_empty(*leading, k + -k % max(ALIGNMENT, 16 // tensor.itemsize))[..., :k].copy_(tensor)


def as_one_product(pairs: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """For the sum of a few products whose K is short and odd: two aligned factors."""
    (m, n), k, zero = pairs[0][0].shape, pairs[0][1].shape[1], pairs[0][1].new_zeros(1, 1)
    lefts, rights = zip(*pairs, strict=True)
    gap = -n % ALIGNMENT * len(pairs)
    return torch.cat([*lefts, zero.expand(m, gap)], dim=1), torch.cat([*rights, zero.expand(gap, k)])


def waits_for_the_host(like: Tensor, x_shape: Sequence[int], n: int) -> bool:
    """Whether the GPU is known to run this layer faster than Python launches it. This adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return like.is_cuda and statically_known_true((math.prod(x_shape[:-1]) + 256) * x_shape[-1] * n < 2**31)


def gains_from_down(trains: bool, x: Tensor, n: int) -> bool:
    """Whether a graph should give the op its down projection, which the compiler then cannot improve."""
    return trains or n % ALIGNMENT != 0 or waits_for_the_host(x, x.shape, n)
