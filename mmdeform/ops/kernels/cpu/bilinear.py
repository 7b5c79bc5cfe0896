"""Bilinear sampling of blocks of points. Out-of-bounds pixels count as 0.

A block is a float array and an integer array that hold the fields of each point. The fields are
stored in chunks of `CHUNK` points, so that LLVM vectorizes the loops over points.
"""

import numpy as np

from .launch import Ints, jit_inline, jit_uncounted
from .simd import Vector, accumulate_vector, load_vector

POINTS_PER_BLOCK = 384
CHUNK, _FIELD_COUNT = 16, 15
CHUNK_STRIDE = CHUNK * _FIELD_COUNT
# Float fields. `compute_point_grads` replaces `Y`, `X` and `WEIGHT` by their gradients.
(
    Y,
    X,
    WEIGHT,
    ANCHOR_Y,
    ANCHOR_X,
    SCALE_Y,
    SCALE_X,
    SHIFT_Y,
    SHIFT_X,
    HEIGHT,
    WIDTH,
    _CORNER_WEIGHTS,
) = (field * CHUNK for field in range(12))
# Integer fields: the first row of the point's level, and the rows of its four corners.
FIRST_ROW, _CORNER_ROWS = 0, CHUNK
_OUT_OF_BOUNDS = np.uint32(2**32 - 1)

type Block = tuple[np.ndarray, np.ndarray]
type Floats = tuple[float, ...]
type Vectors = tuple[Vector, ...]


@jit_inline
def get_field_index(point: int) -> np.uint64:
    """Return the index of the first field of `point`."""
    number = np.uint64(point)
    return number // np.uint64(CHUNK) * np.uint64(CHUNK_STRIDE) + number % np.uint64(CHUNK)


@jit_inline
def add_unsigned(start: np.uint64, offset: int) -> np.uint64:
    """Return `start + offset` as a uint64, so that Numba omits its negative-index check."""
    return start + np.uint64(offset)


