"""The export code that one-stage and two-stage detectors share."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.models.detectors import BaseDetector
from mmdet.models.task_modules import BaseBBoxCoder, DeltaXYWHBBoxCoder, DistancePointBBoxCoder
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor, nn

from ...config.traversal import ConfigNode
from ...errors import UserError
from ..preprocessing import InputShape
from ..selection import INVALID_SCORE, apply_nms, gather_rows, select_top_k, uses_soft_nms
from ..soft_nms import build_soft_nms
from .base import ModelExporter, Network

_BOX_TOLERANCE, _SCORE_TOLERANCE, _MASK_TOLERANCE = 0.1, 0.001, 0.01


class Detections(NamedTuple):
    """A batch of detections, in which a negative score marks an invalid box.

    `boxes` has shape [batch size, box count, 4], in pixels of the network's input.
    """

    boxes: Tensor
    scores: Tensor
    labels: Tensor


class DetectorGraph(nn.Module, abc.ABC):
    """A module that implements mmdet's prediction without data-dependent branches, for export."""

    def __init__(self, detector: BaseDetector, shape: InputShape) -> None:
        super().__init__()
        self.detector, self.is_batched = detector, shape.batch_size is not None

    @abc.abstractmethod
    def forward(self, input: Tensor, image_size: Tensor, box_scale: Tensor) -> Sequence[Tensor]:
        """Return `boxes`, `scores` and `labels`, followed by the inputs of any postprocessing."""

    def format_outputs(
        self, detections: Detections, box_scale: Tensor, *extra_fields: Tensor
    ) -> list[Tensor]:
        """Return the boxes scaled by `box_scale`, the scores, the labels and `extra_fields`.

        With a batch axis, invalid rows are padding: label -1, and 0 in the other fields. Without a
        batch axis, invalid rows are removed.
        """
        boxes, scores, labels = detections
        fields, is_valid = [boxes * box_scale, scores, labels, *extra_fields], scores >= 0
        if not self.is_batched:
            indices = is_valid[0].nonzero()[:, 0]
            return [field[0].index_select(0, indices) for field in fields]
        return [
            field.where(is_valid[(..., *[None] * (field.dim() - 2))], -1 if field is labels else 0)
            for field in fields
        ]


class DetectorExporter[Model: BaseDetector](ModelExporter[Model]):
    prediction_unit = "detections"
    min_match_fraction = 0.95  # Rounding errors can reorder near-equal scores in NMS.

    @abc.abstractmethod
    def get_test_cfg(self, model: Model) -> ConfigNode:
        """Return the `test_cfg` of the last stage of `model`, without copying it."""

    def create_network(self, graph: DetectorGraph) -> Network:
        cfg = self.get_test_cfg(graph.detector)
        functions = [build_soft_nms(cfg["nms"], cfg["max_per_img"])] if uses_soft_nms(cfg) else []
        input_names = ["input", "image_size", "box_scale"]
        return Network(graph, input_names, ["boxes", "scores", "labels"], functions=functions)

    def match_predictions(self, expected: DetDataSample, outputs: list[np.ndarray]) -> np.ndarray:
        instances = expected.pred_instances.numpy()
        boxes, scores, labels, *masks = (output[outputs[2] >= 0] for output in outputs)
        expected_rows = np.column_stack([instances.bboxes, instances.scores, instances.labels])
        differences = np.abs(expected_rows[:, None] - np.column_stack([boxes, scores, labels]))
        is_close = (differences < [*[_BOX_TOLERANCE] * 4, _SCORE_TOLERANCE, 1]).all(2)
        for row, column in np.argwhere(is_close) if masks else ():
            expected_mask, mask = instances.masks[row], masks[0][column]
            max_difference = 1 + _MASK_TOLERANCE * np.count_nonzero(expected_mask)
            is_close[row, column] = np.count_nonzero(expected_mask != mask) <= max_difference
        return np.concatenate([is_close.any(0), is_close.any(1)])

    def remove_score_thresholds(self, model: Model) -> None:
        cfg = self.get_test_cfg(model)
        cfg["score_thr"] = 0
        if uses_soft_nms(cfg):
            cfg["nms"]["min_score"] = 1e-12


def require_inherited_methods(module: nn.Module, path: str, base: type, *names: str) -> None:
    """Raise `UserError` unless `module` inherits the methods `names` unchanged from `base`.

    The exported graph reimplements these methods. `path` is the config key of `module`.
    """
    for name in names:
        if getattr(type(module), name, None) is not getattr(base, name):
            raise UserError(
                f"ONNX export does not support {path}.type={type(module).__name__!r}, because it "
                f"does not use {base.__name__}.{name}"
            )


