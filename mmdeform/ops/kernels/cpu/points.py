"""Sampling coordinates for convolution, aggregation and attention, read from the raw offsets.

An *item* is one output position of one image. On each axis, its point `p` of a group is at
`output position · stride + shift[p] + scale[p] · offset`.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...common import Window
from . import bilinear
from .bilinear import CHUNK, Block, add_unsigned, get_field_index
from .launch import (
    Ints,
    create_zeros,
    jit_inline,
    jit_subroutine,
    jit_uncounted,
    to_flat_array,
    to_flat_array_or_empty,
)
from .simd import (
    broadcast_scalar,
    create_lanes,
    deinterleave_lanes,
    interleave_lanes,
    load_vector,
    store_vector,
)

_LANES = create_lanes(CHUNK)
_NUMPY_DTYPES = {torch.float32: np.float32, torch.float64: np.float64}


class Sizes(NamedTuple):
    output_height: int
    output_width: int
    row_count: int  # Input pixels per image.
    groups: int
    depth: int
    points: int
    stride_y: int
    stride_x: int
    x_first: int  # 1 if offsets are (x, y), and 0 if they are (y, x).


class Points(NamedTuple):
    offset: np.ndarray
    mask: np.ndarray  # Empty if the operator has no mask.
    shifts: np.ndarray  # [(y, x), points]
    scales: np.ndarray  # [(y, x), points]
    levels: np.ndarray  # [(first row, height, width), points]
    sizes: Sizes
    offset_strides: Ints  # Image, row, column and channel.
    mask_strides: Ints


@functools.lru_cache(maxsize=256)
def _create_window_tables(
    size: Ints, window: Window, x_first: bool, dtype: torch.dtype
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `shifts`, `scales` and `levels` for `window`. `x_first` makes taps column-major."""
    kernel_size, _, padding, dilation = (np.array(field)[:, None] for field in window[:4])
    taps = np.indices(window.kernel_size).reshape(2, -1, order="F" if x_first else "C")
    center = dilation * (kernel_size - 1) // 2
    shifts = center - padding + window.offset_scale * (taps * dilation - center)
    shifts = np.ascontiguousarray(shifts, _NUMPY_DTYPES[dtype])
    levels = np.array([0, *size])[:, None].repeat(taps.shape[1], 1)
    return shifts, np.full_like(shifts, window.offset_scale), levels


