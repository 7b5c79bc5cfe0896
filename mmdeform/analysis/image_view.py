"""Sampling points, effective receptive fields and deformed bins of a model on one image.

Coordinates are (y, x) pixels of the network input, after resizing. A cell is one (row, column)
position of a feature map.
"""

import difflib
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from mmdet.models import BaseDetector
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor, nn

from ..tracing import ReceptiveField, receptive_fields
from ..tracing.model_state import preserve_model_state, run_dense_forward
from ..tracing.tracer import collect_tensors
from .layer_adapters import AttentionAdapter, create_adapters
from .offset_recorder import filter_samplings, record_samplings
from .sampling import AttentionSampling, ConvSampling, PoolSampling, Sampling
from .score_gradients import enable_score_gradients

FieldCache = dict[torch.Size, dict[str, ReceptiveField]]  # By input shape.
_MAX_CACHED_SHAPES = 4


class EffectiveField(NamedTuple):
    heat: Tensor  # [H, W]: the gradient norm per pixel. It sums to 1, or is 0 everywhere.

    @classmethod
    def from_gradient(cls, value: Tensor, image: Tensor) -> "EffectiveField":
        """Return the field computed from the gradient of `value` with respect to `image`."""
        heat = torch.autograd.grad(value, image)[0][0].float().square().sum(0).sqrt().cpu()
        return cls(heat / heat.sum().clamp(min=1e-30))

    @property
    def areas(self) -> dict[int, int]:
        """The minimum pixel counts that contain 50, 90 and 99% of `heat`, by percentage."""
        sums = self.heat.flatten().double().sort(descending=True).values.cumsum(0)
        return {p: int((sums < p / 100 * sums[-1]).sum()) + bool(sums[-1]) for p in (50, 90, 99)}


class _StopForward(Exception):
    """An exception that ends a forward pass early. `args[0]` is the captured feature vector."""


class TapTable(NamedTuple):
    """The taps (kernel positions) of each output cell of a deformable convolution."""

    displacement: Tensor  # [Ho, Wo, G, taps, (y, x)]: input pixels from the cell's center.
    weight: Tensor  # [Ho, Wo, G, taps]: the filter norm at the tap, multiplied by the mask.


def _compute_filter_norms(layer: nn.Module, offset_groups: int) -> Tensor:
    """Return the filter norms of `layer` as [offset_groups, taps], or 1 if it has no `weight`."""
    if (weight := getattr(layer, "weight", None)) is None:
        return torch.ones(())
    squares = weight.detach().float().cpu().square().unflatten(0, (layer.groups, -1)).sum(1)
    return squares.flatten(0, 1).flatten(1).unflatten(0, (offset_groups, -1)).sum(1).sqrt()


