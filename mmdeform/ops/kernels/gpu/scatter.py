"""The backward kernels of `gather_samples`.

Adding each point's gradient to its four corners is limited by the rate of atomic operations. So
`link_kernel` first puts the points into one linked list per bin (top-left corner), and
`reduce_kernel` traverses each list: it reads the four corners once, sums the list's gradients in
float32 registers, and adds four totals to memory.

With fewer points than pixels, as in a transformer decoder, most lists are empty. `link_kernel` then
also fills `occupied_bins` [images, groups, points, items] with the bin of the first point inserted
into each list, and -1 for the other points. `reduce_kernel` iterates over it instead of all bins.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from .accumulation import to_summand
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

MIN_WARP_COUNT, LINK_BLOCK = 1, 128
_ZERO_BLOCK = tl.constexpr(4096)


@triton.jit
def _pack_pair(low, high):
    low, high = low.to(tl.uint32, bitcast=True), high.to(tl.uint32, bitcast=True)
    return (low.to(tl.uint64) | (high.to(tl.uint64) << 32)).to(tl.int64, bitcast=True)


@triton.jit
def _unpack_pair(word):
    return word.to(tl.int32), (word >> 32).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _store_point_grads(grad_offset, grad_mask, point, grads, valid, C: tl.constexpr):
    """Store the gradients (y, x, weight) of each point."""
    tl.store(grad_offset + 2 * point + (1 if C.x_first else 0), grads[0], valid)
    tl.store(grad_offset + 2 * point + (0 if C.x_first else 1), grads[1], valid)
    if grad_mask is not None:
        tl.store(grad_mask + point, grads[2], valid)


@Kernel
def link_kernel(
    heads, nodes, occupied_bins, offset, mask, spatial_shapes, grad_value, grad_offset, grad_mask,
    columns, point_count: tl.int64, bin_count: tl.int64, zero_rows: tl.int64,
    output_height: tl.int64, output_width: tl.int64, height: tl.int64, width: tl.int64,
    first_output_row: tl.int64,
    offset_n: tl.int64, offset_y: tl.int64, offset_x: tl.int64, offset_c: tl.int64,
    mask_n: tl.int64, mask_y: tl.int64, mask_x: tl.int64, mask_c: tl.int64, C: tl.constexpr,
):  # fmt: skip
    """Insert each in-bounds point into its bin's list, and zero the other points' gradients.

    A link is 1 + the point's index. A node is (next link, weight, fraction y, fraction x). The
    kernel also zeroes `grad_value`.
    """
    program = to_index(tl.program_id(0), C)
    if grad_value is not None:
        zero_count = to_index(zero_rows, C) * (C.groups * C.depth)
        for block in range(program, tl.cdiv(zero_count, _ZERO_BLOCK), tl.num_programs(0)):
            element = block * _ZERO_BLOCK + tl.arange(0, _ZERO_BLOCK)
            tl.store(grad_value + element, 0, element < zero_count)
    if program * C.row_block < point_count:
        point = program * C.row_block + tl.arange(0, C.row_block)
        valid = point < point_count
        item, group = point // (C.groups * C.points), point // C.points % C.groups
        index = point % C.points
        position = locate_items(item, output_height, output_width, C)
        level = find_level(
            spatial_shapes, index // (C.points // C.levels), to_index(height, C),
            to_index(width, C), False, C,
        )  # fmt: skip
        y, x, weight = load_points(
            offset, mask, spatial_shapes, (offset_n, offset_y, offset_x, offset_c),
            (mask_n, mask_y, mask_x, mask_c), first_output_row,
            position, group, index, level, valid, C,
        )  # fmt: skip
        row, column, fraction_y, fraction_x, in_bounds = find_top_left(y, x, level, valid, C)
        bin_index = level[3] + (row + 1) * (level[1] + 1) + column + 1
        head = heads + (position[0] * C.groups + group) * to_index(bin_count, C) + bin_index
        next_point = tl.atomic_xchg(head, (point + 1).to(tl.int32), in_bounds, sem="relaxed")
        node = tl.join(_pack_pair(next_point, weight), _pack_pair(fraction_y, fraction_x))
        tl.store(nodes + 2 * point[:, None] + tl.arange(0, 2)[None, :], node, valid[:, None])
        out_of_bounds = valid & (in_bounds == 0)
        _store_point_grads(grad_offset, grad_mask, point, (0, 0, 0), out_of_bounds, C)
        if occupied_bins is not None:
            item_count = to_index(output_height * output_width, C)
            entry = ((position[0] * C.groups + group) * C.points + index) * item_count
            entry += item - position[0] * item_count
            is_first = in_bounds & (next_point == 0)
            tl.store(occupied_bins + entry, tl.where(is_first, bin_index, -1), valid)
        if columns is not None:
            for first_channel in range(0, C.depth, C.channel_block):
                channel = first_channel + tl.arange(0, C.channel_block)
                target = columns + compute_column_indices(item, group, index, channel, C)
                tl.store(target, 0, expand_mask(out_of_bounds, channel, C))


@triton.jit
def _load_node(nodes, grad_output, filters, link, group, channel, C: tl.constexpr):
    """Return the two words of the node that `link` refers to, and its point's output gradient."""
    valid, point = link > 0, to_index(link - 1, C)
    if C.column_depth > 0 and filters is None:
        item, index = point // (C.groups * C.points), point % C.points
        source = compute_column_indices(item, group, index, channel, C)
    else:
        source = (point // C.points)[:, None] * C.depth + channel[None, :]
    grad = tl.load(grad_output + source, expand_mask(valid, channel, C), 0)
    return tl.load(nodes + 2 * point, valid, 0), tl.load(nodes + 2 * point + 1, valid, 0), grad


@Kernel
def reduce_kernel(
    heads, nodes, occupied_bins, value, spatial_shapes, filters, grad_output, grad_value,
    grad_offset, grad_mask, columns, fixed_point_scale,
    entry_count: tl.int64, bin_count: tl.int64, height: tl.int64, width: tl.int64, C: tl.constexpr,
):  # fmt: skip
    program, block_count = (
        to_index(tl.program_id(0), C),
        to_index(tl.cdiv(entry_count, C.row_block), C),
    )
    group, image = program % C.groups, program // C.groups // block_count
    # Coarse levels have the longest lists, and come last in memory. Process them first.
    block = block_count - 1 - program // C.groups % block_count
    bin_index, channel = (
        block * C.row_block + tl.arange(0, C.row_block),
        tl.arange(0, C.channel_block),
    )
    is_bin = bin_index < entry_count
    if occupied_bins is not None:
        entries = occupied_bins + (image * C.groups + group) * to_index(entry_count, C)
        bin_index = to_index(tl.load(entries + bin_index, is_bin, -1), C)
        is_bin = bin_index >= 0
    head = heads + (image * C.groups + group) * to_index(bin_count, C) + bin_index
    link = tl.load(head, is_bin, 0)
    if tl.max(link) > 0:
        level = find_level(
            spatial_shapes, bin_index, to_index(height, C), to_index(width, C), True, C
        )
        row = (bin_index - level[3]) // (level[1] + 1) - 1
        column = (bin_index - level[3]) % (level[1] + 1) - 1
        first_row = image * to_index(height * width, C)
        indices, masks = compute_corner_indices(
            first_row, row, column, level, link > 0, group, channel, C
        )
        corners = load_corners(value, indices, masks)
        zeros = tl.zeros_like(to_summand(corners[0], fixed_point_scale))
        totals = zeros, zeros, zeros, zeros
        next_node = _load_node(nodes, grad_output, filters, link, group, channel, C)
        while tl.max(link) > 0:
            valid, point = link > 0, to_index(link - 1, C)
            item, index = point // (C.groups * C.points), point % C.points
            channel_mask = expand_mask(valid, channel, C)
            node = next_node
            link, weight = _unpack_pair(node[0])
            # Prefetch the next node, so that its latency overlaps this node's arithmetic.
            next_node = _load_node(nodes, grad_output, filters, link, group, channel, C)
            fraction_y, fraction_x = _unpack_pair(node[1])
            grad = node[2].to(tl.float32)
            fraction_y = fraction_y.to(tl.float32, bitcast=True)
            weights = compute_corner_weights(weight, fraction_y, fraction_x)
            if columns is not None:
                sample = add_corners(0.0, weights, corners)
                if filters is not None:
                    sample *= grad
                target = columns + compute_column_indices(item, group, index, channel, C)
                tl.store(target, sample, channel_mask)
            if filters is not None:
                address = filters + (index * C.groups + group)[:, None] * C.depth + channel[None, :]
                grad *= tl.load(address, channel_mask, 0).to(tl.float32)
            # Four dot products give the gradients of y, x and the weight.
            top_left, top_right = tl.sum(corners[0] * grad, 1), tl.sum(corners[1] * grad, 1)
            bottom_left, bottom_right = tl.sum(corners[2] * grad, 1), tl.sum(corners[3] * grad, 1)
            top_slope, bottom_slope = top_right - top_left, bottom_right - bottom_left
            top, bottom = top_left + fraction_x * top_slope, bottom_left + fraction_x * bottom_slope
            grad_y = weight * (bottom - top)
            grad_x = weight * (top_slope + fraction_y * (bottom_slope - top_slope))
            if spatial_shapes is not None:
                grad_y, grad_x = grad_y * level[0], grad_x * level[1]
            grads = (
                C.offset_scale * grad_y,
                C.offset_scale * grad_x,
                top + fraction_y * (bottom - top),
            )
            _store_point_grads(grad_offset, grad_mask, point, grads, valid, C)
            totals = (
                totals[0] + to_summand(weights[0] * grad, fixed_point_scale),
                totals[1] + to_summand(weights[1] * grad, fixed_point_scale),
                totals[2] + to_summand(weights[2] * grad, fixed_point_scale),
                totals[3] + to_summand(weights[3] * grad, fixed_point_scale),
            )
        if grad_value is not None:
            for corner in tl.static_range(4):
                total = totals[corner].to(grad_value.dtype.element_ty)
                tl.atomic_add(grad_value + indices[corner], total, masks[corner], sem="relaxed")


@functools.cache
def _get_constants(
    layer: Layer, element_size: int, int64_indices: bool, deterministic: bool
) -> tuple[Constants, ...]:
    """Return the constants of `link_kernel` and of `reduce_kernel`."""
    channel_block = round_up_to_power_of_2(layer.depth)
    # A thread loads 16 bytes. It loads 32 if that saves warps: with one warp per program, a list's
    # loop needs no barrier. Deterministic totals take twice the registers.
    is_narrow = deterministic or (element_size == 4 and channel_block <= 128)
    thread_elements = min(4 if is_narrow else 8, channel_block)
    warp_count = min(32, max(MIN_WARP_COUNT, channel_block // (32 * thread_elements)))
    row_block = max(1, warp_count * 32 * thread_elements // channel_block)
    return (
        create_constants(layer, int64_indices, LINK_BLOCK, min(channel_block, 8), 4, 1),
        create_constants(layer, int64_indices, row_block, channel_block, warp_count, 1),
    )


def scatter_gradients(
    grads: tuple[Tensor | None, Tensor, Tensor | None],
    grad_output: Tensor,
    value: Tensor,
    points: Points,
    layer: Layer,
    fixed_point_scale: Tensor | None,
    filters: Tensor | None = None,
    columns: Tensor | None = None,
) -> None:
    """Fill `grads` with the dense, channels-last gradients of `value`, the offset and the mask.

    The gradient of `value` is overwritten if `points` starts at output row 0, and otherwise
    accumulated. `columns` receives the column matrix, multiplied by `grad_output` if `filters` is
    given. `columns` may alias `grad_output`.
    """
    batch_size, (output_height, output_width, height, width, first_row) = (
        value.shape[0],
        points.sizes,
    )
    point_count = batch_size * output_height * output_width * layer.groups * layer.points
    if point_count >= 2**31:  # A list node stores a point's index as an int32.
        raise ValueError(
            f"{point_count} sampling points exceed the limit of 2**31; split the batch"
        )
    # For attention this is an upper bound, since the levels' sizes are on the device.
    bin_count = (height + layer.levels) * (width + 1)
    points_per_group = output_height * output_width * layer.points
    is_sparse = points_per_group < height * width and bin_count < 2**31
    entry_count = points_per_group if is_sparse else bin_count
    list_count = batch_size * layer.groups * bin_count
    column_count = 0 if columns is None else columns.numel()
    int64_indices = needs_int64(
        value.numel(), grad_output.numel(), points.index_bound, list_count, column_count
    )
    deterministic = fixed_point_scale is not None
    link, reduce = _get_constants(layer, value.element_size(), int64_indices, deterministic)
    lists = (
        value.new_zeros(list_count, dtype=torch.int32),
        value.new_empty(2 * point_count, dtype=torch.int64),
        value.new_empty(point_count, dtype=torch.int32) if is_sparse else None,
    )
    zero_rows = 0 if first_row else batch_size * height * width
    link_kernel.launch(
        max(
            divide_rounding_up(point_count, link.row_block),
            divide_rounding_up(value.numel(), 16384),
        ),
        (*lists, *points[:3], *grads, columns),
        (point_count, bin_count, zero_rows, *points.sizes, *points.strides),
        link,
    )
    reduce_kernel.launch(
        batch_size * layer.groups * divide_rounding_up(entry_count, reduce.row_block),
        (
            *lists,
            value,
            points.spatial_shapes,
            filters,
            grad_output,
            *grads,
            columns,
            fixed_point_scale,
        ),
        (entry_count, bin_count, height, width),
        reduce,
    )
