"""RoI pooling and position-sensitive pooling.

The mean of a grid of bilinear samples is separable: `Σ_y Σ_x wy[y] · wx[x] · input[y, x]`, where
`wy` and `wx` are the summed interpolation weights of each axis. So each pixel of a bin is read only
once. A *plane* is the [height, width, depth] slice of one offset group or, in position-sensitive
pooling, of one group and one bin.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...common import (
    Gradients,
    PoolingOptions,
    get_compute_dtype,
    get_memory_format,
    validate_batch_indices,
)
from .launch import (
    Ints,
    create_zeros,
    get_thread_count,
    jit_inline,
    jit_kernel,
    partition_channels,
    run_tasks,
    split_range,
    to_flat_array,
    to_flat_array_or_empty,
)
from .layout import copy_tensor
from .points import sum_parts
from .simd import (
    CACHE_LINE_LANES,
    accumulate_vector,
    broadcast_scalar,
    create_lanes,
    load_vector,
    store_vector,
    sum_lanes,
)

_FIRST, _STEP, _COUNT, _BIN_SIZE, _SHIFT_SCALE = range(5)
type _Scratch = tuple[np.ndarray, np.ndarray]


class _Operands(NamedTuple):
    values: np.ndarray
    shape: Ints  # Planes per image, height, width, depth, groups, bins and bins per row.
    batch_index: np.ndarray
    axes: np.ndarray  # [RoIs, (y, x), fields]
    offset: np.ndarray  # Empty if the call has no offset.
    offset_strides: Ints  # RoI, channel and bin.


@jit_kernel
def _describe_axes(rois: np.ndarray, options: np.ndarray) -> np.ndarray:
    """Return the fields of each RoI and axis, as `geometry.compute_bin_grids` defines them."""
    spatial_scale, sampling_ratio, gamma = options[2], options[3], options[4]
    zero, half, one = np.float32(0), np.float32(0.5), np.float32(1)
    axes = np.empty((len(rois), 2, 5), rois.dtype)
    for roi in range(len(rois)):
        for axis in range(2):
            start = rois[roi, 2 - axis] * spatial_scale - half
            extent = rois[roi, 4 - axis] * spatial_scale - half - start
            bin_size, fields = extent / options[axis], axes[roi, axis]
            count = sampling_ratio if sampling_ratio > 0 else max(np.ceil(bin_size), zero)
            step = bin_size / max(count, one)
            fields[_FIRST] = start + step * half + max(count - one, zero) * min(step, zero)
            fields[_STEP], fields[_COUNT] = abs(step), count
            fields[_BIN_SIZE], fields[_SHIFT_SCALE] = bin_size, gamma * extent
    return axes


@jit_inline
def _list_pixels(origin: float, step: float, count: float, size: int, scratch: _Scratch) -> int:
    """Write the pixels that a bin samples on one axis to `scratch`, and return the pixel count.

    `scratch` receives each pixel's index, and its (weight, slope).
    """
    pixels, weights = scratch
    if not np.isfinite(origin + step + count):
        pixels[0], weights[0, 0], weights[0, 1] = 0, np.nan, np.nan
        return 1
    first, sample_count = 0.0, float(count)
    if sample_count > 16 and step > 0:  # Skip samples far out of bounds, so a huge box is cheap.
        first = max(0.0, np.floor((-1 - origin) / step) - 1)
        sample_count = max(0.0, min(sample_count - first, (size + 1) / step + 3))
    used, previous = np.uint64(0), -2
    one, two = np.uint64(1), np.uint64(2)
    sample_weight = 1 / max(count, 1.0)
    for i in range(int(sample_count)):
        position = origin + (first + i) * step
        if position < -1 or position > size:
            continue
        slope = sample_weight if 0 <= position < size - 1 else 0.0
        position = min(max(position, 0.0), size - 1.0)
        low = int(position)
        if low > previous:  # Samples ascend, so only the last two pixels can repeat.
            if low > previous + 1:
                pixels[used], weights[used, 0], weights[used, 1] = low, 0, 0
                used += one
            pixels[used], weights[used, 0], weights[used, 1] = min(low + 1, size - 1), 0, 0
            used, previous = used + one, low
        weights[used - two, 0] += sample_weight * (1 - (position - low))
        weights[used - two, 1] -= slope
        weights[used - one, 0] += sample_weight * (position - low)
        weights[used - one, 1] += slope
    return np.int64(used)  # type: ignore[return-value]


@jit_inline
def _get_offset_index(strides: Ints, roi: int, group: int, bin_index: int, axis: int) -> np.uint64:
    return np.uint64(
        roi * strides[0] + (2 * group + 1 - axis) * strides[1] + bin_index * strides[2]
    )


@jit_inline
def _list_bin_pixels(
    operands: _Operands, roi: int, group: int, bin_index: int, axis: int, scratch: _Scratch
) -> int:
    axes, bins_per_row = operands.axes, operands.shape[6]
    row, column = divmod(np.uint32(bin_index), np.uint32(bins_per_row))
    origin = (
        axes[roi, axis, _FIRST] + np.float32(column if axis else row) * axes[roi, axis, _BIN_SIZE]
    )
    if operands.offset.size:
        index = _get_offset_index(operands.offset_strides, roi, group, bin_index, axis)
        origin += operands.offset[index] * axes[roi, axis, _SHIFT_SCALE]
    step, count = axes[roi, axis, _STEP], axes[roi, axis, _COUNT]
    return _list_pixels(origin, step, count, operands.shape[1 + axis], scratch)


@jit_inline
def _allocate_scratch(size: int, like: np.ndarray) -> _Scratch:
    return np.empty(size + 2, np.int64), np.empty((size + 2, 2), like.dtype)


@jit_kernel
def _pool_planes(task: Ints, operands: _Operands, pooled: np.ndarray, lanes: Ints) -> None:
    plane_count, height, width, depth, groups, bin_count, _ = operands.shape
    values, bins_per_plane = operands.values, groups * bin_count // plane_count
    (ys, wy), (xs, wx) = _allocate_scratch(height, values), _allocate_scratch(width, values)
    zero = broadcast_scalar(0, values, lanes)
    # Iterate over planes first, so that a position-sensitive plane stays in the cache for all its
    # RoIs.
    for plane in range(task[0], task[1]):
        group, first_bin = divmod(plane * bins_per_plane, bin_count)
        for roi in range(task[2], task[3]):
            base = (operands.batch_index[roi] * plane_count + plane) * height * width * depth
            for bin_index in range(first_bin, first_bin + bins_per_plane):
                row_count = _list_bin_pixels(operands, roi, group, bin_index, 0, (ys, wy))
                column_count = _list_bin_pixels(operands, roi, group, bin_index, 1, (xs, wx))
                target = ((roi * groups + group) * bin_count + bin_index) * depth
                for channel in range(0, depth, len(lanes)):
                    total = zero
                    for i in range(row_count):
                        row, line = base + ys[i] * width * depth + channel, zero
                        for j in range(column_count):
                            line = line + wx[j, 0] * load_vector(values, row + xs[j] * depth, lanes)
                        total = total + wy[i, 0] * line
                    store_vector(pooled, target + channel, total)


@jit_kernel
def _pool_planes_backward(
    task: Ints,
    operands: _Operands,
    grad_pooled: np.ndarray,
    lanes: Ints,
    grad_values: np.ndarray,
    grad_offset: np.ndarray,
) -> None:
    first_plane, last_plane, first_channel, last_channel, part = task
    plane_count, height, width, depth, groups, bin_count, _ = operands.shape
    values, bins_per_plane = operands.values, groups * bin_count // plane_count
    (ys, wy), (xs, wx) = _allocate_scratch(height, values), _allocate_scratch(width, values)
    zero, axes = broadcast_scalar(0, values, lanes), operands.axes
    for plane in range(first_plane, last_plane):
        group, first_bin = divmod(plane * bins_per_plane, bin_count)
        for roi in range(len(axes)):
            base = (operands.batch_index[roi] * plane_count + plane) * height * width * depth
            for bin_index in range(first_bin, first_bin + bins_per_plane):
                row_count = _list_bin_pixels(operands, roi, group, bin_index, 0, (ys, wy))
                column_count = _list_bin_pixels(operands, roi, group, bin_index, 1, (xs, wx))
                source = ((roi * groups + group) * bin_count + bin_index) * depth
                grad_y = grad_x = zero
                for channel in range(first_channel, last_channel, len(lanes)):
                    grad = load_vector(grad_pooled, source + channel, lanes)
                    for i in range(row_count):
                        row, grad_row = base + ys[i] * width * depth + channel, wy[i, 0] * grad
                        line = line_slope = zero
                        for j in range(column_count):
                            accumulate_vector(grad_values, row + xs[j] * depth, wx[j, 0] * grad_row)
                            if grad_offset.size:
                                value = load_vector(values, row + xs[j] * depth, lanes)
                                line, line_slope = (
                                    line + wx[j, 0] * value,
                                    line_slope + wx[j, 1] * value,
                                )
                        grad_y = grad_y + wy[i, 1] * grad * line
                        grad_x = grad_x + grad_row * line_slope
                if grad_offset.size:
                    for axis, total in enumerate((sum_lanes(grad_y), sum_lanes(grad_x))):
                        index = _get_offset_index(
                            operands.offset_strides, roi, group, bin_index, axis
                        )
                        grad_offset[part, index] = total * axes[roi, axis, _SHIFT_SCALE]


def _get_lane_count(depth: int) -> int:
    return 1 if depth == 1 else 4 if depth <= 12 else CACHE_LINE_LANES


def _allocate_padded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a dense zero buffer of `dtype` for `tensor`, with the last axis padded to vectors.

    Return `tensor` itself if it is already dense, has `dtype` and needs no padding.
    """
    depth = tensor.shape[-1]
    padding = -depth % _get_lane_count(depth)
    if not padding and tensor.dtype == dtype and tensor.is_contiguous():
        return tensor
    return create_zeros((*tensor.shape[:-1], depth + padding), tensor.new_empty(0, dtype=dtype))


