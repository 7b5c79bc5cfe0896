"""`DCNv3`, the extension of OpenGVLab/InternImage.

`args` starts with (kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w,
group, group_channels, offset_scale), and ends with `im2col_step` and an optional `remove_center`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ...nn.aggregation import insert_center_tap
from ...ops import deform_aggregate
from .autograd import compute_gradients, compute_output

__all__ = ["dcnv3_backward", "dcnv3_forward"]


def bind_aggregation(args: Sequence[Any]) -> Callable[..., Tensor]:
    """Return `deform_aggregate` as a function of (input, offset, mask), for the forward `args`."""
    geometry = args[0:2], args[2:4], args[4:6], args[6:8]
    group, offset_scale, remove_center = args[8], args[10], any(args[12:13])

    def aggregate_taps(input: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        if remove_center:
            if args[0] % 2 == 0 or args[1] % 2 == 0:
                raise ValueError(f"remove_center requires an odd kernel size, got {args[:2]}")
            offset, mask = insert_center_tap(offset, mask, group)
        return deform_aggregate(input, offset, mask, *geometry, offset_scale)

    return aggregate_taps


def dcnv3_forward(input: Tensor, offset: Tensor, mask: Tensor, *args: float) -> Tensor:
    """Return the DCNv3 aggregation of `input`, as a channels-last tensor."""
    return compute_output(bind_aggregation(args), (input, offset, mask))


def dcnv3_backward(input: Tensor, offset: Tensor, mask: Tensor, *args: Any) -> list[Tensor]:
    """Return the gradients of `input`, `offset` and `mask`. `args[11]` is `grad_output`."""
    function = bind_aggregation(args[:11] + args[12:])
    return compute_gradients(function, (input, offset, mask), args[11])
