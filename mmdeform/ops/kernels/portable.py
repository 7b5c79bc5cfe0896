"""The operators' reference definitions in differentiable torch, and the backend for any device.

Pixel `i` is at coordinate `i`. A non-finite coordinate produces NaN. The computation is split into
tiles, which the backward pass recomputes, so that scratch memory is bounded.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..common import (
    Argument,
    Gradients,
    OperatorType,
    PoolingOptions,
    Window,
    get_compute_dtype,
    is_transformed,
    validate_batch_indices,
    validate_spatial_shapes,
)
from ..geometry import compute_aggregation_positions, compute_bin_grids, compute_tap_positions

MAX_TILE_ELEMENTS = 1 << 22


class _Neighbor(NamedTuple):
    """One of the two pixels adjacent to a coordinate on one axis."""

    index: Tensor  # type: ignore[assignment]
    weight: Tensor
    is_used: Tensor


def _find_neighbors(position: Tensor, size: int | Tensor) -> list[_Neighbor]:
    """Return the two pixels adjacent to `position`. Pixels outside [0, `size`) are unused."""
    low, neighbors = position.floor(), []
    for index, weight in ((low, 1 - (position - low)), (low + 1, position - low)):
        in_bounds = (index >= 0) & (index < size)
        neighbors.append(_Neighbor(index.where(in_bounds, 0).long(), weight, in_bounds))
    return neighbors


def _find_clamped_neighbors(position: Tensor, size: int, is_used: Tensor) -> list[_Neighbor]:
    """Return the two pixels adjacent to `position`, with RoIAlign's border rule.

    A position outside [-1, `size`] is unused. Other positions are clamped to [0, `size` - 1].
    """
    is_used = is_used & (position >= -1) & (position <= size)
    border = position.detach().clamp(0, size - 1) + 0 * position.detach()
    clamped = position.where((position >= 0) & (position < size - 1), border)
    neighbors = _find_neighbors(clamped, size)
    return [each._replace(is_used=each.is_used & is_used) for each in neighbors]


def _interpolate_samples(
    table: Tensor, start: Tensor, row_stride: int | Tensor, ys: list[_Neighbor], xs: list[_Neighbor]
) -> Tensor:
    """Return bilinear samples, where pixel (y, x) is `table[start + y · row_stride + x]`."""
    total = table.new_zeros(())
    for y, x in itertools.product(ys, xs):
        values = table[(start + y.index * row_stride + x.index).clamp(max=table.shape[0] - 1)]
        # Use `where` instead of a zero weight, so that an unused infinite pixel has no effect.
        values = values.where((y.is_used & x.is_used)[..., None], 0)
        total = total + (y.weight * x.weight)[..., None] * values
    return total


def _map_tiles(function: Callable[..., Tensor], elements_per_row: int, *tensors: Tensor) -> Tensor:
    """Return `function(*tensors)`, computed in tiles along the first axis to bound memory."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return function(*tensors)
    row_count = max(1, MAX_TILE_ELEMENTS // max(1, elements_per_row))
    if len(tensors[0]) <= row_count:
        return function(*tensors)
    if torch.is_grad_enabled() and not is_transformed():
        function = functools.partial(
            checkpoint, function, use_reentrant=False, preserve_rng_state=False
        )
    return torch.cat([function(*tile) for tile in zip(*(t.split(row_count) for t in tensors))])


def _sample_and_reduce(
    value: Tensor,
    positions: Tensor,
    weights: Tensor,
    levels: tuple[int | Tensor, ...],
    reduce: Callable[[Tensor], Tensor],
) -> Tensor:
    """Sample `value` at `positions`, multiply by `weights`, and apply `reduce`.

    `value` is [batch, rows, groups, depth], and `positions` is [batch, queries, groups, points,
    (y, x)]. `levels` is (first row, height, width), as scalars or per point. `reduce` maps [items,
    groups, points, depth] to [items, ...], where items = batch · queries.
    """
    batch_size, row_count, groups, depth = value.shape
    first_row, height, width = levels
    table = value.to(positions.dtype).transpose(1, 2).reshape(-1, depth)
    plane = torch.arange(batch_size * groups, device=value.device).view(batch_size, 1, groups, 1)
    starts = (plane * row_count).expand(-1, positions.shape[1], -1, -1)

    def compute_tile(start: Tensor, position: Tensor, weight: Tensor) -> Tensor:
        ys, xs = _find_neighbors(position[..., 0], height), _find_neighbors(position[..., 1], width)
        return reduce(
            _interpolate_samples(table, start + first_row, width, ys, xs) * weight[..., None]
        )

    items = (tensor.flatten(0, 1) for tensor in (starts, positions, weights.to(positions.dtype)))
    return _map_tiles(compute_tile, groups * positions.shape[3] * depth, *items)


def _sample_window(
    input: Tensor, positions: Tensor, mask: Tensor, reduce: Callable[[Tensor], Tensor]
) -> Tensor:
    """Sample the channels-last `input` at `positions`, multiply by `mask`, and apply `reduce`.

    `positions` is [batch, height, width, groups, taps, (y, x)]. The result is channels-last.
    """
    (batch_size, height, width, channels), groups = input.shape, positions.shape[3]
    value = input.reshape(batch_size, height * width, groups, channels // groups)
    weights = mask.reshape(positions.shape[:5]).flatten(1, 2)
    output = _sample_and_reduce(value, positions.flatten(1, 2), weights, (0, height, width), reduce)
    return output.reshape(*positions.shape[:3], output.shape[1])


def compute_convolution(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    window: Window,
) -> Tensor:
    dtype = get_compute_dtype(input, offset, weight, bias, mask)
    positions = compute_tap_positions(offset.to(dtype), window)
    groups = input.shape[1] // weight.shape[1]
    filters = weight.to(dtype).flatten(2).unflatten(0, (groups, -1))

    def apply_filters(samples: Tensor) -> Tensor:
        columns = samples.transpose(1, 2).flatten(2).unflatten(2, (groups, -1))
        return torch.einsum("ntgc,goct->ngo", columns, filters).flatten(1)

    mask = torch.ones_like(positions[..., 0]) if mask is None else mask.permute(0, 2, 3, 1)
    output = _sample_window(input.permute(0, 2, 3, 1), positions, mask, apply_filters)
    output = (output if bias is None else output + bias).permute(0, 3, 1, 2)
    return output.to(input.dtype)


def _sum_points(samples: Tensor) -> Tensor:
    return samples.sum(2).flatten(1)


def compute_aggregation(input: Tensor, offset: Tensor, mask: Tensor, window: Window) -> Tensor:
    offset = offset.to(get_compute_dtype(input, offset, mask))
    positions = compute_aggregation_positions(offset, window)
    return _sample_window(input, positions, mask, _sum_points).to(input.dtype)


def compute_attention(
    value: Tensor, spatial_shapes: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    """Return deformable attention, sampling each level at `locations · level size - 0.5`."""
    if not torch.onnx.is_in_onnx_export():
        validate_spatial_shapes(spatial_shapes, value.shape[1])
    sizes, dtype = spatial_shapes.long(), get_compute_dtype(value, locations, weights)
    positions = locations.to(dtype).flip(5) * sizes[:, None] - 0.5
    areas = sizes[:, :1] * sizes[:, 1:]
    table = torch.cat([areas.cumsum(0) - areas, sizes], 1)[:, None]
    levels = table.expand(-1, weights.shape[4], -1).flatten(0, 1).unbind(1)
    output = _sample_and_reduce(
        value, positions.flatten(3, 4), weights.flatten(3), levels, _sum_points
    )
    return output.reshape(*weights.shape[:2], output.shape[1]).to(value.dtype)


def _count_in_bounds_samples(step: Tensor, count: Tensor, size: int) -> int:
    """Return an upper bound on the number of in-bounds samples of a bin on one axis."""
    useful = torch.minimum(count, (size + 1) / step + 3).nan_to_num(0, 0, 0)
    return max([1, *map(int, torch.func.debug_unwrap(useful).flatten().tolist())])


def compute_pooling(
    input: Tensor, rois: Tensor, offset: Tensor | None, options: PoolingOptions
) -> Tensor:
    output_size, spatial_scale, sampling_ratio, gamma, position_sensitive = options
    dtype, (batch_size, _, *sizes) = get_compute_dtype(input, rois, offset), input.shape
    rois, offset = (
        validate_batch_indices(rois.to(dtype), batch_size),
        None if offset is None else offset.to(dtype),
    )
    grids = compute_bin_grids(rois, offset, output_size, spatial_scale, sampling_ratio, gamma)
    _, groups, _, bin_count = grids.origin.shape
    # One plane for each group or, in position-sensitive pooling, for each group and bin.
    planes = input.to(dtype).unflatten(1, (groups, -1, bin_count if position_sensitive else 1))
    table = planes.permute(0, 1, 3, 4, 5, 2).flatten(0, 4)
    plane_count = groups * planes.shape[3]
    plane = torch.arange(plane_count, device=input.device).view(groups, -1)

    def count_samples(step: Tensor, count: Tensor, axis: int) -> int:
        if sampling_ratio > 0:
            return sampling_ratio
        return _count_in_bounds_samples(step[:, axis], count[:, axis], sizes[axis])

    def find_samples(origin: Tensor, step: Tensor, count: Tensor, axis: int) -> list[_Neighbor]:
        """Return the pixels adjacent to each bin's samples on `axis`.

        The shape is [RoIs, groups, bins, rows, 1] for axis 0, and [RoIs, groups, bins, 1, columns]
        for axis 1.
        """
        index = torch.arange(count_samples(step, count, axis), device=input.device)
        first = origin[:, :, axis, :, None]
        step, count = (tensor[:, axis, None, None, None] for tensor in (step, count))
        if sampling_ratio <= 0:  # Skip samples far out of bounds, so that a huge box is cheap.
            index = index + ((-1 - first.detach()) / step - 1).nan_to_num(0, 0, 0).floor().clamp(
                min=0
            )
        position, is_used = (t.unsqueeze(4 - axis) for t in (first + index * step, index < count))
        return _find_clamped_neighbors(position, sizes[axis], is_used)

    def compute_tile(batch_index: Tensor, origin: Tensor, step: Tensor, count: Tensor) -> Tensor:
        start = (batch_index[:, None, None] * plane_count + plane) * (sizes[0] * sizes[1])
        ys, xs = (find_samples(origin, step, count, axis) for axis in range(2))
        total = _interpolate_samples(table, start[..., None, None], sizes[1], ys, xs).sum((3, 4))
        return total * count.clamp(min=1).reciprocal().prod(1)[:, None, None, None]

    sample_count = math.prod(count_samples(*grids[2:], axis) for axis in range(2))
    pooled = _map_tiles(compute_tile, groups * bin_count * table.shape[1] * sample_count, *grids)
    return pooled.transpose(2, 3).flatten(1, 2).unflatten(2, output_size).to(input.dtype)


def compute_gradients(
    function: Callable[..., Tensor],
    grad_output: Tensor,
    needs_grad: Sequence[bool],
    *arguments: Argument,
    keep_history: bool = False,
) -> Gradients:
    """Return the gradients of `function`'s first `len(needs_grad)` arguments, by autograd.

    With `keep_history` and grad mode enabled, the gradients are differentiable.
    """
    create_graph, operands = keep_history and torch.is_grad_enabled(), list(arguments)
    # A registered operator's kernel runs with autograd's dispatch keys excluded.
    autograd_key = torch._C.DispatchKey.AutogradFunctionality
    with torch._C._SetExcludeDispatchKeyGuard(autograd_key, False), torch.enable_grad():
        inputs = {}
        for index, tensor in enumerate(arguments):
            if isinstance(tensor, Tensor) and needs_grad[index]:
                # Use a view, because one argument may have been computed from another.
                operand = (
                    tensor.view_as(tensor) if keep_history else tensor.detach().requires_grad_()
                )
                operands[index] = inputs[index] = operand
        output = function(*operands)
        grads = torch.autograd.grad(
            output, list(inputs.values()), grad_output, create_graph=create_graph
        )
    by_index = dict(zip(inputs, grads))
    return [by_index.get(index) for index in range(len(needs_grad))]


def create_kernels(
    function: Callable[..., Tensor],
) -> tuple[Callable[..., None], Callable[..., Gradients]]:
    """Return a backend's forward and backward functions for a differentiable `function`."""

    def fill_output(output: Tensor, *arguments: Argument) -> None:
        output.copy_(function(*arguments))

    return fill_output, functools.partial(compute_gradients, function)


DEFINITIONS: dict[OperatorType, Callable[..., Tensor]] = {
    OperatorType.CONVOLUTION: compute_convolution,
    OperatorType.POOLING: compute_pooling,
    OperatorType.ATTENTION: compute_attention,
    OperatorType.AGGREGATION: compute_aggregation,
}
run_convolution, run_convolution_backward = create_kernels(compute_convolution)
run_pooling, run_pooling_backward = create_kernels(compute_pooling)
run_attention, run_attention_backward = create_kernels(compute_attention)
run_aggregation, run_aggregation_backward = create_kernels(compute_aggregation)