class ImageView:
    """The receptive field measurements of `model` on `image`, a [C, H, W] input tensor.

    `sample` contains the image metadata that a detector requires. If a layer has several outputs or
    calls, the first output of the first call is measured.
    """

    def __init__(
        self, model: nn.Module, image: Tensor, sample: DetDataSample | None = None
    ) -> None:
        self.model: BaseDetector = model
        self.image, size = image.detach()[None], tuple(image.shape[1:])
        meta = dict(img_shape=size, ori_shape=size, pad_shape=size, batch_input_shape=size)
        self.sample = sample or DetDataSample(metainfo=dict(meta, scale_factor=(1.0, 1.0)))
        self.image_size: tuple[int, int] = self.sample.img_shape[:2]  # Without padding.

    @classmethod
    def from_packed(cls, model: BaseDetector, packed: Mapping[str, object]) -> "ImageView":
        """Create a view from `packed`, the output of an mmdet test pipeline for one image."""
        batch = model.data_preprocessor({key: [value] for key, value in packed.items()}, False)
        return cls(model, batch["inputs"][0], batch["data_samples"][0])

    def get_ground_truth(self) -> tuple[Tensor, Tensor]:
        """Return the boxes as [n, (x1, y1, x2, y2)], and their areas in the original image."""
        if "instances" in self.sample:
            corners = [gt["bbox"] for gt in self.sample.instances if not gt["ignore_flag"]]
            boxes = torch.tensor(corners).view(-1, 4)
        else:  # mmdet's test pipelines load boxes after resizing, so these are unscaled too.
            boxes = self.sample.get("gt_instances", {}).get("bboxes", torch.zeros(0, 4)).cpu()
        scale = torch.tensor(self.sample.get("scale_factor", (1.0, 1.0))).repeat(2)
        return (boxes * scale).float(), (boxes[:, 2:] - boxes[:, :2]).prod(1).float()

    @functools.cached_property
    def fields(self) -> dict[str, ReceptiveField]:
        return receptive_fields(self.model, self.image.shape)

    def use_field_cache(self, cache: FieldCache) -> None:
        """Load `fields` from `cache` by input shape. On a cache miss, store `fields` there."""
        self.fields = cache[self.image.shape] = cache.get(self.image.shape) or self.fields
        if len(cache) > _MAX_CACHED_SHAPES:
            del cache[next(iter(cache))]

    @functools.cached_property
    def maps(self) -> dict[str, ReceptiveField]:
        """The theoretical field of each layer that outputs a feature map."""
        first_parts = {name: field.parts[0] for name, field in self.fields.items() if field.parts}
        return {name: field for name, field in first_parts.items() if field.is_feature_map}

    def field(self, layer: str, cell: tuple[int, int] = (0, 0)) -> ReceptiveField:
        """Return the theoretical field of `layer`, after validating `layer` and `cell`."""
        if layer not in self.maps:
            names = difflib.get_close_matches(layer, self.maps, 3, 0.3) or [self.main_layer]
            raise ValueError(
                f"layer={layer!r} does not output a feature map with a known receptive field. "
                f"Closest names: {', '.join(names)}"
            )
        row_count, column_count = self.maps[layer].shape[2:]
        if not (0 <= cell[0] < row_count and 0 <= cell[1] < column_count):
            raise ValueError(
                f"cell={cell} is out of range for the {row_count}×{column_count} output of "
                f"{layer}. To convert a pixel to a cell, use field(layer).cell_at(y, x)"
            )
        return self.maps[layer]

    def _record_call[T](
        self, function: Callable[..., T], *args: object
    ) -> tuple[T, dict[str, Sampling]]:
        """Return the result of `function(*args)` without gradients, and the recorded samplings."""
        model = self.model
        with preserve_model_state(model), torch.no_grad(), record_samplings(model) as samplings:
            return function(*args), samplings

    @functools.cached_property
    def _dense_forward_result(self) -> tuple[Tensor | tuple[Tensor, ...], dict[str, Sampling]]:
        return self._record_call(run_dense_forward, self.model, self.image)

    @functools.cached_property
    def samplings(self) -> dict[str, ConvSampling]:
        return filter_samplings(self._dense_forward_result[1], ConvSampling)

    @property
    def deformable_layers(self) -> list[str]:
        """The names of the deformable convolutions, in execution order."""
        return [name for name in self.samplings if name in self.maps]

    @property
    def main_layer(self) -> str:
        """The name of the layer that is analyzed by default.

        This is the last deformable convolution. In a model without deformable convolutions, it is
        the last layer in `maps`. Layers in the backbone have precedence.
        """
        layers = self.deformable_layers or list(self.maps)
        return ([name for name in layers if name.startswith("backbone.")] or layers)[-1]

    def get_layer_chain(self, layer: str, depth: int = 3) -> list[str]:
        """Return the last `depth` deformable convolutions up to `layer`, in reverse order."""
        chain: list[str] = []
        while len(chain) < depth:
            ancestors = set(self.field(layer).deformable_layers) - set(chain)
            if not (names := [name for name in self.deformable_layers if name in ancestors]):
                break
            chain.append(layer := names[-1])
        return chain

    def compute_taps(self, layer: str) -> TapTable:
        """Return the displacement and weight of each tap of the deformable convolution `layer`."""
        sampling = self.samplings[layer]
        undeformed = sampling._replace(offset=torch.zeros_like(sampling.offset))
        centers = undeformed.compute_positions().mean(4, keepdim=True)
        input_stride = torch.tensor(self.field(layer).stride) / torch.tensor(sampling.stride)
        displacement = (sampling.compute_positions() - centers)[0].cpu() * input_stride
        norms = _compute_filter_norms(self.model.get_submodule(layer), displacement.shape[2])
        weight = norms * sampling.compute_valid_mask()[0].cpu()
        if sampling.mask is not None:
            weight = weight * sampling.mask[0].permute(1, 2, 0).reshape(weight.shape).cpu()
        return TapTable(displacement, weight)

    def sampling_points(
        self, layer: str, cell: tuple[int, int], depth: int = 3
    ) -> tuple[Tensor, Tensor]:
        """Trace the taps of `cell` in `layer` back through `depth` deformable convolutions.

        Return the points [point count, 2] and their weights, which sum to 1. Each offset group is
        traced separately, so three 3×3 layers give 9³ points per group. Each point is expanded with
        the taps of the nearest cell.
        """
        center = self.field(layer, cell).get_cell_centers(torch.tensor(cell))
        tables = {name: self.compute_taps(name) for name in self.get_layer_chain(layer, depth)}
        group_count = max((table.weight.shape[2] for table in tables.values()), default=1)
        groups = torch.arange(group_count)[:, None]
        points, weights = center.expand(group_count, 1, 2), torch.ones(group_count, 1)
        for name, table in tables.items():
            rows, columns = self.field(name).find_nearest_cells(points).unbind(2)
            index = rows, columns, groups % table.weight.shape[2]
            points = (points[:, :, None] + table.displacement[index]).flatten(1, 2)
            weights = (weights[:, :, None] * table.weight[index]).flatten(1)
        return points.flatten(0, 1), weights.flatten() / weights.sum().clamp(min=1e-30)

    def effective_field(self, layer: str, cell: tuple[int, int]) -> EffectiveField:
        """Return the input gradient of the norm of the feature vector of `layer` at `cell`."""
        self.field(layer, cell)
        image = self.image.clone().requires_grad_()

        def capture_features(module: nn.Module, args: object, output: object) -> None:
            raise _StopForward(collect_tensors(output)[0][0, :, cell[0], cell[1]])

        with preserve_model_state(self.model), torch.enable_grad():
            try:
                with self.model.get_submodule(layer).register_forward_hook(capture_features):
                    output = run_dense_forward(self.model, image)
                capture_features(self.model, (), output)  # A detector's `forward` is not called.
            except _StopForward as stop:
                (features,) = stop.args
            return EffectiveField.from_gradient(features.norm(), image)

    def _detect_objects(self, image: Tensor) -> InstanceData:
        (result,) = self.model.predict(image, [self.sample.clone()], rescale=False)
        return result.get("pred_instances")

    @functools.cached_property
    def detections(self) -> InstanceData:
        """The detections in pixels of the network input, or None if `model` is a segmentor."""
        with preserve_model_state(self.model), torch.no_grad():
            return self._detect_objects(self.image)

    @functools.cached_property
    def attentions(self) -> dict[str, AttentionSampling]:
        """The samplings of a detector's deformable attention layers, in execution order."""
        if not any(isinstance(a, AttentionAdapter) for a in create_adapters(self.model).values()):
            return {}
        _, samplings = self._record_call(self._detect_objects, self.image)
        return filter_samplings(samplings, AttentionSampling)

    def attention_points(self, layer: str, y: float, x: float) -> tuple[Tensor, Tensor, Tensor]:
        """Return the reference point, sampling points and weights of one query of `layer`.

        The selected query has the reference point nearest to pixel (`y`, `x`).
        """
        sampling, size = self.attentions[layer], torch.tensor(self.image.shape[2:])
        references = sampling.reference[0, :, 0, 0, 0].cpu().flip(1) * size - 0.5
        query = int((references - torch.tensor([y, x])).norm(dim=1).argmin())
        points = sampling.compute_locations()[0, query].cpu().flatten(0, 2).flip(1) * size - 0.5
        weights = sampling.weights[0, query].cpu().flatten()
        return references[query], points, weights / weights.sum()

    def detection_field(self, index: int) -> EffectiveField:
        """Return the input gradient of the score of `detections[index]`."""
        image = self.image.clone().requires_grad_()
        with preserve_model_state(self.model), torch.enable_grad():
            with enable_score_gradients(self.model):
                score = self._detect_objects(image).scores[index]
            return EffectiveField.from_gradient(score, image)

    def moved_bins(self, index: int) -> dict[str, PoolSampling]:
        """Return the sampling of each deformable pooling layer for `detections[index]`, by name."""
        if (head := getattr(self.model, "roi_head", None)) is None:
            return {}
        stage = [0] if hasattr(head, "num_stages") else []
        rois = nn.functional.pad(self.detections.bboxes[index], (1, 0))[None]
        _, samplings = self._record_call(
            head._bbox_forward, *stage, self._dense_forward_result[0], rois
        )
        label, pools = int(self.detections.labels[index]), filter_samplings(samplings, PoolSampling)
        for name, pool in pools.items():
            if pool.offset.shape[1] > 2:  # Class-specific offsets.
                pools[name] = pool._replace(offset=pool.offset[:, 2 * label : 2 * label + 2])
        return pools

    def score_maps(self, label: int) -> Tensor | None:
        """Return the score maps of class `label`, or None if `model` is not R-FCN.

        The shape is [bin rows, bin columns, H, W].
        """
        pool = dict(self.model.named_modules()).get("roi_head.bbox_head.cls_pool")
        if pool is None:
            return None
        with torch.no_grad():
            score_maps = pool.conv(self._dense_forward_result[0][0])[0]
        return score_maps.unflatten(0, (-1, *pool.output_size))[label].cpu()