def _copy_padded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    padded, depth = _allocate_padded(tensor, dtype), tensor.shape[-1]
    if padded is not tensor:
        copy_tensor(padded[..., :depth], tensor)
    return padded


def _copy_unpadded(target: Tensor, padded: Tensor) -> None:
    if padded is not target:
        copy_tensor(target, padded[..., : target.shape[-1]])


class _Pooling:
    """The arguments of one pooling call, with methods that view its tensors in kernel layout."""

    def __init__(
        self, input: Tensor, rois: Tensor, offset: Tensor | None, options: PoolingOptions
    ) -> None:
        output_size, spatial_scale, sampling_ratio, gamma, position_sensitive = options
        self.dtype = get_compute_dtype(input, rois, offset)
        self.groups = 1 if offset is None else offset.shape[1] // 2
        self.bin_count, self.bins_per_row = output_size[0] * output_size[1], output_size[1]
        self.planes_per_group = self.bin_count if position_sensitive else 1
        self.rois = validate_batch_indices(rois, len(input)).to(self.dtype).contiguous().numpy()
        self.offset = None if offset is None else offset.to(self.dtype)
        # The kernels also read offsets with the RoI as the innermost axis, as `PSRoIPool` has them.
        if self.offset is not None and not self.offset.permute(2, 3, 1, 0).is_contiguous():
            self.offset = self.offset.contiguous()
        self.options = np.array(
            [*output_size, spatial_scale, sampling_ratio, gamma], self.rois.dtype
        )

    def view_planes(self, tensor: Tensor) -> Tensor:
        """View the NCHW `tensor` as [batch, groups, planes per group, height, width, depth]."""
        return tensor.unflatten(1, (self.groups, -1, self.planes_per_group)).permute(
            0, 1, 3, 4, 5, 2
        )

    def view_bins(self, tensor: Tensor) -> Tensor:
        """View the pooled `tensor` as [RoIs, groups, bins, depth]."""
        return tensor.flatten(2).unflatten(1, (self.groups, -1)).mT

    def create_operands(self, planes: Tensor) -> _Operands:
        values, bins = to_flat_array(planes), (self.groups, self.bin_count, self.bins_per_row)
        return _Operands(
            values,
            (self.groups * self.planes_per_group, *planes.shape[3:], *bins),
            self.rois[:, 0].astype(np.int64),
            _describe_axes(self.rois, self.options),
            to_flat_array_or_empty(self.offset, values),
            (0, 0, 0) if self.offset is None else self.offset.flatten(2).stride(),
        )