@functools.lru_cache(maxsize=256)
def _create_level_tables(
    shapes: tuple[Ints, ...], points_per_level: int, dtype: torch.dtype
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    sizes = np.array(shapes).T
    areas = sizes.prod(0)
    levels = np.vstack([areas.cumsum() - areas, sizes]).repeat(points_per_level, 1)
    scales = np.ascontiguousarray(levels[1:], _NUMPY_DTYPES[dtype])
    return np.full_like(scales, -0.5), scales, np.ascontiguousarray(levels)


def describe_window(
    value: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    window: Window,
    x_first: bool = False,
) -> Points:
    """Return the `Points` of a convolution or an aggregation over `window`.

    `value`, `offset` and `mask` are NHWC with any strides. `value` must have the compute dtype.
    """
    (_, height, width, channels), dtype = value.shape, value.dtype
    offset, mask = offset.to(dtype), None if mask is None else mask.to(dtype)
    (_, rows, columns, offset_channels), offsets = offset.shape, to_flat_array(offset)
    tap_count = window.kernel_size[0] * window.kernel_size[1]
    groups = offset_channels // (2 * tap_count)
    shape = height * width, groups, channels // groups, tap_count
    return Points(
        offsets,
        to_flat_array_or_empty(mask, offsets),
        *_create_window_tables((height, width), window, x_first, dtype),
        Sizes(rows, columns, *shape, window.stride[0], window.stride[1], int(x_first)),
        offset.stride(),
        (offset if mask is None else mask).stride(),
    )


def describe_levels(value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor) -> Points:
    """Return the `Points` of an attention call. `value` must have the compute dtype."""
    (_, row_count, heads, depth), dtype = value.shape, value.dtype
    _, query_count, _, level_count, points_per_level = weights.shape
    point_count = level_count * points_per_level
    step = heads * point_count
    return Points(
        to_flat_array(locations.to(dtype).contiguous()),
        to_flat_array(weights.to(dtype).contiguous()),
        *_create_level_tables(tuple(map(tuple, shapes.tolist())), points_per_level, dtype),
        Sizes(1, query_count, row_count, heads, depth, point_count, 0, 0, 1),
        (2 * step * query_count, 0, 2 * step, 1),
        (step * query_count, 0, step, 1),
    )


@jit_inline
def count_padded_points(sizes: Sizes, group_count: int) -> int:
    """Return the number of points in `group_count` groups, rounded up to a multiple of `CHUNK`."""
    return -(-group_count * sizes.points // CHUNK) * CHUNK


@jit_subroutine
def create_block(points: Points, group_count: int) -> tuple[Block, int]:
    """Return a block for `group_count` groups per item, and the block's capacity in items."""
    point_count, padded_point_count = (
        points.sizes.points,
        count_padded_points(points.sizes, group_count),
    )
    item_count = max(1, bilinear.POINTS_PER_BLOCK // max(1, padded_point_count))
    floats, integers = bilinear.allocate_block(item_count * padded_point_count, points.offset)
    for point in range(item_count * padded_point_count):
        field_index, index = (
            get_field_index(point),
            np.uint32(point) % np.uint32(padded_point_count) % np.uint32(point_count),
        )
        integers[add_unsigned(field_index, bilinear.FIRST_ROW)] = points.levels[0, index]
        for axis in range(2):
            field = add_unsigned(field_index, axis * CHUNK)
            floats[add_unsigned(field, bilinear.HEIGHT)] = points.levels[1 + axis, index]
            floats[add_unsigned(field, bilinear.SCALE_Y)] = points.scales[axis, index]
            floats[add_unsigned(field, bilinear.SHIFT_Y)] = points.shifts[axis, index]
    return (floats, integers), item_count


@jit_uncounted
def load_block(points: Points, block: Block, items: Ints, groups: Ints) -> None:
    """Load the points of the ranges `items` and `groups` into `block`, and locate their corners."""
    sizes, floats, field_index = points.sizes, block[0], 0
    offset, mask, a, b = points.offset, points.mask, points.offset_strides, points.mask_strides
    first_field, second_field = sizes.x_first * CHUNK, (1 - sizes.x_first) * CHUNK
    first, last = groups[0] * sizes.points, groups[1] * sizes.points
    image, position = divmod(items[0], sizes.output_height * sizes.output_width)
    row, column = divmod(position, sizes.output_width)
    for _ in range(items[0], items[1]):
        offset_start = image * a[0] + row * a[1] + column * a[2]
        mask_start = image * b[0] + row * b[1] + column * b[2]
        for point in range(first, last, CHUNK):
            store_vector(
                floats,
                field_index + bilinear.ANCHOR_Y,
                broadcast_scalar(row * sizes.stride_y, floats, _LANES),
            )
            store_vector(
                floats,
                field_index + bilinear.ANCHOR_X,
                broadcast_scalar(column * sizes.stride_x, floats, _LANES),
            )
            # A vector may extend into the next item's points, whose values are ignored.
            is_dense = a[3] == 1 and offset_start + 2 * (point + CHUNK) <= offset.size
            if is_dense and b[3] == 1 and mask_start + point + CHUNK <= mask.size:
                pairs = deinterleave_lanes(
                    load_vector(offset, offset_start + 2 * point, _LANES + _LANES)
                )
                store_vector(floats, field_index + first_field, pairs[0])
                store_vector(floats, field_index + second_field, pairs[1])
                store_vector(
                    floats,
                    field_index + bilinear.WEIGHT,
                    load_vector(mask, mask_start + point, _LANES),
                )
            else:
                for lane in range(min(CHUNK, last - point)):
                    source, target = (
                        np.uint64(offset_start + 2 * (point + lane) * a[3]),
                        np.uint64(field_index + lane),
                    )
                    floats[add_unsigned(target, first_field)] = offset[source]
                    floats[add_unsigned(target, second_field)] = offset[add_unsigned(source, a[3])]
                    if mask.size:
                        weight = mask[np.uint64(mask_start + (point + lane) * b[3])]
                    else:
                        weight = np.float32(1)
                    floats[add_unsigned(target, bilinear.WEIGHT)] = weight
            field_index += bilinear.CHUNK_STRIDE
        column += 1
        if column == sizes.output_width:
            row, column = row + 1, 0
            if row == sizes.output_height:
                image, row = image + 1, 0
    bilinear.locate_corners(block, field_index // bilinear.CHUNK_STRIDE * CHUNK)


@jit_uncounted
def store_point_grads(
    sizes: Sizes,
    block: Block,
    items: Ints,
    groups: Ints,
    dot_products: np.ndarray,
    grad_points: np.ndarray,
) -> None:
    """Write the dense offset gradient, followed by the dense mask gradient, into `grad_points`."""
    padded_point_count = count_padded_points(sizes, groups[1] - groups[0])
    bilinear.compute_point_grads(block, (items[1] - items[0]) * padded_point_count, dot_products)
    floats, field_index, mask_start = block[0], 0, grad_points.size // 3 * 2
    first_field, second_field = sizes.x_first * CHUNK, (1 - sizes.x_first) * CHUNK
    for item in range(items[0], items[1]):
        last = (item * sizes.groups + groups[1]) * sizes.points
        for first in range((item * sizes.groups + groups[0]) * sizes.points, last, CHUNK):
            if first + CHUNK <= last:
                even, odd = (
                    load_vector(floats, field_index + first_field, _LANES),
                    load_vector(floats, field_index + second_field, _LANES),
                )
                store_vector(grad_points, 2 * first, interleave_lanes(even, odd))
                store_vector(
                    grad_points,
                    mask_start + first,
                    load_vector(floats, field_index + bilinear.WEIGHT, _LANES),
                )
            else:
                for lane in range(last - first):
                    source, point = np.uint64(field_index + lane), np.uint64(first + lane)
                    grad_points[point + point] = floats[add_unsigned(source, first_field)]
                    grad_points[add_unsigned(point + point, 1)] = floats[
                        add_unsigned(source, second_field)
                    ]
                    grad_points[add_unsigned(point, mask_start)] = floats[
                        add_unsigned(source, bilinear.WEIGHT)
                    ]
            field_index += bilinear.CHUNK_STRIDE


def allocate_point_grads(value: Tensor, sizes: Sizes, part_count: int) -> Tensor:
    """Allocate the offset and mask gradients, as `part_count` rows of partial sums."""
    item_count = value.shape[0] * sizes.output_height * sizes.output_width
    return create_zeros((part_count, 3 * item_count * sizes.groups * sizes.points), value)


def sum_parts(parts: Tensor) -> Tensor:
    return parts[0] if parts.shape[0] == 1 else parts.sum(0)


def split_point_grads(parts: Tensor, batch_size: int, sizes: Sizes) -> tuple[Tensor, Tensor]:
    """Sum `parts`, and return the offset gradient and the mask gradient in NHWC layout."""
    total, shape = sum_parts(parts), (batch_size, sizes.output_height, sizes.output_width)
    mask_start, channels = total.shape[0] // 3 * 2, sizes.groups * sizes.points
    return total[:mask_start].view(*shape, 2 * channels), total[mask_start:].view(*shape, channels)
