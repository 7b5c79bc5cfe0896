"""Convert between NCHW and channels-last through shared memory, with an optional cast and bias."""

import functools
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ...common import convert_layout
from .launch import Kernel, divide_rounding_up, round_up_to_power_of_2


class _Constants(NamedTuple):
    channels: int
    to_channels_last: bool
    pixel_block: int
    channel_block: int
    warp_count: int = 4


@Kernel
def transpose_kernel(target, source, bias, pixel_count: tl.int64, C: tl.constexpr):
    CHANNEL_BLOCKS: tl.constexpr = (C.channels + C.channel_block - 1) // C.channel_block
    pixel_blocks = tl.cdiv(pixel_count, C.pixel_block).to(tl.int32)
    block = tl.program_id(0) // CHANNEL_BLOCKS
    channel = tl.program_id(0) % CHANNEL_BLOCKS * C.channel_block + tl.arange(0, C.channel_block)
    pixel = (block % pixel_blocks).to(tl.int64) * C.pixel_block + tl.arange(0, C.pixel_block)
    start = (block // pixel_blocks) * pixel_count * C.channels
    planar = start + channel[None, :] * pixel_count + pixel[:, None]
    interleaved = start + pixel[:, None] * C.channels + channel[None, :]
    valid = (pixel < pixel_count)[:, None] & (channel < C.channels)[None, :]
    values = tl.load(source + (planar if C.to_channels_last else interleaved), valid)
    if bias is not None:
        values += tl.load(bias + channel, channel < C.channels).to(tl.float32)[None, :]
    tl.store(target + (interleaved if C.to_channels_last else planar), values, valid)


@functools.cache
def _get_constants(channels: int, to_channels_last: bool, pixel_block: int) -> _Constants:
    channel_block = min(round_up_to_power_of_2(channels), 2048 // pixel_block)
    return _Constants(channels, to_channels_last, pixel_block, channel_block)


def copy_tensor(
    target: Tensor, source: Tensor, bias: Tensor | None = None, pixel_block: int = 64
) -> Tensor:
    """Write `source + bias` into `target`. Both are [N, C, H, W], and `bias` is [C]."""
    channels_last = torch.channels_last
    to_channels_last = source.is_contiguous() and target.is_contiguous(memory_format=channels_last)
    if to_channels_last or (
        target.is_contiguous() and source.is_contiguous(memory_format=channels_last)
    ):
        batch_size, channels, height, width = source.shape
        constants = _get_constants(channels, to_channels_last, pixel_block)
        blocks = divide_rounding_up(height * width, pixel_block) * divide_rounding_up(
            channels, constants.channel_block
        )
        tensors = target, source, None if bias is None else bias.contiguous()
        transpose_kernel.launch(batch_size * blocks, tensors, [height * width], constants)
        return target
    if bias is None:
        return target.copy_(source)
    return torch.add(source, bias.view(-1, 1, 1), out=target)


def to_channels_last(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return convert_layout(tensor, dtype, torch.channels_last, copy_tensor)
