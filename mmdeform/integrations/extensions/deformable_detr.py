"""`MultiScaleDeformableAttention`, the extension of fundamentalvision/Deformable-DETR."""

from collections.abc import Callable

from torch import Tensor

from ...ops import deform_attention
from .autograd import compute_gradients, compute_output

__all__ = ["ms_deform_attn_backward", "ms_deform_attn_forward"]


def _bind_shapes(spatial_shapes: Tensor) -> Callable[..., Tensor]:
    return lambda value, *samples: deform_attention(value, spatial_shapes, *samples)


def ms_deform_attn_forward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Tensor:
    """Return `deform_attention` of `value`, as [batch, queries, channels]."""
    inputs = value, sampling_locations, attention_weights
    return compute_output(_bind_shapes(spatial_shapes), inputs)


def ms_deform_attn_backward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    grad_output: Tensor,
    im2col_step: int,
) -> list[Tensor]:
    """Return the gradients of `value`, `sampling_locations` and `attention_weights`."""
    inputs = value, sampling_locations, attention_weights
    return compute_gradients(_bind_shapes(spatial_shapes), inputs, grad_output)
