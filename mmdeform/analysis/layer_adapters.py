"""Adapters that read the sampling positions of deformable layers, and zero their offsets."""

import abc
import math
from collections.abc import Mapping

import torch
import torchvision
from mmcv import ops
from torch import Tensor, nn

from ..nn import DeformRoIPool, MultiScaleDeformableAttention, PSRoIPool
from ..nn.aggregation import Aggregation
from .sampling import AttentionSampling, ConvSampling, PoolSampling, Sampling, Size

Inputs = Mapping[str, Tensor]  # The tensor arguments of `forward`, in the order of its signature.


class LayerAdapter[Layer: nn.Module](abc.ABC):
    def __init__(self, layer: Layer) -> None:
        self.layer = layer

    @property
    def offset_predictor(self) -> nn.Module | None:
        """The submodule whose output is passed to `compute_sampling` as `predicted`."""
        return None

    @abc.abstractmethod
    def compute_sampling(self, inputs: Inputs, predicted: Tensor | None) -> Sampling:
        """Return the sampling positions for `inputs` and the `predicted` offsets."""

    def disable_offsets(self) -> None:
        """Zero the offsets in all later calls. By default, zero the layer's `offset` argument."""
        self.layer.register_forward_pre_hook(_zero_offset_argument, with_kwargs=True)


def _zero_offset_argument(
    layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]
) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
    if "offset" in kwargs:
        return args, dict(kwargs, offset=0 * kwargs["offset"])
    return (args[0], 0 * args[1], *args[2:]), kwargs


def _get_spatial_size(features: Tensor) -> Size:
    return features.shape[2], features.shape[3]


def _get_geometry(layer: nn.Module) -> list[Size]:
    return [getattr(layer, name) for name in ("kernel_size", "stride", "padding", "dilation")]


class ConvAdapter(LayerAdapter[ops.DeformConv2d]):
    """An adapter for a deformable convolution with a `conv_offset` layer or an offset argument."""

    @property
    def offset_predictor(self) -> nn.Module | None:
        return getattr(self.layer, "conv_offset", None)

    @property
    def _offset_channels(self) -> int:
        return 2 * self.layer.deform_groups * math.prod(self.layer.kernel_size)

    def compute_sampling(self, inputs: Inputs, predicted: Tensor | None) -> ConvSampling:
        input, *operands = inputs.values()
        if predicted is None:
            offset, mask = operands[0], operands[1] if len(operands) > 1 else None
        else:
            offset, logits = predicted.tensor_split([self._offset_channels], 1)
            mask = logits.float().sigmoid() if logits.numel() else None
        geometry = _get_geometry(self.layer)
        return ConvSampling(_get_spatial_size(input), offset.float(), mask, *geometry)

    def disable_offsets(self) -> None:
        if self.offset_predictor is None:
            return super().disable_offsets()
        self.offset_predictor.register_forward_hook(self._zero_offset_channels)

    def _zero_offset_channels(self, predictor: nn.Module, args: object, output: Tensor) -> Tensor:
        offset, mask_logits = output.tensor_split([self._offset_channels], 1)
        return torch.cat([0 * offset, mask_logits], 1)


