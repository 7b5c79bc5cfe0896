"""mmdeform's operators with the signatures of mmcv's functions. Does not import mmcv."""

from torch import Tensor

from .. import ops
from ..ops.common import IntPair, compute_output_size, to_int_pair


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: IntPair = 1,
    padding: IntPair = 0,
    dilation: IntPair = 1,
    *unused: int,
) -> Tensor:
    """Apply DCNv1 to `input`. `unused` holds the mmcv arguments that the shapes determine."""
    return ops.deform_conv2d(input, offset, weight, None, stride, padding, dilation)


def modulated_deform_conv2d(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntPair = 1,
    padding: IntPair = 0,
    dilation: IntPair = 1,
    *unused: int,
) -> Tensor:
    """Apply DCNv2. As in mmcv, `offset` and `mask` may be larger than the output."""
    geometry = (
        to_int_pair("stride", stride, 1),
        to_int_pair("padding", padding, 0),
        to_int_pair("dilation", dilation, 1),
    )
    size = compute_output_size(input.shape[2:], weight.shape[2:], *geometry)
    offset, mask = _truncate_to_size(offset, size), _truncate_to_size(mask, size)
    return ops.deform_conv2d(input, offset, weight, bias, *geometry, mask)


def _truncate_to_size(tensor: Tensor, size: list[int]) -> Tensor:
    """Reinterpret the first elements of each image in `tensor` as [channels, *size].

    This matches mmcv's kernel. DyHead passes the offsets of a larger feature map, and its published
    weights depend on this behavior.
    """
    if tensor.dim() != 4 or tensor.shape[2] * tensor.shape[3] <= size[0] * size[1]:
        return tensor
    return tensor.flatten(1)[:, : tensor.shape[1] * size[0] * size[1]].unflatten(1, (-1, *size))


def apply_attention(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int = 0,
) -> Tensor:
    """Apply `deform_attention` to the arguments of `MultiScaleDeformableAttnFunction.apply`."""
    return ops.deform_attention(value, spatial_shapes, sampling_locations, attention_weights)
