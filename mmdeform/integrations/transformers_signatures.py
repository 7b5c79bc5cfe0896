"""`deform_attention` with the signatures that transformers uses. Does not import transformers."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..ops import deform_attention


def forward_attention(
    self: nn.Module,
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_spatial_shapes_list: Sequence[Sequence[int]],
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Tensor:
    """Replace the `forward` of transformers' parameterless `MultiScaleDeformableAttention`."""
    return deform_attention(value, value_spatial_shapes_list, sampling_locations, attention_weights)


def apply_attention_v2(
    value: Tensor,
    value_spatial_shapes: Sequence[Sequence[int]],
    sampling_locations: Tensor,
    attention_weights: Tensor,
    num_points_list: list[int],
    method: str = "default",
) -> Tensor:
    """Apply the attention of RT-DETRv2 and D-FINE, where level `i` has `num_points_list[i]` points.

    `sampling_locations` is [batch, queries, heads, total points, 2]. With `method="discrete"`, each
    point reads one pixel instead of interpolating.
    """
    locations = _split_levels(sampling_locations, num_points_list)
    weights = _split_levels(attention_weights[..., None], num_points_list)[..., 0]
    if method == "discrete":
        sizes = torch.as_tensor(value_spatial_shapes).to(value.device).flip(1)[:, None]
        pixels = (locations * sizes + 0.5).long().clamp(min=0).minimum(sizes - 1)
        locations = (pixels.to(torch.promote_types(value.dtype, torch.float32)) + 0.5) / sizes
    elif method != "default":
        raise ValueError(f"method must be 'default' or 'discrete', got {method!r}")
    return deform_attention(value, value_spatial_shapes, locations, weights)


def _split_levels(samples: Tensor, point_counts: list[int]) -> Tensor:
    """Split axis 3 of `samples` into (levels, max(point_counts)), padding with zeros."""
    max_count = max(point_counts)
    if min(point_counts) == max_count:
        return samples.unflatten(3, (-1, max_count))
    levels = samples.split(point_counts, 3)
    return torch.stack([pad(level, (0, 0, 0, max_count - level.shape[3])) for level in levels], 3)
