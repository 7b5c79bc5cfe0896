"""Gather the column matrix of a convolution by bilinear interpolation, and its gradients."""

import numpy as np
import torch
from torch import Tensor

from ...common import Window, convert_layout, get_compute_dtype
from . import bilinear
from .bilinear import get_corners, interpolate_corners, load_corners
from .launch import Ints, jit_kernel, jit_subroutine
from .layout import copy_tensor
from .points import (
    Points,
    count_padded_points,
    create_block,
    describe_window,
    load_block,
    store_point_grads,
)
from .simd import broadcast_scalar, load_vector, store_vector, sum_lanes_of_four


def to_channels_last(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the NCHW `tensor` as a dense NHWC tensor of `dtype`."""
    return convert_layout(tensor.permute(0, 2, 3, 1), dtype, torch.contiguous_format, copy_tensor)


def describe_convolution(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    window: Window,
) -> tuple[Tensor, Points, Tensor]:
    """Return `input` in NHWC, the sampling points, and `weight` as [filters, taps, channels]."""
    value = to_channels_last(input, get_compute_dtype(input, offset, weight, bias, mask))
    mask = None if mask is None else mask.permute(0, 2, 3, 1)
    points = describe_window(value, offset.permute(0, 2, 3, 1), mask, window)
    return value, points, weight.to(value.dtype).flatten(2).mT


def get_depthwise_filters(value: Tensor, filters: Tensor) -> Tensor | None:
    """Return `filters` as [taps, channels], or None if the convolution is not depthwise."""
    is_depthwise = filters.shape[2] == 1 and filters.shape[0] == value.shape[3] > 1
    return filters[:, :, 0].T.contiguous() if is_depthwise else None


@jit_subroutine
def gather_columns(
    items: Ints, values: np.ndarray, points: Points, lanes: Ints, columns: np.ndarray
) -> None:
    """Fill `columns` [items, taps, channels] with the samples of `values` for the range `items`."""
    height, width, row_count, groups, depth, tap_count, _, _, _ = points.sizes
    channels, (block, step) = groups * depth, create_block(points, groups)
    for start in range(items[0], items[1], step):
        stop = min(start + step, items[1])
        load_block(points, block, (start, stop), (0, groups))
        for item in range(start, stop):
            point = (item - start) * count_padded_points(points.sizes, groups)
            image_start = item // (height * width) * row_count * channels
            for group in range(groups):
                for tap in range(tap_count):
                    in_bounds, starts, weights = get_corners(
                        block, point, image_start + group * depth, channels
                    )
                    target = ((item - items[0]) * tap_count + tap) * channels + group * depth
                    for channel in range(0, depth, len(lanes)):
                        sample = broadcast_scalar(0, values, lanes)
                        if in_bounds:
                            sample = interpolate_corners(
                                weights, load_corners(values, starts, channel, lanes)
                            )
                        store_vector(columns, target + channel, sample)
                    point += 1


@jit_kernel
def gather_columns_backward(
    task: Ints,
    items: Ints,
    values: np.ndarray,
    points: Points,
    lanes: Ints,
    columns: np.ndarray,
    layout: Ints,
    grad_values: np.ndarray,
    grad_points: np.ndarray,
) -> None:
    """Backpropagate the gradient in `columns`, then overwrite `columns` with the forward samples.

    `layout` is (item stride, tap stride, group stride, index of channel 0) in `columns`.
    """
    item_stride, tap_stride, group_stride, origin = layout
    first_group, last_group, first_channel, last_channel, part = task
    height, width, row_count, groups, depth, tap_count, _, _, _ = points.sizes
    channels, group_range = groups * depth, (first_group, last_group)
    block, step = create_block(points, last_group - first_group)
    dot_products, zero = bilinear.allocate_dot_products(block), broadcast_scalar(0, values, lanes)
    for start in range(items[0], items[1], step):
        block_items = start, min(start + step, items[1])
        load_block(points, block, block_items, group_range)
        for item in range(block_items[0], block_items[1]):
            point = (item - start) * count_padded_points(points.sizes, last_group - first_group)
            image_start = item // (height * width) * row_count * channels
            for group in range(first_group, last_group):
                for tap in range(tap_count):
                    in_bounds, starts, weights = get_corners(
                        block, point, image_start + group * depth, channels
                    )
                    target = (
                        origin
                        + (item - items[0]) * item_stride
                        + tap * tap_stride
                        + group * group_stride
                    )
                    sums = zero, zero, zero, zero
                    for channel in range(first_channel, last_channel, len(lanes)):
                        if not in_bounds:
                            store_vector(columns, target + channel, zero)
                            continue
                        grad = load_vector(columns, target + channel, lanes)
                        corners = load_corners(values, starts, channel, lanes)
                        sums = bilinear.add_products(sums, grad, corners)
                        store_vector(
                            columns, target + channel, interpolate_corners(weights, corners)
                        )
                        if grad_values.size:
                            bilinear.scatter_gradient(grad_values, starts, channel, weights, grad)
                    store_vector(
                        dot_products,
                        4 * point,
                        sum_lanes_of_four(sums[0], sums[1], sums[2], sums[3]),
                    )
                    point += 1
        store_point_grads(
            points.sizes, block, block_items, group_range, dot_products, grad_points[part]
        )
