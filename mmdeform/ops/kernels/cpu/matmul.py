"""The innermost loop of a matrix product: six rows of sums that stay in the vector registers."""

import numpy as np

from .launch import Ints, jit_inline, jit_subroutine
from .simd import CACHE_LINE_LANES, HAS_AVX512, Vector, broadcast_scalar, load_vector

ROWS = 6
ITEMS_PER_BLOCK = 16 * ROWS
# Six rows of sums, of this many bytes each, fill the registers.
SUM_BYTES = 256 if HAS_AVX512 else 64
type Sums = tuple[Vector, ...]


@jit_subroutine
def create_aligned_zeros(size: int, like: np.ndarray) -> np.ndarray:
    """Return `size` zeros aligned to a cache line, so that no vector spans two cache lines."""
    buffer = np.zeros(size + CACHE_LINE_LANES, like.dtype)
    skip = (64 - np.int64(buffer.ctypes.data) % 64) // like.itemsize
    return buffer[skip : skip + size]


@jit_inline
def create_zero_sums(like: np.ndarray, lanes: Ints) -> Sums:
    zero = broadcast_scalar(0, like, lanes)
    return zero, zero, zero, zero, zero, zero


@jit_inline
def compute_row_starts(first: int, step: int, rows: int) -> Ints:
    """Return six row start indices, `step` apart. If `rows` < 6, the last index is repeated."""
    last = first + (rows - 1) * step
    return (
        first,
        min(first + step, last),
        min(first + 2 * step, last),
        min(first + 3 * step, last),
        min(first + 4 * step, last),
        min(first + 5 * step, last),
    )


@jit_inline
def accumulate_products(
    sums: Sums,
    left: np.ndarray,
    starts: Ints,
    left_step: int,
    right: np.ndarray,
    right_start: int,
    right_step: int,
    terms: int,
    lanes: Ints,
) -> Sums:
    """Return `sums[i] + Σ_k left[starts[i] + k·left_step] · (vector k of right)`."""
    s0, s1, s2, s3, s4, s5 = sums
    for k in range(terms):
        vector, shift = load_vector(right, right_start + k * right_step, lanes), k * left_step
        s0 = s0 + left[np.uint64(starts[0] + shift)] * vector
        s1 = s1 + left[np.uint64(starts[1] + shift)] * vector
        s2 = s2 + left[np.uint64(starts[2] + shift)] * vector
        s3 = s3 + left[np.uint64(starts[3] + shift)] * vector
        s4 = s4 + left[np.uint64(starts[4] + shift)] * vector
        s5 = s5 + left[np.uint64(starts[5] + shift)] * vector
    return s0, s1, s2, s3, s4, s5
