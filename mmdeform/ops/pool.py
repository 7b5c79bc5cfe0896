"""Deformable RoI pooling and its position-sensitive form (Dai et al. 2017)."""

import torch
from torch import Tensor

from . import onnx
from .common import (
    IntPair,
    OperatorType,
    PoolingOptions,
    create_empty,
    to_int_pair,
    validate_tensors,
)
from .dispatch import Operator


def deform_roi_pool(
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    output_size: IntPair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    gamma: float = 0.1,
) -> Tensor:
    """Average each bin of each RoI, after shifting the bin by `gamma · offset · RoI size`.

    N is the batch size, C the channel count, R the RoI count, G the offset group count, and (kh,
    kw) is `output_size`.

    If `offset` is None, the result equals `torchvision.ops.roi_align(aligned=True)`.

    Args:
        input: [N, C, H, W].
        rois: [R, (batch index, x1, y1, x2, y2)] in image pixels. `rois` receives no gradient.
        offset: [R, 2·G, kh, kw]: group, then (dx, dy). Groups have equal channel counts.
        sampling_ratio: samples per bin on each axis; 0 selects `ceil(bin size)`.

    Returns:
        [R, C, kh, kw].
    """
    options = spatial_scale, sampling_ratio, gamma
    return _run_pooling(_roi_pool, input, rois, offset, output_size, *options)


def deform_ps_roi_pool(
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    output_size: IntPair,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    gamma: float = 0.1,
) -> Tensor:
    """Apply position-sensitive deformable RoI pooling, with the arguments of `deform_roi_pool`.

    With `output_size` (kh, kw), bin (i, j) of output channel d reads only input channel
    `(d·kh + i)·kw + j`, so `input` has kh·kw times as many channels as the result. If `offset` is
    None, the result equals `torchvision.ops.ps_roi_align`.
    """
    options = spatial_scale, sampling_ratio, gamma
    return _run_pooling(_ps_roi_pool, input, rois, offset, output_size, *options)


def roi_align_by_bin(
    input: Tensor, rois: Tensor, output_size: IntPair, spatial_scale: float, sampling_ratio: int
) -> Tensor:
    """Return the RoIAlign of `input` as [RoIs, bins, channels], the kernels' native layout."""
    options = spatial_scale, sampling_ratio, 0.0
    return _run_pooling(_channels_last_pool, input, rois, None, output_size, *options).flatten(2).mT


def _run_pooling(
    operator: Operator,
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    output_size: IntPair,
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> Tensor:
    size, position_sensitive = to_int_pair("output_size", output_size, 1), operator is _ps_roi_pool
    validate_tensors(
        input, "input", "[batch, channels, height, width]", ("offset",), rois=rois, offset=offset
    )
    if rois.dim() != 2 or rois.shape[1] != 5:
        raise ValueError(
            f"rois must be [RoIs, 5] (batch index, x1, y1, x2, y2), got {list(rois.shape)}"
        )
    channels_per_output = size[0] * size[1] if position_sensitive else 1
    if input.shape[1] % channels_per_output:
        raise ValueError(
            f"the channel count of input must be a multiple of the {size[0]}×{size[1]} bins of "
            f"output_size, got {list(input.shape)}"
        )
    if offset is not None:
        roi_count, channels = rois.shape[0], input.shape[1] // channels_per_output
        groups = max(1, offset.shape[1] // 2) if offset.dim() == 4 else 1
        if offset.shape != (roi_count, 2 * groups, *size) or channels % groups:
            raise ValueError(
                f"offset must be [{roi_count}, 2·groups, {size[0]}, {size[1]}] with groups "
                f"dividing the {channels} output channels, got {list(offset.shape)}"
            )
    options = size, spatial_scale, sampling_ratio, gamma
    if onnx.is_exporting():
        return onnx.export_pooling(
            input, rois, offset, PoolingOptions(tuple(size), *options[1:], position_sensitive)
        )
    return operator((input, rois.detach(), offset), options)


def _define_pooling(
    name: str, position_sensitive: bool, memory_format: torch.memory_format
) -> Operator:
    def create_output(
        input: Tensor,
        rois: Tensor,
        offset: Tensor | None,
        output_size: list[int],
        spatial_scale: float,
        sampling_ratio: int,
        gamma: float,
    ) -> Tensor:
        channels = input.shape[1] // (output_size[0] * output_size[1] if position_sensitive else 1)
        return create_empty((rois.shape[0], channels, *output_size), input, memory_format)

    def pack_options(*arguments: Tensor) -> tuple[PoolingOptions]:
        output_size, spatial_scale, sampling_ratio, gamma = arguments[3:]
        numbers = float(spatial_scale), int(sampling_ratio), float(gamma)
        return (PoolingOptions(tuple(output_size), *numbers, position_sensitive),)

    return Operator(name, OperatorType.POOLING, create_output, pack_options)


_roi_pool = _define_pooling("deform_roi_pool", False, torch.contiguous_format)
_ps_roi_pool = _define_pooling("deform_ps_roi_pool", True, torch.contiguous_format)
_channels_last_pool = _define_pooling("roi_pool_channels_last", False, torch.channels_last)