class AggregationAdapter(LayerAdapter[Aggregation]):
    """An adapter that converts DCNv3 and DCNv4 offsets to the layout of `ConvSampling`."""

    def compute_sampling(self, inputs: Inputs, predicted: Tensor | None) -> ConvSampling:
        size = self.layer.kernel_size[0]
        # These layers order their taps by column, and store offsets as (dx, dy).
        offset = inputs["offset"].float().unflatten(3, (-1, size, size, 2)).transpose(4, 5).flip(6)
        mask = inputs["mask"].float().unflatten(3, (-1, size, size)).transpose(4, 5).abs()
        steps = (torch.arange(size, device=offset.device) - size // 2) * self.layer.dilation[0]
        grid = torch.cartesian_prod(steps, steps).view(size, size, 2)
        offset = self.layer.offset_scale * (grid + offset) - grid
        offset, mask = (tensor.flatten(3).permute(0, 3, 1, 2) for tensor in (offset, mask))
        geometry = _get_geometry(self.layer)
        return ConvSampling(_get_spatial_size(inputs["input"]), offset, mask, *geometry)


class RoIPoolAdapter(LayerAdapter[DeformRoIPool]):
    """An adapter for deformable RoI pooling."""

    @property
    def offset_predictor(self) -> nn.Module:
        return self.layer.offset_fc

    def compute_sampling(self, inputs: Inputs, predicted: Tensor | None) -> PoolSampling:
        assert predicted is not None
        layer, (features, rois, *_) = self.layer, inputs.values()
        offset = predicted.float().reshape(len(rois), -1, *layer.output_size)
        size = _get_spatial_size(features)
        return PoolSampling(size, rois.float(), offset, layer.spatial_scale, layer.gamma)

    def disable_offsets(self) -> None:
        self.layer.gamma = 0.0


class PSRoIPoolAdapter(LayerAdapter[PSRoIPool]):
    """An adapter for deformable position-sensitive pooling. It subsamples RoIs to limit memory."""

    def compute_sampling(self, inputs: Inputs, predicted: Tensor | None) -> PoolSampling:
        layer, (features, rois, *_) = self.layer, inputs.values()
        rois = rois[:: math.ceil(len(rois) / layer.rois_per_chunk)]
        offset, size = layer.predict_offsets(features, rois), _get_spatial_size(features)
        assert offset is not None
        return PoolSampling(size, rois.float(), offset.float(), layer.spatial_scale, layer.gamma)

    def disable_offsets(self) -> None:
        self.layer.gamma = 0.0


class AttentionAdapter(LayerAdapter[ops.MultiScaleDeformableAttention]):
    """An adapter for the multi-scale deformable attention of mmcv and of `mmdeform.nn`."""

    @property
    def offset_predictor(self) -> nn.Module:
        return self.layer.sampling_offsets

    def compute_sampling(self, inputs: Inputs, predicted: Tensor | None) -> AttentionSampling:
        assert predicted is not None
        layer, query = self.layer, inputs["query"] + inputs.get("query_pos", 0)
        if isinstance(layer, MultiScaleDeformableAttention):
            head_count, level_shapes = layer.n_heads, inputs["input_spatial_shapes"]
        else:
            head_count, level_shapes = layer.num_heads, inputs["spatial_shapes"]
            query = query if layer.batch_first else query.transpose(0, 1)
        batch_shape = -1, query.shape[-2]  # This adds the batch axis to unbatched inputs.
        logits = layer.attention_weights(query).float().unflatten(-1, (head_count, -1))
        level_count, point_count = len(level_shapes), logits.shape[-1] // len(level_shapes)
        offset = predicted.float().reshape(*batch_shape, head_count, level_count, point_count, 2)
        level_sizes = level_shapes.to(offset.device).flip(1)[:, None]
        reference = inputs["reference_points"].float()[..., None, :, None, :]
        reference = reference if reference.dim() == 6 else reference[None]
        if reference.shape[-1] == 4:  # Offsets are relative to the size of a reference box.
            offset = offset / point_count * reference[..., 2:] / 2 * level_sizes
        weights = logits.softmax(-1).view(offset.shape[:5])
        return AttentionSampling(reference[..., :2], offset, level_sizes, weights)

    def disable_offsets(self) -> None:
        self.offset_predictor.register_forward_hook(lambda module, args, output: 0 * output)


_ADAPTERS: dict[type[LayerAdapter], tuple[type, ...]] = {
    ConvAdapter: (ops.DeformConv2d, ops.ModulatedDeformConv2d, torchvision.ops.DeformConv2d),
    AggregationAdapter: (Aggregation,),
    RoIPoolAdapter: (DeformRoIPool, ops.DeformRoIPoolPack, ops.ModulatedDeformRoIPoolPack),
    PSRoIPoolAdapter: (PSRoIPool,),
    AttentionAdapter: (MultiScaleDeformableAttention, ops.MultiScaleDeformableAttention),
}


def create_adapters(model: nn.Module) -> dict[str, LayerAdapter]:
    """Return an adapter for each deformable layer of `model`, by layer name."""
    return {
        name: adapter_class(layer)
        for name, layer in model.named_modules()
        for adapter_class, layer_classes in _ADAPTERS.items()
        if isinstance(layer, layer_classes)
        and not (isinstance(layer, PSRoIPool) and layer.conv_offset is None)
    }