@jit_inline
def allocate_block(point_count: int, like: np.ndarray) -> Block:
    size = -(-point_count // CHUNK) * CHUNK_STRIDE
    return np.zeros(size, like.dtype), np.zeros(size, np.uint32)


@jit_inline
def allocate_dot_products(block: Block) -> np.ndarray:
    return np.zeros(block[0].size // _FIELD_COUNT * 4, block[0].dtype)


@jit_inline
def _find_neighbors(floats: np.ndarray, field_index: np.uint64, axis: int) -> tuple:
    """Return the indices, weights and in-bounds flags of the two pixels adjacent to a point.

    `field_index` is the index of the point's first field, and `axis` is `Y` or `X`.
    """
    field_index, zero, one = add_unsigned(field_index, axis), np.float32(0), np.float32(1)
    scaled = floats[add_unsigned(field_index, SCALE_Y)] * floats[field_index]
    position, size = (
        floats[add_unsigned(field_index, ANCHOR_Y)]
        + floats[add_unsigned(field_index, SHIFT_Y)]
        + scaled,
        floats[add_unsigned(field_index, HEIGHT)],
    )
    clamped = position if position > -one - one else -one - one  # NaN maps to -2.
    clamped = clamped if clamped < size else size
    low, last = np.floor(clamped), size - one
    has_low = one if (low >= zero) & (low < size) else zero
    has_high = one if (low >= -one) & (low < last) else zero
    fraction = clamped - low + (position - position)  # NaN if `position` is not finite.
    below, above = low if low > zero else zero, low + one if low > -one else zero
    below, above = below if below < last else last, above if above < last else last
    weights = (one - fraction) * has_low, fraction * has_high
    return np.int32(below), np.int32(above), weights[0], weights[1], has_low, has_high


@jit_uncounted
def locate_corners(block: Block, point_count: int) -> None:
    """Store the row indices and the weights of each point's four corners in `block`."""
    floats, integers = block
    for chunk in range(0, point_count, CHUNK):
        start = get_field_index(chunk)
        for lane in range(CHUNK):
            field_index = add_unsigned(start, lane)
            x0, x1, wx0, wx1, has_left, has_right = _find_neighbors(floats, field_index, X)
            y0, y1, wy0, wy1, has_top, has_bottom = _find_neighbors(floats, field_index, Y)
            width = np.int32(floats[add_unsigned(field_index, WIDTH)])
            first_row = integers[add_unsigned(field_index, FIRST_ROW)]
            top, bottom = np.uint32(first_row + y0 * width), np.uint32(first_row + y1 * width)
            # Callers skip an out-of-bounds point, because a zero weight times an infinite pixel is
            # NaN. A point with a NaN weight is not skipped.
            is_outside = (has_left + has_right + wx0) * (has_top + has_bottom + wy0) == 0
            rows = add_unsigned(field_index, _CORNER_ROWS)
            integers[rows] = _OUT_OF_BOUNDS if is_outside else np.uint32(top + x0)
            integers[add_unsigned(rows, CHUNK)] = top + x1
            integers[add_unsigned(rows, 2 * CHUNK)] = bottom + x0
            integers[add_unsigned(rows, 3 * CHUNK)] = bottom + x1
            weight, weights = (
                floats[add_unsigned(field_index, WEIGHT)],
                add_unsigned(field_index, _CORNER_WEIGHTS),
            )
            floats[weights] = weight * wy0 * wx0
            floats[add_unsigned(weights, CHUNK)] = weight * wy0 * wx1
            floats[add_unsigned(weights, 2 * CHUNK)] = weight * wy1 * wx0
            floats[add_unsigned(weights, 3 * CHUNK)] = weight * wy1 * wx1


@jit_inline
def _read_four_fields(table: np.ndarray, field_index: np.uint64) -> tuple:
    return (
        table[field_index],
        table[add_unsigned(field_index, CHUNK)],
        table[add_unsigned(field_index, 2 * CHUNK)],
        table[add_unsigned(field_index, 3 * CHUNK)],
    )


@jit_inline
def get_corners(block: Block, point: int, base: int, channels: int) -> tuple[bool, tuple, Floats]:
    """Return whether `point` is in bounds, its corners' indices from `base`, and their weights."""
    field_index = get_field_index(point)
    a, b, c, d = _read_four_fields(block[1], add_unsigned(field_index, _CORNER_ROWS))
    starts = (
        base + np.int64(a) * channels,
        base + np.int64(b) * channels,
        base + np.int64(c) * channels,
        base + np.int64(d) * channels,
    )
    return (
        a != _OUT_OF_BOUNDS,
        starts,
        _read_four_fields(block[0], add_unsigned(field_index, _CORNER_WEIGHTS)),
    )


@jit_inline
def load_corners(values: np.ndarray, starts: Ints, channel: int, lanes: Ints) -> Vectors:
    return (
        load_vector(values, starts[0] + channel, lanes),
        load_vector(values, starts[1] + channel, lanes),
        load_vector(values, starts[2] + channel, lanes),
        load_vector(values, starts[3] + channel, lanes),
    )


@jit_inline
def interpolate_corners(weights: Floats, corners: Vectors) -> Vector:
    top = weights[0] * corners[0] + weights[1] * corners[1]
    return top + weights[2] * corners[2] + weights[3] * corners[3]


@jit_inline
def scatter_gradient(
    grad_values: np.ndarray, starts: Ints, channel: int, weights: Floats, grad: Vector
) -> None:
    accumulate_vector(grad_values, starts[0] + channel, weights[0] * grad)
    accumulate_vector(grad_values, starts[1] + channel, weights[1] * grad)
    accumulate_vector(grad_values, starts[2] + channel, weights[2] * grad)
    accumulate_vector(grad_values, starts[3] + channel, weights[3] * grad)


@jit_inline
def add_products(sums: Vectors, grad: Vector, corners: Vectors) -> Vectors:
    return (
        sums[0] + grad * corners[0],
        sums[1] + grad * corners[1],
        sums[2] + grad * corners[2],
        sums[3] + grad * corners[3],
    )


@jit_uncounted
def compute_point_grads(block: Block, point_count: int, dot_products: np.ndarray) -> None:
    """Replace the `Y`, `X` and `WEIGHT` fields of `block` by their gradients.

    `dot_products` [points, 4] holds the dot product of each sample's gradient with each corner.
    """
    floats = block[0]
    for chunk in range(0, point_count, CHUNK):
        start = get_field_index(chunk)
        for lane in range(CHUNK):
            field_index, first = add_unsigned(start, lane), np.uint64(4 * (chunk + lane))
            _, _, wx0, wx1, left, right = _find_neighbors(floats, field_index, X)
            _, _, wy0, wy1, top, bottom = _find_neighbors(floats, field_index, Y)
            d00, d01 = dot_products[first], dot_products[add_unsigned(first, 1)]
            d10, d11 = dot_products[add_unsigned(first, 2)], dot_products[add_unsigned(first, 3)]
            upper, lower = wx0 * d00 + wx1 * d01, wx0 * d10 + wx1 * d11
            slope_x = wy0 * (right * d01 - left * d00) + wy1 * (right * d11 - left * d10)
            weight, slope_y = (
                floats[add_unsigned(field_index, WEIGHT)],
                bottom * lower - top * upper,
            )
            floats[add_unsigned(field_index, X)] = (
                weight * slope_x * floats[add_unsigned(field_index, SCALE_X)]
            )
            floats[add_unsigned(field_index, Y)] = (
                weight * slope_y * floats[add_unsigned(field_index, SCALE_Y)]
            )
            floats[add_unsigned(field_index, WEIGHT)] = wy0 * upper + wy1 * lower
