"""Weighted sums of samples: attention, aggregation and depthwise convolution.

In the backward pass each thread writes separate images, groups or channels of the value's gradient.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...common import Gradients, Window, get_compute_dtype, validate_spatial_shapes
from . import bilinear
from .bilinear import get_corners, interpolate_corners, load_corners
from .launch import (
    Ints,
    create_zeros,
    get_thread_count,
    jit_kernel,
    partition_channels,
    run_tasks,
    split_range,
    to_flat_array,
    to_flat_array_or_empty,
)
from .points import (
    Points,
    allocate_point_grads,
    count_padded_points,
    create_block,
    describe_levels,
    describe_window,
    load_block,
    split_point_grads,
    store_point_grads,
)
from .simd import (
    CACHE_LINE_LANES,
    accumulate_vector,
    broadcast_scalar,
    choose_lanes,
    load_vector,
    store_vector,
    sum_lanes_of_four,
)

_AggregationArguments = tuple[Tensor, Tensor, Tensor, Window]
_FORWARD_WIDTHS = *(count * CACHE_LINE_LANES for count in (4, 3, 2, 1)), 4, 1
_BACKWARD_WIDTHS = _FORWARD_WIDTHS[2:]


@jit_kernel
def _sum_samples(
    task: Ints,
    values: np.ndarray,
    points: Points,
    filters: np.ndarray | None,
    lanes: Ints,
    sums: np.ndarray,
) -> None:
    image, first_item, last_item = task
    _, _, row_count, groups, depth, point_count, _, _, _ = points.sizes
    channels, (block, step) = groups * depth, create_block(points, groups)
    base, padded_point_count = (
        image * row_count * channels,
        count_padded_points(points.sizes, groups),
    )
    for start in range(first_item, last_item, step):
        stop = min(start + step, last_item)
        load_block(points, block, (start, stop), (0, groups))
        for item in range(start, stop):
            first_point = (item - start) * padded_point_count
            for group in range(groups):
                for channel in range(group * depth, (group + 1) * depth, len(lanes)):
                    total = broadcast_scalar(0, values, lanes)
                    for index in range(point_count):
                        in_bounds, starts, weights = get_corners(
                            block, first_point + index, base, channels
                        )
                        if in_bounds:
                            sample = interpolate_corners(
                                weights, load_corners(values, starts, channel, lanes)
                            )
                            if filters is not None:
                                sample = sample * load_vector(
                                    filters, index * channels + channel, lanes
                                )
                            total = total + sample
                    store_vector(sums, item * channels + channel, total)
                first_point += point_count


@jit_kernel
def _sum_samples_backward(
    task: Ints,
    values: np.ndarray,
    points: Points,
    filters: np.ndarray | None,
    lanes: Ints,
    grad_sums: np.ndarray,
    grad_values: np.ndarray,
    grad_points: np.ndarray,
    grad_filters: np.ndarray,
) -> None:
    image, first_group, last_group, first_channel, last_channel, part = task
    rows, columns, row_count, groups, depth, point_count, _, _, _ = points.sizes
    channels, group_range = groups * depth, (first_group, last_group)
    block, step = create_block(points, last_group - first_group)
    dot_products = bilinear.allocate_dot_products(block)
    base, last_item = image * row_count * channels, (image + 1) * rows * columns
    padded_point_count = count_padded_points(points.sizes, last_group - first_group)
    for start in range(image * rows * columns, last_item, step):
        items = start, min(start + step, last_item)
        load_block(points, block, items, group_range)
        dot_products.fill(0)
        for item in range(items[0], items[1]):
            for group in range(first_group, last_group):
                first_point = (item - start) * padded_point_count + (
                    group - first_group
                ) * point_count
                for channel in range(
                    group * depth + first_channel, group * depth + last_channel, len(lanes)
                ):
                    grad_sum = load_vector(grad_sums, item * channels + channel, lanes)
                    for index in range(point_count):
                        in_bounds, starts, weights = get_corners(
                            block, first_point + index, base, channels
                        )
                        if not in_bounds:
                            continue
                        grad, corners = grad_sum, load_corners(values, starts, channel, lanes)
                        if filters is not None:
                            target = (image * point_count + index) * channels + channel
                            accumulate_vector(
                                grad_filters, target, grad * interpolate_corners(weights, corners)
                            )
                            grad = grad * load_vector(filters, index * channels + channel, lanes)
                        sums = sum_lanes_of_four(
                            grad * corners[0],
                            grad * corners[1],
                            grad * corners[2],
                            grad * corners[3],
                        )
                        accumulate_vector(dot_products, 4 * (first_point + index), sums)
                        bilinear.scatter_gradient(grad_values, starts, channel, weights, grad)
        store_point_grads(points.sizes, block, items, group_range, dot_products, grad_points[part])


def _count_threads(value: Tensor, points: Points) -> int:
    rows, columns, _, groups, depth, point_count, *_ = points.sizes
    return get_thread_count(value.shape[0] * rows * columns * groups * depth * point_count)


def sum_samples(
    output: Tensor, value: Tensor, points: Points, filters: Tensor | None = None
) -> None:
    """Fill `output` with weighted sums of samples of `value`. Both are dense and channels-last.

    `filters` [points, channels] weights each channel of each point, for a depthwise convolution.
    """
    batch_size, threads, values = (
        value.shape[0],
        _count_threads(value, points),
        to_flat_array(value),
    )
    item_count = points.sizes.output_height * points.sizes.output_width
    ranges = split_range(item_count, threads // math.gcd(batch_size, threads))
    tasks = [
        (image, image * item_count + start, image * item_count + stop)
        for image in range(batch_size)
        for start, stop in ranges
    ]
    sums = output if output.dtype == value.dtype else torch.empty_like(output, dtype=value.dtype)
    operands = values, points, None if filters is None else to_flat_array(filters)
    lanes = choose_lanes(points.sizes.depth, _FORWARD_WIDTHS)
    run_tasks(_sum_samples, tasks, *operands, lanes, to_flat_array(sums))
    if sums is not output:
        output.copy_(sums)


def sum_samples_backward(
    grad_output: Tensor, value: Tensor, points: Points, filters: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return the gradients of `value`, `points.offset`, `points.mask` and `filters`."""
    batch_size, threads, sizes = value.shape[0], _count_threads(value, points), points.sizes
    blocks = partition_channels(sizes.groups, sizes.depth, threads // math.gcd(batch_size, threads))
    grad_value, values = create_zeros(value.shape, value), to_flat_array(value)
    grad_points = allocate_point_grads(value, sizes, blocks[-1][-1] + 1)
    grad_filters = None if filters is None else value.new_zeros(batch_size, *filters.shape)
    run_tasks(
        _sum_samples_backward,
        [(image, *block) for image in range(batch_size) for block in blocks],
        values,
        points,
        None if filters is None else to_flat_array(filters),
        choose_lanes(math.gcd(*(block[3] for block in blocks)), _BACKWARD_WIDTHS),
        to_flat_array(grad_output.to(value.dtype).contiguous()),
        to_flat_array(grad_value),
        grad_points.numpy(),
        to_flat_array_or_empty(grad_filters, values),
    )
    grad_filters = None if grad_filters is None else grad_filters.sum(0)
    return grad_value, *split_point_grads(grad_points, batch_size, sizes), grad_filters


def _describe_attention(value: Tensor, shapes: Tensor, *operands: Tensor) -> tuple[Tensor, Points]:
    validate_spatial_shapes(shapes, value.shape[1])
    value = value.to(get_compute_dtype(value, *operands)).contiguous()
    return value, describe_levels(value, shapes, *operands)


def run_attention(output: Tensor, *operands: Tensor) -> None:
    sum_samples(output, *_describe_attention(*operands))


def run_attention_backward(
    grad_output: Tensor, needs_grad: Sequence[bool], *operands: Tensor
) -> Gradients:
    grads = sum_samples_backward(grad_output, *_describe_attention(*operands))
    return grads[0], None, grads[1].view(operands[2].shape), grads[2].view(operands[3].shape)


def _describe_aggregation(
    input: Tensor, offset: Tensor, mask: Tensor, window: Window
) -> tuple[Tensor, Points]:
    value = input.to(get_compute_dtype(input, offset, mask)).contiguous()
    return value, describe_window(value, offset, mask, window, x_first=True)


def run_aggregation(output: Tensor, *arguments: *_AggregationArguments) -> None:
    sum_samples(output, *_describe_aggregation(*arguments))


def run_aggregation_backward(
    grad_output: Tensor, needs_grad: Sequence[bool], *arguments: *_AggregationArguments
) -> Gradients:
    return sum_samples_backward(grad_output, *_describe_aggregation(*arguments))[:3]
