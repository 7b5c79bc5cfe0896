"""The input indices that each output index reads, along one dimension of a windowed operator."""

from typing import NamedTuple

import torch
from torch import Tensor


class Window(NamedTuple):
    indices: Tensor  # [outputs, taps]. Indices out of range are padding.
    valid_mask: Tensor | None  # [outputs, taps]. None if every tap is read.
    scale: float  # Input elements per output element.


def create_sliding_window(
    output_size: int, kernel_size: int, stride: int, padding: int, dilation: int
) -> Window:
    taps = torch.arange(kernel_size) * dilation
    return Window(torch.arange(output_size)[:, None] * stride - padding + taps, None, stride)


def create_transposed_window(
    output_size: int, kernel_size: int, stride: int, padding: int, dilation: int
) -> Window:
    positions = torch.arange(output_size)[:, None] + padding - torch.arange(kernel_size) * dilation
    return Window(positions // stride, positions % stride == 0, 1 / stride)


def create_adaptive_window(output_size: int, input_size: int) -> Window:
    outputs = torch.arange(output_size)[:, None]
    start = outputs * input_size // output_size
    stop = -(-(outputs + 1) * input_size // output_size)
    indices = start + torch.arange(int((stop - start).max()))
    return Window(indices, indices < stop, input_size / output_size)


def create_nearest_window(
    output_size: int, input_size: int, scale_factor: float | None, exact: bool
) -> Window:
    """Return the window of "nearest" resizing, or of "nearest-exact" resizing if `exact`.

    Positions are computed in float32, as in PyTorch.
    """
    scale = 1 / scale_factor if scale_factor else input_size / output_size
    positions = (torch.arange(output_size)[:, None] + (0.5 if exact else 0.0)) * scale
    return Window(positions.long().clamp(max=input_size - 1), None, scale)


def create_interpolation_window(
    output_size: int, input_size: int, scale_factor: float | None, align_corners: bool, radius: int
) -> Window:
    """Return the window of bilinear (`radius=1`) or bicubic (`radius=2`) resizing."""
    outputs = torch.arange(output_size, dtype=torch.float64)[:, None]
    if align_corners:
        scale = (input_size - 1) / max(1, output_size - 1)
        positions = outputs * scale
    else:
        scale = 1 / scale_factor if scale_factor else input_size / output_size
        positions = (outputs + 0.5) * scale - 0.5
    positions = positions.round(decimals=9)
    indices = positions.floor().long() + torch.arange(1 - radius, radius + 1)
    # At an integer position, all other taps have weight 0.
    valid_mask = (positions % 1 != 0) | (indices == positions)
    return Window(indices, valid_mask, scale or input_size / output_size)
