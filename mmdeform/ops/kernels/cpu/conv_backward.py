"""The backward pass of convolution, with one task per range of channels.

Each task writes only its own channels of every gradient, so threads never write the same element,
and the task's columns stay in the CPU cache. If a layer has too few channels for the threads, the
items are partitioned too.
"""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from ...common import Gradients, match_layout
from .columns import (
    describe_convolution,
    gather_columns_backward,
    get_depthwise_filters,
    to_channels_last,
)
from .launch import (
    Ints,
    create_zeros,
    get_thread_count,
    jit_kernel,
    jit_subroutine,
    run_tasks,
    split_range,
    to_flat_array,
)
from .layout import copy_tensor
from .matmul import (
    ITEMS_PER_BLOCK,
    ROWS,
    SUM_BYTES,
    accumulate_products,
    compute_row_starts,
    create_aligned_zeros,
    create_zero_sums,
)
from .points import Points, allocate_point_grads, split_point_grads, sum_parts
from .simd import CACHE_LINE_LANES, accumulate_vector, choose_lanes, create_lanes
from .tiled_backward import compute_tiled_gradients
from .weighted_sum import sum_samples_backward

_CHANNELS_PER_TASK = 64
_MAX_ITEM_RANGES = 4  # Each range may need a separate copy of the input's gradient.


@jit_subroutine
def _add_strip(
    target: np.ndarray, column: int, left: np.ndarray, strides: Ints, right: np.ndarray, lanes: Ints
) -> int:
    """Add `len(lanes)` columns of `left @ right` to `target`, starting at `column`.

    Return the index of the next column.
    """
    (row_count, width), term_count = target.shape, len(right)
    for row in range(0, row_count, ROWS):
        starts = compute_row_starts(row * strides[0], strides[0], row_count - row)
        sums = create_zero_sums(right, lanes)
        sums = accumulate_products(
            sums, left, starts, strides[1], right, column, width, term_count, lanes
        )
        for i, total in enumerate(sums):
            if row + i < row_count:
                accumulate_vector(target, (row + i) * width + column, total)
    return column + len(lanes)


@jit_subroutine
def _add_product(
    target: np.ndarray, left: np.ndarray, strides: Ints, right: np.ndarray, strips: tuple[Ints, ...]
) -> None:
    """Add `left @ right` to the matrix `target`. `left` is a flat array with `strides`.

    `strips` holds four vector widths in descending order.
    """
    column, width = 0, target.shape[1]
    while column < width:
        if width - column >= len(strips[0]):
            column = _add_strip(target, column, left, strides, right, strips[0])
        elif width - column >= len(strips[1]):
            column = _add_strip(target, column, left, strides, right, strips[1])
        elif width - column >= len(strips[2]):
            column = _add_strip(target, column, left, strides, right, strips[2])
        else:
            column = _add_strip(target, column, left, strides, right, strips[3])


@jit_subroutine
def _copy_filters(target: np.ndarray, source: np.ndarray) -> None:
    """Copy `source` to `target` with loops, which are faster than Numba's slice assignment."""
    filter_count, tap_count, channels = target.shape
    for index in range(filter_count):
        for tap in range(tap_count):
            target_row, source_row = target[index, tap], source[index, tap]
            for channel in range(channels):
                target_row[channel] = source_row[channel]


@jit_kernel
def _compute_channel_gradients(
    task: Ints,
    values: np.ndarray,
    points: Points,
    gather_lanes: Ints,
    filters: np.ndarray,
    strips: tuple[Ints, ...],
    grad_output: np.ndarray,
    grad_value_copies: np.ndarray,
    grad_points: np.ndarray,
    grad_filter_copies: np.ndarray,
) -> None:
    """Compute the gradients for the channel range and the item range of `task`.

    `grad_filter_copies` has one row per item range. `grad_value_copies` has one row per item range,
    or a single row if the ranges cover different images.
    """
    group, _, first_channel, last_channel, _, first_item, last_item, range_index = task
    grad_values = grad_value_copies[range_index % len(grad_value_copies)]
    (filter_count, tap_count, _), grad_filters = filters.shape, grad_filter_copies[range_index]
    width, channel = last_channel - first_channel, group * points.sizes.depth + first_channel
    panels = create_aligned_zeros(tap_count * filter_count * width, values).reshape(
        tap_count, -1, width
    )
    _copy_filters(panels.transpose(1, 0, 2), filters[:, :, channel : channel + width])
    grad_panels = create_aligned_zeros(panels.size, values).reshape(panels.shape)
    flat_columns = create_aligned_zeros(tap_count * ITEMS_PER_BLOCK * width, values)
    columns = flat_columns.reshape(tap_count, -1, width)
    layout = width, ITEMS_PER_BLOCK * width, 0, -first_channel
    for item in range(first_item, last_item, ITEMS_PER_BLOCK):
        count, grad = min(ITEMS_PER_BLOCK, last_item - item), grad_output[item * filter_count :]
        columns.fill(0)
        for tap in range(tap_count):
            _add_product(columns[tap, :count], grad, (filter_count, 1), panels[tap], strips)
        operands = values, points, gather_lanes, flat_columns, layout
        gather_columns_backward(task[:5], (item, item + count), *operands, grad_values, grad_points)
        for tap in range(tap_count if grad_filters.size else 0):
            _add_product(grad_panels[tap], grad, (1, filter_count), columns[tap, :count], strips)
    _copy_filters(grad_filters[:, :, channel : channel + width], grad_panels.transpose(1, 0, 2))


