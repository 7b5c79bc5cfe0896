"""RoI pooling and position-sensitive pooling.

The mean of a grid of bilinear samples is separable: `Σ_y Σ_x wy[y] · wx[x] · input[y, x]`. The
kernel sums each axis's weights first, and so visits each pixel of a bin once. An *item* is one bin
of one offset group or, in position-sensitive pooling, of one output channel.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...common import (
    BATCH_INDEX_ERROR,
    Gradients,
    PoolingOptions,
    convert_layout,
    create_empty,
    get_memory_format,
    match_layout,
)
from .accumulation import compute_fixed_point_scale, from_fixed_point, to_summand
from .launch import Kernel, divide_rounding_up, needs_int64, round_up_to_power_of_2
from .layout import copy_tensor, to_channels_last
from .points import to_index

_BATCH_INDEX_ERROR = tl.constexpr(BATCH_INDEX_ERROR)
# A program's [items, rows, columns, channels]. With fewer channels, it processes more items.
TILE, POSITION_SENSITIVE_TILE = (1, 2, 2, 128), (8, 4, 4, 1)


class _Constants(NamedTuple):
    channels: int
    groups: int
    output_height: int
    output_width: int
    spatial_scale: float
    sampling_ratio: int
    gamma: float
    position_sensitive: bool
    channels_last: bool
    int64_indices: bool
    items_per_bin: int
    depth: int  # Channels per item.
    item_block: int
    channel_block: int
    row_block: int
    column_block: int
    warp_count: int = 1


@triton.jit
def _locate_samples(roi, shift, bin_index, BINS: tl.constexpr, size, valid, C: tl.constexpr):
    """Return `(axis, RoI extent)` for one axis of each bin, as in `geometry.compute_bin_grids`.

    `axis` is (first sample, step, sample count, pixel count, sample weight). The sample weight is
    NaN if a coordinate is not finite.
    """
    start = tl.load(roi, valid, 0).to(tl.float32) * C.spatial_scale - 0.5
    extent = tl.load(roi + 2, valid, 0).to(tl.float32) * C.spatial_scale - 0.5 - start
    bin_size = tl.div_rn(extent, tl.full(extent.shape, BINS, tl.float32))
    count = tl.full(extent.shape, C.sampling_ratio, tl.float32)
    if C.sampling_ratio <= 0:
        count = tl.maximum(tl.ceil(bin_size), 0)
    step = tl.div_rn(bin_size, tl.maximum(count, 1))
    first = start + step / 2 + tl.maximum(count - 1, 0) * tl.minimum(step, 0) + bin_index * bin_size
    first, step = first + shift * (C.gamma * extent), tl.abs(step)
    nan_or_zero = 0 * first + 0 * step
    # If `step > 2.5`, samples share no pixel, so each sample reads two pixels.
    span = tl.minimum(tl.floor(first + (count - 1) * step), size) - tl.maximum(tl.floor(first), -1)
    pixel_count = tl.where(step > 2.5, 2 * count, tl.maximum(span + 2, 0))
    pixel_count = tl.where(valid & (nan_or_zero == 0) & (count > 0), pixel_count, 0).to(tl.int32)
    return (first, step, count, pixel_count, 1 / tl.maximum(count, 1) + nan_or_zero), extent


@triton.jit
def _compute_pixel_weights(axis, start, size, BLOCK: tl.constexpr, C: tl.constexpr):
    """Return the index, weight and slope [items, BLOCK] of each bin's pixels, from `start`.

    Pixels -1 and `size` take the value of the border, which is RoIAlign's clamping.
    """
    first, step, count = axis[0][:, None], axis[1][:, None], axis[2][:, None]
    term = start + tl.arange(0, BLOCK)[None, :]
    sparse_pixel = tl.floor(first + (term // 2) * step) + term % 2
    pixel = tl.where(step > 2.5, sparse_pixel, tl.maximum(tl.floor(first), -1) + term)
    valid, sample = term < axis[3][:, None], 0.0
    if C.sampling_ratio <= 0:  # The step is above 0.5, so at most four samples touch a pixel.
        sample = tl.maximum(tl.floor((pixel - 1 - first) / tl.maximum(step, 0.5)), 0)
    weight = tl.zeros(pixel.shape, tl.float32)
    slope = weight
    for index in range(C.sampling_ratio if C.sampling_ratio > 0 else 5):
        position = first + (sample + index) * step
        is_used = valid & (sample + index < count) & (position >= -1) & (position <= size)
        low = tl.floor(position)
        sign = tl.where(low == pixel, -1.0, tl.where(low + 1 == pixel, 1.0, 0.0))
        weight += tl.where(is_used & (sign != 0), 1 - tl.abs(position - pixel), 0)
        slope += tl.where(is_used & (position >= 0) & (position < size - 1), sign, 0)
    index = tl.where(valid, tl.minimum(tl.maximum(pixel, 0), size - 1), 0)
    return to_index(index, C), weight, slope


@Kernel
def pool_kernel(
    input, rois, offset, output, grad_input, grad_offset, fixed_point_scale,
    item_count: tl.int64, batch_size: tl.int64, height: tl.int64, width: tl.int64,
    C: tl.constexpr,
):  # fmt: skip
    """Pool `input` into `output`, or run the backward pass if `grad_input` is given.

    The backward pass reads the output gradient from `output`, and writes `grad_input` and
    `grad_offset`.
    """
    BINS: tl.constexpr = C.output_height * C.output_width
    CHANNEL_BLOCKS: tl.constexpr = (C.depth + C.channel_block - 1) // C.channel_block
    program, height, width = to_index(tl.program_id(0), C), to_index(height, C), to_index(width, C)
    item = program // CHANNEL_BLOCKS * C.item_block + tl.arange(0, C.item_block)
    channel = program % CHANNEL_BLOCKS * C.channel_block + tl.arange(0, C.channel_block)
    roi, item_in_bin, bin_index = (
        item // (C.items_per_bin * BINS),
        item // BINS % C.items_per_bin,
        item % BINS,
    )
    valid = item < item_count
    image = tl.load(rois + 5 * roi, valid, 0).to(tl.float32)
    has_image = (image >= 0) & (image < batch_size) & (image == tl.floor(image))
    tl.device_assert(has_image, _BATCH_INDEX_ERROR)
    shift_x, shift_y = 0.0, 0.0
    if offset is not None:
        address = (
            offset
            + (roi * C.groups + item_in_bin // (C.items_per_bin // C.groups)) * 2 * BINS
            + bin_index
        )
        shift_x = tl.load(address, valid, 0).to(tl.float32)
        shift_y = tl.load(address + BINS, valid, 0).to(tl.float32)
    axis_y, roi_height = _locate_samples(
        rois + 5 * roi + 2, shift_y, bin_index // C.output_width, C.output_height, height, valid, C
    )
    axis_x, roi_width = _locate_samples(
        rois + 5 * roi + 1, shift_x, bin_index % C.output_width, C.output_width, width, valid, C
    )
    if C.position_sensitive:
        first_channel, output_start = item_in_bin * BINS + bin_index, item
    else:
        first_channel, output_start = (
            item_in_bin * C.depth,
            ((roi * BINS + bin_index) * C.items_per_bin + item_in_bin) * C.depth,
        )
    start = to_index(image, C) * height * width * C.channels
    start += first_channel * (1 if C.channels_last else height * width)
    # Tiles are [items, rows, columns, channels].
    channel_start = start[:, None, None, None] + channel[None, None, None, :]
    output_mask = valid[:, None] & (channel < C.depth)[None, :]
    output_address = output + output_start[:, None] + channel[None, :]
    sample_weight = (axis_y[4] * axis_x[4])[:, None]
    total = tl.zeros((C.item_block, C.row_block, C.column_block, C.channel_block), tl.float32)
    total_x = total
    if grad_input is not None:
        grad = (sample_weight * tl.load(output_address, output_mask, 0))[:, None, None, :]
    for first_column in range(0, tl.max(axis_x[3]), C.column_block):
        x, weight_x, slope_x = _compute_pixel_weights(
            axis_x, first_column, width, C.column_block, C
        )
        for first_row in range(0, tl.max(axis_y[3]), C.row_block):
            y, weight_y, slope_y = _compute_pixel_weights(axis_y, first_row, height, C.row_block, C)
            pixel = (y * width)[:, :, None, None] + x[:, None, :, None]
            index = channel_start + pixel * (C.channels if C.channels_last else 1)
            weight = weight_y[:, :, None, None] * weight_x[:, None, :, None]
            has_weight = (weight != 0) & (channel < C.depth)[None, None, None, :]
            if grad_input is None:
                total += weight * tl.load(input + index, has_weight, 0).to(tl.float32)
            else:
                summand = to_summand(weight * grad, fixed_point_scale)
                tl.atomic_add(grad_input + index, summand, has_weight, sem="relaxed")
                if grad_offset is not None:
                    factor_y = slope_y[:, :, None, None] * weight_x[:, None, :, None]
                    factor_x = weight_y[:, :, None, None] * slope_x[:, None, :, None]
                    has_slope = (factor_y != 0) | (factor_x != 0)
                    has_slope &= (channel < C.depth)[None, None, None, :]
                    values = tl.load(input + index, has_slope, 0).to(tl.float32)
                    total, total_x = total + factor_y * values, total_x + factor_x * values
    if grad_input is None:
        tl.store(output_address, sample_weight * tl.sum(tl.sum(total, 1), 1), output_mask)
    elif grad_offset is not None:
        part = (roi * C.items_per_bin + item_in_bin) * CHANNEL_BLOCKS + program % CHANNEL_BLOCKS
        address = grad_offset + part * 2 * BINS + bin_index
        grad_x = tl.sum(tl.sum(tl.sum(total_x * grad, 1), 1), 1)
        grad_y = tl.sum(tl.sum(tl.sum(total * grad, 1), 1), 1)
        tl.store(address, C.gamma * roi_width * grad_x, valid)
        tl.store(address + BINS, C.gamma * roi_height * grad_y, valid)


@functools.cache
def _get_constants(
    channels: int, groups: int, options: PoolingOptions, channels_last: bool, int64_indices: bool
) -> _Constants:
    (output_height, output_width), items_per_bin, depth = (
        options.output_size,
        groups,
        channels // groups,
    )
    item_block, row_block, column_block, max_channel_block = TILE
    if options.position_sensitive:
        items_per_bin, depth = channels // (output_height * output_width), 1
        item_block, row_block, column_block, max_channel_block = POSITION_SENSITIVE_TILE
    channel_block = min(round_up_to_power_of_2(depth), max_channel_block)
    item_block *= min(32, max_channel_block // channel_block)
    tile = item_block, channel_block, row_block, column_block
    layer = channels, groups, output_height, output_width, *options[1:]
    return _Constants(*layer, channels_last, int64_indices, items_per_bin, depth, *tile)


def _describe_pooling(
    value: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    options: PoolingOptions,
) -> tuple[int, tuple[int, ...], _Constants]:
    """Return the program count, the sizes and the constants of `pool_kernel`."""
    batch_size, channels, height, width = value.shape
    bin_count = rois.shape[0] * options.output_size[0] * options.output_size[1]
    constants = _get_constants(
        channels,
        1 if offset is None else offset.shape[1] // 2,
        options,
        not options.position_sensitive or get_memory_format(value) == torch.channels_last,
        needs_int64(value.numel(), 2 * bin_count * channels),
    )
    item_count = bin_count * constants.items_per_bin
    blocks = divide_rounding_up(constants.depth, constants.channel_block)
    program_count = divide_rounding_up(item_count, constants.item_block) * blocks
    return program_count, (item_count, batch_size, height, width), constants


def _convert_input(input: Tensor, position_sensitive: bool) -> Tensor:
    """Return `input` as a dense tensor, channels-last unless `position_sensitive` is true."""
    return (
        match_layout(input, input) if position_sensitive else to_channels_last(input, input.dtype)
    )


def _get_output_format(position_sensitive: bool) -> torch.memory_format:
    return torch.contiguous_format if position_sensitive else torch.channels_last


def run_pooling(
    output: Tensor, input: Tensor, rois: Tensor, offset: Tensor | None, options: PoolingOptions
) -> tuple[Tensor, ...]:
    value, memory_format = (
        _convert_input(input, options.position_sensitive),
        _get_output_format(options.position_sensitive),
    )
    is_direct = output.is_contiguous(memory_format=memory_format)
    result = output if is_direct else create_empty(output.shape, output, memory_format)
    program_count, sizes, constants = _describe_pooling(value, rois, offset, options)
    offset = None if offset is None else offset.contiguous()
    tensors = value, rois.contiguous(), offset, result, None, None, None
    pool_kernel.launch(program_count, tensors, sizes, constants)
    if not is_direct:
        copy_tensor(output, result)
    return () if offset is None else (value,)


def run_pooling_backward(
    grad_output: Tensor,
    needs_grad: Sequence[bool],
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    options: PoolingOptions,
    value: Tensor | None = None,
) -> Gradients:
    position_sensitive = options.position_sensitive
    grad_output = convert_layout(
        grad_output, input.dtype, _get_output_format(position_sensitive), copy_tensor
    )
    scale = compute_fixed_point_scale(grad_output.numel(), grad_output)
    grad_value = torch.empty_like(
        input,
        dtype=torch.float32 if scale is None else torch.int64,
        memory_format=get_memory_format(input) if position_sensitive else torch.channels_last,
    ).zero_()
    program_count, sizes, constants = _describe_pooling(grad_value, rois, offset, options)
    grad_offset, part_count = None, 1
    if offset is not None:
        offset = offset.contiguous()
        if needs_grad[2]:
            value = _convert_input(input, position_sensitive) if value is None else value
            blocks = divide_rounding_up(constants.depth, constants.channel_block)
            part_count = constants.items_per_bin // constants.groups * blocks
            grad_offset = offset.new_empty(
                len(rois), constants.groups, part_count, 2, *options.output_size
            )
    tensors = grad_value if value is None else value, rois.contiguous(), offset, grad_output
    pool_kernel.launch(program_count, (*tensors, grad_value, grad_offset, scale), sizes, constants)
    if offset is not None and grad_offset is not None:
        grad_offset = (grad_offset.sum(2) if part_count > 1 else grad_offset).view(offset.shape)
    return match_layout(from_fixed_point(grad_value, scale), input, copy_tensor), None, grad_offset