def run_pooling(
    output: Tensor, input: Tensor, rois: Tensor, offset: Tensor | None, options: PoolingOptions
) -> None:
    call = _Pooling(input, rois, offset, options)
    operands = call.create_operands(_copy_padded(call.view_planes(input), call.dtype))
    bins = call.view_bins(output)
    pooled, plane_count = _allocate_padded(bins, call.dtype), operands.shape[0]
    threads = get_thread_count(16 * pooled.numel())
    tasks = [
        (*planes, *roi_range)
        for planes in split_range(plane_count, threads)
        for roi_range in split_range(len(pooled), -(-threads // plane_count))
    ]
    lanes = create_lanes(_get_lane_count(bins.shape[3]))
    run_tasks(_pool_planes, tasks, operands, to_flat_array(pooled), lanes)
    _copy_unpadded(bins, pooled)


def run_pooling_backward(
    grad_output: Tensor,
    needs_grad: Sequence[bool],
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    options: PoolingOptions,
) -> Gradients:
    call, grad_input = _Pooling(input, rois, offset, options), create_zeros(input.shape, input)
    if get_memory_format(input) == torch.channels_last:
        grad_input = grad_input.view(input.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2)
    grad_bins = _copy_padded(call.view_bins(grad_output), call.dtype)
    grad_planes = call.view_planes(grad_input)
    grad_values = _allocate_padded(grad_planes, call.dtype)
    # Only the offset's gradient reads the input.
    values = _copy_padded(call.view_planes(input), call.dtype) if needs_grad[2] else grad_values
    operands, threads = call.create_operands(values), get_thread_count(16 * grad_bins.numel())
    tasks = partition_channels(operands.shape[0], operands.shape[3], threads)
    parts = create_zeros((tasks[-1][-1] + 1, operands.offset.size * needs_grad[2]), grad_bins)
    lanes = create_lanes(_get_lane_count(grad_planes.shape[5]))
    grads = to_flat_array(grad_values), parts.numpy()
    run_tasks(_pool_planes_backward, tasks, operands, to_flat_array(grad_bins), lanes, *grads)
    _copy_unpadded(grad_planes, grad_values)
    if call.offset is None or not needs_grad[2]:
        return grad_input, None, None
    return grad_input, None, sum_parts(parts).as_strided(call.offset.shape, call.offset.stride())