def _resize_groups(tensor: Tensor, groups: int, padding: int) -> Tensor:
    """Append `padding` zeros to each group of the last axis. A negative `padding` crops."""
    return pad(tensor.unflatten(-1, (groups, -1)), (0, padding)).flatten(-2).contiguous()


def _compute_dense_gradients(
    grad_rows: Tensor, value: Tensor, points: Points, filters: Tensor, needs_filters_grad: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `value`, `points` (as partial sums) and `filters`."""
    groups, depth, channels = points.sizes.groups, points.sizes.depth, value.shape[3]
    threads = get_thread_count(len(grad_rows) * filters.numel() // 8)
    needed_ranges = -(-threads * _CHANNELS_PER_TASK // channels)
    range_count = math.gcd(threads, _MAX_ITEM_RANGES, 1 << (needed_ranges - 1).bit_length())
    if filters.shape[2] != channels or groups * (depth // CACHE_LINE_LANES) * range_count < threads:
        return compute_tiled_gradients(grad_rows, value, points, filters, needs_filters_grad)
    if padding := -depth % CACHE_LINE_LANES:
        value, filters = (_resize_groups(tensor, groups, padding) for tensor in (value, filters))
        points = points._replace(sizes=points.sizes._replace(depth=depth + padding))
        grads = _compute_dense_gradients(grad_rows, value, points, filters, needs_filters_grad)
        return (
            _resize_groups(grads[0], groups, -padding),
            grads[1],
            _resize_groups(grads[2], groups, -padding),
        )
    threads //= range_count
    rounds = max(1, channels // (threads * _CHANNELS_PER_TASK))
    channel_ranges = split_range(depth, -(-rounds * threads // groups), CACHE_LINE_LANES)
    item_ranges = split_range(len(grad_rows), range_count)
    tasks = [
        (group, group + 1, *channel_range, part, *item_range, range_index)
        for group in range(groups)
        for part, channel_range in enumerate(channel_ranges)
        for range_index, item_range in enumerate(item_ranges)
    ]
    copy_count = 1 if len(value) % range_count == 0 else len(item_ranges)  # Images never overlap.
    grad_value = create_zeros((copy_count, value.numel()), value)
    grad_points = allocate_point_grads(value, points.sizes, len(channel_ranges))
    grad_filters = value.new_empty(
        len(item_ranges), len(filters) * needs_filters_grad, *filters.shape[1:]
    )
    max_width = max(CACHE_LINE_LANES, SUM_BYTES // value.element_size())
    strips = tuple(create_lanes(min(max_width, n * CACHE_LINE_LANES)) for n in (4, 3, 2, 1))
    operands = to_flat_array(value), points, choose_lanes(depth), filters.numpy(), strips
    arrays = tuple(grad.numpy() for grad in (grad_value, grad_points, grad_filters))
    run_tasks(_compute_channel_gradients, tasks, *operands, to_flat_array(grad_rows), *arrays)
    return sum_parts(grad_value).view(value.shape), grad_points, sum_parts(grad_filters)


def run_convolution_backward(
    grad_output: Tensor, needs_grad: Sequence[bool], *arguments: Tensor
) -> Gradients:
    value, points, filters = describe_convolution(*arguments)  # type: ignore[arg-type]
    grad_rows = to_channels_last(grad_output, value.dtype).flatten(0, 2)
    if (depthwise_filters := get_depthwise_filters(value, filters)) is not None:
        grads = sum_samples_backward(grad_rows, value, points, depthwise_filters)
        grad_value, grad_offset, grad_mask, grad_filters = *grads[:3], grads[3].T  # type: ignore[union-attr]
    else:
        operands = grad_rows, value, points, filters
        grad_value, grad_points, grad_filters = _compute_dense_gradients(*operands, needs_grad[2])
        grad_offset, grad_mask = split_point_grads(grad_points, len(value), points.sizes)

    def restore_layout(grad: Tensor, index: int) -> Tensor | None:
        if not needs_grad[index]:
            return None
        batch_size, channels, height, width = arguments[index].shape
        grad = grad.reshape(batch_size, height, width, channels).permute(0, 3, 1, 2)
        return match_layout(grad, arguments[index], copy_tensor)

    dense_grads = [
        restore_layout(grad, i) for i, grad in enumerate([grad_value, grad_offset, grad_filters])
    ]
    return *dense_grads, grad_rows.sum(0) if needs_grad[3] else None, restore_layout(grad_mask, 4)
