"""The forward kernel: bilinear samples, summed per item or stored as a column matrix."""

import functools
import math

import triton.language as tl
from torch import Tensor

from .launch import Kernel, divide_rounding_up, needs_int64, round_up_to_power_of_2
from .points import (
    Constants,
    Layer,
    Points,
    add_corners,
    compute_column_indices,
    compute_corner_indices,
    compute_corner_weights,
    create_constants,
    expand_mask,
    find_level,
    find_top_left,
    load_corners,
    load_points,
    locate_items,
    to_index,
)

WARP_COUNT, MAX_CHANNEL_BLOCK, THREAD_BYTES, CACHE_LINE_BYTES = 4, 64, 16, 128


@Kernel
def gather_kernel(
    value, offset, mask, spatial_shapes, filters, output, item_count: tl.int64,
    output_height: tl.int64, output_width: tl.int64, height: tl.int64, width: tl.int64,
    first_output_row: tl.int64,
    offset_n: tl.int64, offset_y: tl.int64, offset_x: tl.int64, offset_c: tl.int64,
    mask_n: tl.int64, mask_y: tl.int64, mask_x: tl.int64, mask_c: tl.int64, C: tl.constexpr,
):  # fmt: skip
    # A program processes neighboring items of a few groups, which read the same cache lines.
    CHANNEL_BLOCKS: tl.constexpr = (C.depth + C.channel_block - 1) // C.channel_block
    GROUP_BLOCKS: tl.constexpr = C.groups // C.group_block
    LEVEL_POINTS: tl.constexpr = C.points // C.levels
    program = to_index(tl.program_id(0), C)
    channel = program % CHANNEL_BLOCKS * C.channel_block + tl.arange(0, C.channel_block)
    tile_row = program // (CHANNEL_BLOCKS * GROUP_BLOCKS) * C.row_block + tl.arange(0, C.row_block)
    item = tile_row // C.group_block
    group = program // CHANNEL_BLOCKS % GROUP_BLOCKS * C.group_block
    if C.group_block > 1:
        group += tile_row % C.group_block
    valid = item < item_count
    position = locate_items(item, output_height, output_width, C)
    first_row = position[0] * to_index(height * width, C)
    total = tl.zeros((C.row_block, C.channel_block), tl.float32)
    for level_index in range(C.levels):
        level = find_level(
            spatial_shapes, level_index, to_index(height, C), to_index(width, C), False, C
        )
        for level_point in tl.range(LEVEL_POINTS, loop_unroll_factor=4 - LEVEL_POINTS % 2):
            index = level_index * LEVEL_POINTS + level_point
            y, x, weight = load_points(
                offset, mask, spatial_shapes, (offset_n, offset_y, offset_x, offset_c),
                (mask_n, mask_y, mask_x, mask_c), first_output_row,
                position, group, index, level, valid, C,
            )  # fmt: skip
            row, column, fraction_y, fraction_x, in_bounds = find_top_left(y, x, level, valid, C)
            indices, masks = compute_corner_indices(
                first_row, row, column, level, in_bounds, group, channel, C
            )
            corners = load_corners(value, indices, masks)
            weights = compute_corner_weights(weight, fraction_y, fraction_x)
            if filters is not None:
                address = filters + (index * C.groups + group) * C.depth + channel
                factor = tl.load(address, channel < C.depth, 0).to(tl.float32)
                total += factor[None, :] * add_corners(0.0, weights, corners)
            elif C.column_depth > 0:
                target = output + compute_column_indices(item, group, index, channel, C)
                tl.store(target, add_corners(0.0, weights, corners), expand_mask(valid, channel, C))
            else:
                total = add_corners(total, weights, corners)
    if filters is not None or C.column_depth == 0:
        target = output + (item * C.groups + group)[:, None] * C.depth + channel[None, :]
        tl.store(target, total, expand_mask(valid, channel, C))


@functools.cache
def _get_constants(
    layer: Layer, element_size: int, int64_indices: bool, has_filters: bool
) -> Constants:
    channel_block = min(round_up_to_power_of_2(layer.depth), MAX_CHANNEL_BLOCK)
    thread_elements = min(THREAD_BYTES // element_size, channel_block)
    row_block = WARP_COUNT * 32 * thread_elements // channel_block
    # Narrow groups share a program, so that it stores whole cache lines. `filters` is indexed by a
    # scalar group.
    groups_per_line = max(1, CACHE_LINE_BYTES // (channel_block * element_size))
    group_block = 1 if has_filters else math.gcd(layer.groups, groups_per_line)
    return create_constants(layer, int64_indices, row_block, channel_block, WARP_COUNT, group_block)


def gather_samples(
    output: Tensor, value: Tensor, points: Points, layer: Layer, filters: Tensor | None = None
) -> None:
    """Fill `output` with samples of `value` at `points`. Both are dense and channels-last.

    `filters` [points, channels] weights each channel of each point, for a depthwise convolution.
    """
    item_count = value.shape[0] * points.sizes[0] * points.sizes[1]
    int64_indices = needs_int64(value.numel(), output.numel(), points.index_bound)
    constants = _get_constants(layer, value.element_size(), int64_indices, filters is not None)
    group_blocks = layer.groups // constants.group_block
    blocks = group_blocks * divide_rounding_up(layer.depth, constants.channel_block)
    gather_kernel.launch(
        divide_rounding_up(item_count * constants.group_block, constants.row_block) * blocks,
        (value, *points[:3], filters, output),
        (item_count, *points.sizes, *points.strides),
        constants,
    )
