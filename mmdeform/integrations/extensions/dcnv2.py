"""`_ext`, the extension of CharlesShang/DCNv2.

`geometry` is (kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w,
deformable_groups).
"""

from collections.abc import Callable, Sequence
from typing import NoReturn

from torch import Tensor

from ...ops import deform_conv2d
from .autograd import compute_gradients, compute_output

__all__ = [
    "dcn_v2_backward",
    "dcn_v2_forward",
    "dcn_v2_psroi_pooling_backward",
    "dcn_v2_psroi_pooling_forward",
]


def _bind_geometry(geometry: Sequence[int]) -> Callable[..., Tensor]:
    stride, padding, dilation = geometry[2:4], geometry[4:6], geometry[6:8]
    return lambda input, offset, mask, weight, bias: deform_conv2d(
        input, offset, weight, bias, stride, padding, dilation, mask
    )


def dcn_v2_forward(
    input: Tensor, weight: Tensor, bias: Tensor, offset: Tensor, mask: Tensor, *geometry: int
) -> Tensor:
    """Return the modulated deformable convolution of `input`."""
    return compute_output(_bind_geometry(geometry), (input, offset, mask, weight, bias))


def dcn_v2_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    offset: Tensor,
    mask: Tensor,
    grad_output: Tensor,
    *geometry: int,
) -> list[Tensor]:
    """Return the gradients of `input`, `offset`, `mask`, `weight` and `bias`."""
    inputs = input, offset, mask, weight, bias
    return compute_gradients(_bind_geometry(geometry), inputs, grad_output)


def _reject_psroi_pooling(*args: object) -> NoReturn:
    raise NotImplementedError(
        "_ext.dcn_v2_psroi_pooling rounds RoI coordinates as the 2017 code does, which mmdeform "
        "does not implement. mmdeform.nn.DeformRoIPool pools without rounding, as RoIAlign does"
    )


dcn_v2_psroi_pooling_forward = dcn_v2_psroi_pooling_backward = _reject_psroi_pooling
