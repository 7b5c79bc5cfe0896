"""Convolution's backward pass with torch's matrix products, one tile of items at a time.

It is used for grouped filters, and for layers with too few channels to split between the threads.
"""

import torch
from torch import Tensor

from .columns import gather_columns_backward
from .launch import get_thread_count, partition_channels, run_tasks, split_range, to_flat_array
from .points import Points, allocate_point_grads
from .simd import choose_lanes

# Column elements per tile. On ResNet's layers twice as many is no faster, and a quarter is slower.
_TILE_ELEMENTS_PER_THREAD = 1 << 20
MAX_TILE_ELEMENTS = 1 << 25


def compute_tiled_gradients(
    grad_rows: Tensor, value: Tensor, points: Points, filters: Tensor, needs_filters_grad: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `value`, `points` (as partial sums) and `filters`."""
    sizes, channels, item_count = points.sizes, value.shape[3], len(grad_rows)
    groups, filters = channels // filters.shape[2], filters.contiguous()
    budget = min(MAX_TILE_ELEMENTS, _TILE_ELEMENTS_PER_THREAD * torch.get_num_threads())
    tile_count = max(1, -(-item_count * sizes.points * channels // budget))
    buffer = value.new_empty(-(-item_count // tile_count), sizes.points, channels)
    tasks = partition_channels(sizes.groups, sizes.depth, get_thread_count(buffer.numel()))
    grad_value, grad_filters = torch.zeros_like(value), torch.zeros_like(filters)
    grad_points = allocate_point_grads(value, sizes, tasks[-1][-1] + 1)
    operands = to_flat_array(value), points, choose_lanes(sizes.depth), to_flat_array(buffer)
    layout = sizes.points * channels, channels, sizes.depth, 0
    grads = to_flat_array(grad_value), grad_points.numpy()
    for start, stop in split_range(item_count, tile_count):
        grad, columns = grad_rows[start:stop].unflatten(1, (groups, -1)), buffer[: stop - start]
        grouped_columns = columns.unflatten(2, (groups, -1))
        grouped_columns.copy_(
            torch.einsum("ngo,gotc->ntgc", grad, filters.unflatten(0, (groups, -1)))
        )
        run_tasks(gather_columns_backward, tasks, (start, stop), *operands, layout, *grads)
        if needs_filters_grad:
            grad_filters += torch.einsum("ngo,ntgc->gotc", grad, grouped_columns).flatten(0, 1)
    return grad_value, grad_points, grad_filters
