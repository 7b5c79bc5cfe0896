"""The `DCNv4` package of OpenGVLab/DCNv4: its layers, autograd functions and `ext` module.

`args` is the same as for `dcnv3_forward`, except that `remove_center` is required.
"""

import math
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from ... import nn
from ...nn.aggregation import split_offset_mask
from ...ops import deform_attention
from .autograd import compute_gradients, compute_output
from .dcnv3 import bind_aggregation

__all__ = [
    "DCNv4",
    "DCNv4Function",
    "FlashDeformAttn",
    "FlashDeformAttnFunction",
    "dcnv4_backward",
    "dcnv4_forward",
]


class DCNv4(nn.DCNv4):
    """`mmdeform.nn.DCNv4` with the authors' positional arguments. Unknown keywords are ignored."""

    def __init__(
        self,
        channels: int = 64,
        kernel_size: int = 3,
        stride: int = 1,
        pad: int = 1,
        dilation: int = 1,
        group: int = 4,
        offset_scale: float = 1.0,
        dw_kernel_size: int | None = None,
        center_feature_scale: bool = False,
        remove_center: bool = False,
        output_bias: bool = True,
        without_pointwise: bool = False,
        **kwargs: object,
    ) -> None:
        super().__init__(
            *(channels, kernel_size, group, offset_scale, dilation),
            stride=stride,
            pad=pad,
            dw_kernel_size=dw_kernel_size,
            center_feature_scale=center_feature_scale,
            remove_center=remove_center,
            output_bias=output_bias,
            without_pointwise=without_pointwise,
        )

    def forward(
        self, input: Tensor, shape: tuple[int, int] | None = None, level_idx: int = 0
    ) -> Tensor:
        """Apply DCNv4 to `input` [batch, pixels, channels], a flattened feature map of `shape`.

        If `shape` is None, the feature map must be square. `level_idx` is unused.
        """
        size = math.isqrt(input.shape[1])
        return super().forward(input, (size, size) if shape is None else shape)


def _apply_packed_aggregation(input: Tensor, offset_mask: Tensor, *args: Any) -> Tensor:
    if any(args[15:16]):
        raise NotImplementedError(f"dcnv4_forward supports only softmax=False, got {args[15]}")
    tap_count = args[0] * args[1] - bool(args[12])
    return bind_aggregation(args)(input, *split_offset_mask(offset_mask, args[8], tap_count))


def _apply_packed_attention(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc_attn: Tensor,
    im2col_step: int,
    point_count: int = 8,
) -> Tensor:
    """Apply `deform_attention` with the locations and logits packed in `sampling_loc_attn`.

    `sampling_loc_attn` is [batch, queries, heads, levels·points·3], with the locations first.
    """
    sample_shape = len(spatial_shapes), point_count
    sample_count = math.prod(sample_shape)
    locations, logits = sampling_loc_attn.split([2 * sample_count, sample_count], 3)
    weights = logits.softmax(3).unflatten(3, sample_shape)
    locations = locations.unflatten(3, (*sample_shape, 2))
    return deform_attention(value, spatial_shapes, locations, weights)


def dcnv4_forward(input: Tensor, offset_mask: Tensor, *args: float) -> Tensor:
    """Return the DCNv4 aggregation of `input`, as a channels-last tensor."""
    return compute_output(
        lambda *inputs: _apply_packed_aggregation(*inputs, *args), (input, offset_mask)
    )


def dcnv4_backward(input: Tensor, offset_mask: Tensor, *args: Any) -> list[Tensor]:
    """Return the gradients of `input` and `offset_mask`. `args[12]` is `grad_output`."""
    forward_args = args[:12] + args[13:]
    return compute_gradients(
        lambda *inputs: _apply_packed_aggregation(*inputs, *forward_args),
        (input, offset_mask),
        args[12],
    )


DCNv4Function = SimpleNamespace(apply=_apply_packed_aggregation)
FlashDeformAttnFunction = SimpleNamespace(apply=_apply_packed_attention)
FlashDeformAttn = nn.MultiScaleDeformableAttention
