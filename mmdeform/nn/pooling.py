"""Deformable RoI pooling layers, which predict their own offsets."""

import math
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from ..ops import deform_ps_roi_pool, deform_roi_pool
from ..ops.common import IntPair, to_int_pair
from ..ops.pool import roi_align_by_bin
from .common import FactoryKwargs, StateDict, format_attributes
from .offset_predictors import OffsetConv, OffsetLinear, zero_offset_predictors

_POOLING_COST = 64  # The time to pool one channel of one bin, in multiply-adds.
_MAX_OFFSETS_PER_CHUNK = 3 << 20


def _is_tracing() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _create_mlp(sizes: list[int], **factory: Unpack[FactoryKwargs]) -> nn.Sequential:
    """Return linear layers between consecutive `sizes`. The last layer is zero-initialized."""
    layers: list[nn.Module] = []
    for in_features, out_features in zip(sizes, sizes[1:-1]):
        layers += [nn.Linear(in_features, out_features, **factory), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, OffsetLinear(sizes[-2], sizes[-1], **factory))


class RoIPoolBase(nn.Module):
    """A base class that stores the shared arguments of the two pooling operators."""

    def __init__(
        self, output_size: IntPair, spatial_scale: float, sampling_ratio: int, gamma: float
    ) -> None:
        super().__init__()
        self.output_size = tuple(to_int_pair("output_size", output_size, 1))
        self.bin_count = math.prod(self.output_size)
        self.spatial_scale, self.sampling_ratio, self.gamma = spatial_scale, sampling_ratio, gamma

    @property
    def operator_args(self) -> tuple[tuple[int, ...], float, int, float]:
        return self.output_size, self.spatial_scale, self.sampling_ratio, self.gamma

    def extra_repr(self) -> str:
        return format_attributes(self, "output_size spatial_scale sampling_ratio gamma")


class DeformRoIPool(RoIPoolBase):
    """A layer that pools each RoI, predicts bin offsets from the result, and pools with them.

    `offset_layers` is 1 in the paper and 3 in mmcv. The layer can load the weights of mmcv's
    `DeformRoIPoolPack` and, with `modulated`, `ModulatedDeformRoIPoolPack`. After loading a state
    dict that has no keys for this layer, the output equals RoIAlign's output.
    """

    mask_scale: Tensor

    def __init__(
        self,
        channels: int,
        offset_layers: int = 1,
        hidden_channels: int = 1024,
        modulated: bool = False,
        *,
        output_size: IntPair = 7,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        gamma: float = 0.1,
        **factory: Unpack[FactoryKwargs],
    ) -> None:
        super().__init__(output_size, spatial_scale, sampling_ratio, gamma)
        sizes = [channels * self.bin_count, *[hidden_channels] * (offset_layers - 1)]
        self.offset_fc = _create_mlp([*sizes, 2 * self.bin_count], **factory)
        self.mask_fc = _create_mlp([*sizes[:2], self.bin_count], **factory) if modulated else None
        self.register_buffer("mask_scale", torch.ones((), **factory) if modulated else None)

    def reset_parameters(self) -> None:
        """Zero the offset and mask predictors, and set `mask_scale` to 1."""
        zero_offset_predictors(self)
        if self.mask_fc is not None:
            nn.init.ones_(self.mask_scale)

    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        """Pool `rois` [RoIs, 5] from the NCHW `features` into [RoIs, channels, *output_size]."""
        aligned = deform_roi_pool(features, rois, None, *self.operator_args).flatten(1)
        offset = self.offset_fc(aligned).unflatten(1, (2, *self.output_size))
        pooled = deform_roi_pool(features, rois, offset, *self.operator_args)
        if self.mask_fc is None:
            return pooled
        mask = self.mask_scale * self.mask_fc(aligned).sigmoid()
        return pooled * mask.unflatten(1, (1, *self.output_size))

    def _load_from_state_dict(self, state: StateDict, prefix: str, *args: Any) -> None:
        is_roi_align = not any(key.startswith(prefix) for key in state)
        if is_roi_align:
            zero_offset_predictors(self)
            state.update(self.named_parameters(prefix.rstrip(".")))
        if self.mask_fc is not None:
            scale = self.mask_scale.new_tensor(2 if is_roi_align else 1)
            state.setdefault(f"{prefix}mask_scale", scale)
        super()._load_from_state_dict(state, prefix, *args)


