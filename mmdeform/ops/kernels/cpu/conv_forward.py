"""The forward pass of convolution: each thread gathers and multiplies a block of columns.

The columns stay in the CPU cache, and the filters are packed once per call. A library matrix
product would copy the columns and the filters for every tile, which costs a fifth of the total
time.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from ...common import Window
from .columns import describe_convolution, gather_columns, get_depthwise_filters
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
from .layout import copy_tensor, copy_transposed
from .matmul import (
    ITEMS_PER_BLOCK,
    ROWS,
    SUM_BYTES,
    accumulate_products,
    compute_row_starts,
    create_aligned_zeros,
    create_zero_sums,
)
from .points import Points
from .simd import TRANSPOSE_SIZE, choose_lanes, create_lanes, store_vector
from .weighted_sum import sum_samples


@jit_kernel
def _pack_filters(
    task: Ints, weight: np.ndarray, strides: Ints, panels: np.ndarray, filter_count: int
) -> None:
    """Copy `weight` into `panels` [groups, panels, taps, inputs, lanes].

    `filter_count` is the number of filters per group.
    """
    _, panels_per_group, tap_count, input_count, width = panels.shape
    for index in range(task[0], task[1]):
        group, panel_index = divmod(index, panels_per_group)
        panel, count = panels[group, panel_index], min(width, filter_count - panel_index * width)
        first = (group * filter_count + panel_index * width) * strides[0]
        # Filters that are a power of two apart in memory evict each other from the cache.
        for low in range(0, count, 8):
            for channel in range(input_count):
                for tap in range(tap_count):
                    start, row = (
                        first + tap * strides[1] + channel * strides[2],
                        panel[tap, channel],
                    )
                    for lane in range(low, min(low + 8, count)):
                        row[np.uint64(lane)] = weight[np.uint64(start + lane * strides[0])]


@jit_subroutine
def _write_output(
    output: np.ndarray, layout: Ints, items: Ints, filters: Ints, sums: np.ndarray, square: Ints
) -> None:
    """Copy `sums` [items, filters] into `output`, one image at a time."""
    items_per_image, _, image_stride, item_stride, filter_stride = layout
    item, width, source = items[0], sums.shape[1], sums.reshape(-1)
    filter_count = filters[1] - filters[0]
    while item < items[1]:
        image, position = divmod(item, items_per_image)
        count, start = min(items[1] - item, items_per_image - position), (item - items[0]) * width
        target = image * image_stride + position * item_stride + filters[0] * filter_stride
        if item_stride == 1:
            copy_transposed(
                output, target, filter_stride, source, start, width, count, filter_count, square
            )
        else:
            for i in range(count):
                for j in range(filter_count):
                    index = np.uint64(target + i * item_stride + j * filter_stride)
                    output[index] = source[np.uint64(start + i * width + j)]
        item += count


@jit_kernel
def _convolve_items(
    task: Ints,
    values: np.ndarray,
    points: Points,
    gather_lanes: Ints,
    panels: np.ndarray,
    lanes: Ints,
    output: np.ndarray,
    layout: Ints,
    square: Ints,
) -> None:
    groups, panels_per_group, tap_count, input_count, width = panels.shape
    filter_count, channels = layout[1], groups * input_count
    block_count = -(-(task[1] - task[0]) // ITEMS_PER_BLOCK)
    block_size = -(-(task[1] - task[0]) // (block_count * ROWS)) * ROWS
    columns = create_aligned_zeros(block_size * tap_count * channels, values)
    sums = create_aligned_zeros(block_size * width, values).reshape(block_size, width)
    for first_item in range(task[0], task[1], block_size):
        items = first_item, min(first_item + block_size, task[1])
        gather_columns(items, values, points, gather_lanes, columns)
        for group in range(groups):
            for panel_index in range(panels_per_group):
                panel = panels[group, panel_index]
                for i in range(0, items[1] - first_item, ROWS):
                    totals = create_zero_sums(columns, lanes)
                    for tap in range(tap_count):
                        start = (i * tap_count + tap) * channels + group * input_count
                        starts = compute_row_starts(start, tap_count * channels, ROWS)
                        totals = accumulate_products(
                            totals,
                            columns,
                            starts,
                            1,
                            panel[tap],
                            0,
                            len(lanes),
                            input_count,
                            lanes,
                        )
                    for row, total in enumerate(totals):
                        store_vector(sums, (i + row) * width, total)
                first_filter = group * filter_count + panel_index * width
                filters = first_filter, min(first_filter + width, (group + 1) * filter_count)
                _write_output(output, layout, items, filters, sums, square)


@functools.cache
def _choose_panel_width(filter_count: int, max_width: int) -> int:
    """Return the panel width, at most `max_width`, with the lowest estimated cost.

    A wider panel needs fewer loads per product, but adds more padding to `filter_count`.
    """
    widths = (min(width, max_width) for width in (4, 16, 32, 48, 64))
    return min(widths, key=lambda width: -(-filter_count // width) * (width + 4))


def _convolve_dense(output: Tensor, value: Tensor, points: Points, filters: Tensor) -> None:
    (total_filters, tap_count, input_count), sizes = filters.shape, points.sizes
    groups, weights = value.shape[3] // input_count, to_flat_array(filters)
    filter_count = total_filters // groups
    width = _choose_panel_width(filter_count, SUM_BYTES // weights.itemsize)
    shape = groups, -(-filter_count // width), tap_count, input_count, width
    panels = create_zeros(shape, value).numpy()
    tasks = split_range(groups * shape[1], get_thread_count(panels.size))
    run_tasks(_pack_filters, tasks, weights, filters.stride(), panels, filter_count)
    items_per_image = sizes.output_height * sizes.output_width
    item_count = value.shape[0] * items_per_image
    # Locating a tap costs as much as many products, and dominates a narrow layer.
    threads = get_thread_count(item_count * (panels.size // 8 + 8 * sizes.groups * tap_count))
    # Several tasks per thread, so that one slow thread does not delay the others.
    tasks_per_thread = min(4, 1 + item_count // (4 * ITEMS_PER_BLOCK * threads))
    tasks = split_range(item_count, threads * tasks_per_thread if threads > 1 else 1, ROWS)
    image_stride, item_stride, filter_stride = output.flatten(2).mT.stride()
    operands = to_flat_array(value), points, choose_lanes(sizes.depth), panels, create_lanes(width)
    layout = items_per_image, filter_count, image_stride, item_stride, filter_stride
    run_tasks(
        _convolve_items,
        tasks,
        *operands,
        to_flat_array(output),
        layout,
        create_lanes(TRANSPOSE_SIZE),
    )


def run_convolution(
    output: Tensor,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    window: Window,
) -> None:
    value, points, filters = describe_convolution(input, offset, weight, bias, mask, window)
    if (depthwise_filters := get_depthwise_filters(value, filters)) is not None:
        result = torch.empty_like(output, dtype=value.dtype, memory_format=torch.channels_last)
        sum_samples(result, value, points, depthwise_filters)
    else:
        result = (
            output if output.dtype == value.dtype else torch.empty_like(output, dtype=value.dtype)
        )
        _convolve_dense(result, value, points, filters)
    if bias is not None:
        result += bias.view(-1, 1, 1)
    if result is not output:
        copy_tensor(output, result)