def validate_box_head(head: nn.Module, path: str) -> None:
    """Raise `UserError` if the scores or boxes of `head` need unsupported decoding."""
    coder_type = type(head.bbox_coder)
    if coder_type not in (DeltaXYWHBBoxCoder, DistancePointBBoxCoder):
        raise UserError(
            f"ONNX export does not support {path}.bbox_coder.type={coder_type.__name__!r}. "
            "Expected 'DeltaXYWHBBoxCoder' or 'DistancePointBBoxCoder'"
        )
    if not getattr(head.bbox_coder, "clip_border", False):
        raise UserError(f"ONNX export does not support {path}.bbox_coder.clip_border=False")
    if getattr(head.loss_cls, "custom_cls_channels", False):
        loss_type = type(head.loss_cls).__name__
        raise UserError(f"ONNX export does not support {path}.loss_cls.type={loss_type!r}")


def decode_boxes(
    coder: BaseBBoxCoder, priors: Tensor, deltas: Tensor, image_size: Tensor
) -> Tensor:
    """Decode `deltas` [batch size, box count, 4] relative to `priors`, and return the boxes.

    The boxes are clipped to `image_size` (height, width).
    """
    boxes = get_box_tensor(coder.decode(priors.flatten(0, 1), deltas.flatten(0, 1)))
    max_corner = image_size[[1, 0, 1, 0]].float()
    return torch.minimum(boxes.clamp(min=0), max_corner).reshape(deltas.shape)


def predict_dense_head(
    head: BaseDenseHead, feature_maps: Sequence[Tensor], image_size: Tensor, score_threshold: float
) -> list[Detections]:
    """Return the `nms_pre` highest-scoring (prior, class) pairs of `head` for each feature map."""
    level_outputs, count = list(zip(*head(feature_maps))), head.test_cfg.nms_pre
    level_sizes = [outputs[0].shape[2:] for outputs in level_outputs]
    level_priors = head.prior_generator.grid_priors(level_sizes, device="cpu")
    levels = []
    for (logits, deltas, *factor_logits), priors in zip(level_outputs, level_priors):
        logits = _flatten_priors(logits, head.cls_out_channels)
        scores = _compute_sigmoid(logits) if head.use_sigmoid_cls else logits.softmax(2)[..., :-1]
        scores, prior_indices, labels = _select_top_pairs(scores, count)
        is_valid = scores > score_threshold
        if factor_logits:  # The centerness of FCOS and ATSS.
            factors = gather_rows(_flatten_priors(factor_logits[0], 1), prior_indices)[..., 0]
            scores = scores * _compute_sigmoid(factors)
        deltas = gather_rows(_flatten_priors(deltas, 4), prior_indices)
        priors = get_box_tensor(priors)[prior_indices]
        boxes = decode_boxes(head.bbox_coder, priors, deltas, image_size)
        levels.append(Detections(boxes, scores.where(is_valid, INVALID_SCORE), labels))
    return levels


def _flatten_priors(output_map: Tensor, channel_count: int) -> Tensor:
    """Return `output_map` with shape [batch size, prior count, `channel_count`].

    The input shape is [batch size, priors per cell · `channel_count`, height, width].
    """
    return output_map.permute(0, 2, 3, 1).reshape(len(output_map), -1, channel_count)


def _compute_sigmoid(logits: Tensor) -> Tensor:
    # ONNX Runtime's Sigmoid is approximate, which would reorder low scores.
    return 1 / (1 + torch.exp(-logits))


def _select_top_pairs(scores: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `count` highest `scores`, their prior indices and their class labels.

    `scores` has shape [batch size, prior count, class count]. Selecting the priors first keeps the
    indices below 2²⁴, above which OpenVINO's Div is inexact.
    """
    class_count = scores.shape[2]
    max_scores, prior_indices = select_top_k(scores.amax(2), count)
    scores = gather_rows(scores, prior_indices).where(max_scores[..., None] >= 0, INVALID_SCORE)
    scores, indices = select_top_k(scores.flatten(1), count)
    return scores, prior_indices.gather(1, indices // class_count), indices % class_count


def merge_levels(levels: Sequence[Detections], min_size: float, box_scale: Tensor) -> Detections:
    """Concatenate `levels`, and invalidate the boxes whose scaled size is at most `min_size`."""
    boxes, scores, labels = (torch.cat(fields, 1) for fields in zip(*levels))
    sizes = (boxes[..., 2:] - boxes[..., :2]) * box_scale[:2]
    return Detections(boxes, scores.where(sizes.amin(2) > min_size, INVALID_SCORE), labels)


def suppress_detections(candidates: Detections, cfg: ConfigNode) -> Detections:
    """Return exactly `cfg.max_per_img` rows of `candidates`, after NMS within each label."""
    indices, scores = apply_nms(*candidates, cfg)
    boxes, labels = gather_rows(candidates.boxes, indices), candidates.labels.gather(1, indices)
    return Detections(boxes, scores, labels)