class PSRoIPool(RoIPoolBase):
    """A layer that computes score maps with a 1×1 convolution, and pools them by bin position.

    There are `outputs` score maps per bin. If `offset_groups` is positive, `conv_offset` computes
    offset maps, from which the bin offsets are pooled. Loading the state dict of a layer without
    offsets sets `conv_offset` to zero.
    """

    def __init__(
        self,
        channels: int,
        outputs: int,
        offset_groups: int,
        *,
        output_size: IntPair = 7,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        gamma: float = 0.1,
        **factory: Unpack[FactoryKwargs],
    ) -> None:
        super().__init__(output_size, spatial_scale, sampling_ratio, gamma)
        self.conv = nn.Conv2d(channels, outputs * self.bin_count, 1, **factory)
        self.offsets_per_roi = 2 * offset_groups * self.bin_count
        self.conv_offset = (
            OffsetConv(channels, self.offsets_per_roi, 1, **factory) if offset_groups else None
        )

    @property
    def rois_per_chunk(self) -> int:
        """Return how many RoIs to pool at once in inference, to bound the memory of the offsets."""
        return max(1, _MAX_OFFSETS_PER_CHUNK // max(1, self.offsets_per_roi))

    def predict_offsets(self, features: Tensor, rois: Tensor) -> Tensor | None:
        """Return the bin offsets of `rois`, [RoIs, 2·offset_groups, *output_size].

        Return None if `offset_groups` is 0.
        """
        if self.conv_offset is None:
            return None
        if not self._should_pool_first(features, rois):
            return deform_ps_roi_pool(self.conv_offset(features), rois, None, *self.operator_args)
        # Pooling without offsets is linear, so each bin's filters can be applied after pooling.
        weight, bias = self.conv_offset.parameters()
        arguments = self.operator_args[:3]
        pooled = roi_align_by_bin(features, rois, *arguments)
        coverage = roi_align_by_bin(torch.ones_like(features[:, :1]), rois, *arguments)
        filters = weight.view(-1, self.bin_count, pooled.shape[2]).transpose(0, 1)
        products = filters @ pooled.permute(1, 2, 0)  # [bins, offset channels, R]
        bin_biases = bias.view(-1, self.bin_count).T[:, :, None].to(products.dtype)
        offset = products.baddbmm_(bin_biases, coverage.permute(1, 2, 0).to(products.dtype))
        return offset.permute(2, 1, 0).unflatten(2, self.output_size)

    def _should_pool_first(self, features: Tensor, rois: Tensor) -> bool:
        """Return whether pooling `rois` before `conv_offset` is cheaper than the reverse order."""
        if _is_tracing():  # The graph must not depend on the input size.
            return False
        outputs, pixel_count = self.offsets_per_roi // self.bin_count, features[:, 0].numel()
        return 0 < len(rois) * (outputs + _POOLING_COST) < pixel_count * outputs

    def forward(self, features: Tensor, rois: Tensor, score_maps: Tensor | None = None) -> Tensor:
        """Pool `rois` into [RoIs, outputs, *output_size].

        `score_maps` defaults to `self.conv(features)`.
        """
        score_maps = self.conv(features) if score_maps is None else score_maps
        # With autograd, every chunk would allocate a full-size gradient of `score_maps`.
        is_chunked = not (torch.is_grad_enabled() or _is_tracing())
        pooled = []
        for chunk in rois.split(self.rois_per_chunk) if is_chunked else [rois]:
            offset = self.predict_offsets(features, chunk)
            pooled.append(deform_ps_roi_pool(score_maps, chunk, offset, *self.operator_args))
        return pooled[0] if len(pooled) == 1 else torch.cat(pooled)

    def _load_from_state_dict(self, state: StateDict, prefix: str, *args: Any) -> None:
        name = f"{prefix}conv_offset"
        is_baseline = f"{prefix}conv.weight" in state and f"{name}.weight" not in state
        if self.conv_offset is not None and is_baseline:
            self.conv_offset.reset_parameters()
            state.update(self.conv_offset.named_parameters(name))
        super()._load_from_state_dict(state, prefix, *args)
