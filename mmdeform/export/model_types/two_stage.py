"""Export R-FCN, Faster R-CNN and Mask R-CNN."""

from collections.abc import Sequence

import mmcv.ops
import torch
from mmdet.models.dense_heads import RPNHead
from mmdet.models.detectors import TwoStageDetector
from mmdet.models.roi_heads import BBoxHead, FCNMaskHead, SingleRoIExtractor, StandardRoIHead
from torch import Tensor, nn

from ...config.traversal import ConfigNode
from ...errors import UserError
from ...models import RefiningRoIHead, RFCNRoIHead
from ...models.roi_head import select_top_class_deltas
from ...ops import deform_roi_pool
from .. import mask_pasting
from ..preprocessing import InputShape
from ..selection import INVALID_SCORE, validate_test_cfg
from .base import Network
from .detector import (
    Detections,
    DetectorExporter,
    DetectorGraph,
    decode_boxes,
    merge_levels,
    predict_dense_head,
    require_inherited_methods,
    suppress_detections,
    validate_box_head,
)

_ROI_HEADS = StandardRoIHead, RefiningRoIHead, RFCNRoIHead
_HEAD_METHODS = "predict_by_feat", "_predict_by_feat_single"


class TwoStageExporter(DetectorExporter[TwoStageDetector]):
    model_class = TwoStageDetector

    def get_test_cfg(self, model: TwoStageDetector) -> ConfigNode:
        return model.roi_head.test_cfg

    def build_network(self, model: TwoStageDetector, shape: InputShape) -> Network:
        _validate_heads(model)
        rpn_cfg, cfg = model.rpn_head.test_cfg, self.get_test_cfg(model)
        validate_test_cfg(rpn_cfg, "model.test_cfg.rpn", has_top_k=True, allows_soft_nms=False)
        validate_test_cfg(cfg, "model.test_cfg.rcnn", has_top_k=False)
        network = self.create_network(TwoStageGraph(model, shape))
        if not model.roi_head.with_mask:
            return network
        if (threshold := cfg["mask_thr_binary"]) <= 0:
            raise UserError(
                f"ONNX export requires model.test_cfg.rcnn.mask_thr_binary > 0, got {threshold}"
            )
        return network._replace(
            output_names=[*network.output_names, *mask_pasting.INPUT_NAMES],
            postprocessing=mask_pasting.build_mask_pasting(threshold, cfg["max_per_img"], shape),
        )


def _validate_heads(model: TwoStageDetector) -> None:
    head, rpn = model.roi_head, getattr(model, "rpn_head", None)
    if type(head) not in _ROI_HEADS or not isinstance(rpn, RPNHead):
        raise UserError(
            "ONNX export requires an RPNHead and a StandardRoIHead, RefiningRoIHead or "
            f"RFCNRoIHead, got {type(rpn).__name__} and {type(head).__name__}"
        )
    unsupported = {
        "model.roi_head.shared_head": head.with_shared_head,
        "model.seg_head in a detector": hasattr(model, "seg_head"),
        "model.roi_head.bbox_head.with_reg=False": not head.bbox_head.with_reg,
    }
    if names := [name for name, is_present in unsupported.items() if is_present]:
        raise UserError(f"ONNX export does not support {', '.join(names)}")
    require_inherited_methods(model, "model", TwoStageDetector, "predict")
    require_inherited_methods(rpn, "model.rpn_head", RPNHead, *_HEAD_METHODS)
    for name, base, methods in (
        ("bbox_head", BBoxHead, _HEAD_METHODS),
        ("mask_head", FCNMaskHead, _HEAD_METHODS),
        ("bbox_roi_extractor", SingleRoIExtractor, ["forward"]),
        ("mask_roi_extractor", SingleRoIExtractor, ["forward"]),
    ):
        if (module := getattr(head, name, None)) is not None:
            require_inherited_methods(module, f"model.roi_head.{name}", base, *methods)
    validate_box_head(rpn, "model.rpn_head")
    validate_box_head(head.bbox_head, "model.roi_head.bbox_head")


class TwoStageGraph(DetectorGraph):
    def forward(self, input: Tensor, image_size: Tensor, box_scale: Tensor) -> list[Tensor]:
        head, feature_maps = self.detector.roi_head, self.detector.extract_feat(input)
        proposals = self._generate_proposals(feature_maps, image_size)
        if isinstance(head, RefiningRoIHead) and head.refines_proposals:
            proposals = self._refine_proposals(feature_maps, proposals, image_size)
        candidates = self._classify_proposals(feature_maps, proposals, image_size)
        detections = suppress_detections(candidates, head.test_cfg)
        if not head.with_mask:
            return self.format_outputs(detections, box_scale)
        probabilities = self._predict_masks(feature_maps, detections)
        *outputs, probabilities = self.format_outputs(detections, box_scale, probabilities)
        return [*outputs, outputs[0].flatten(0, -2).clone(), probabilities.flatten(0, -3)]

    def _generate_proposals(self, feature_maps: Sequence[Tensor], image_size: Tensor) -> Detections:
        rpn = self.detector.rpn_head
        # The label of a proposal is its level, because NMS is separate for each level.
        levels = [
            level._replace(labels=torch.full_like(level.labels, index))
            for index, level in enumerate(predict_dense_head(rpn, feature_maps, image_size, -1))
        ]
        candidates = merge_levels(levels, rpn.test_cfg.get("min_bbox_size", -1), torch.ones(4))
        return suppress_detections(candidates, rpn.test_cfg)

    def _run_box_head(self, feature_maps: Sequence[Tensor], boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the class logits and the box deltas for `boxes`, with one row per box."""
        head, rois = self.detector.roi_head, _convert_to_rois(boxes)
        if isinstance(head, RFCNRoIHead):
            return head.bbox_head(feature_maps[0], rois)
        return head.bbox_head(_pool_levels(head.bbox_roi_extractor, feature_maps, rois))

    def _refine_proposals(
        self, feature_maps: Sequence[Tensor], proposals: Detections, image_size: Tensor
    ) -> Detections:
        deltas = select_top_class_deltas(*self._run_box_head(feature_maps, proposals.boxes))
        coder = self.detector.roi_head.bbox_head.bbox_coder
        boxes = decode_boxes(coder, proposals.boxes, deltas.view_as(proposals.boxes), image_size)
        return proposals._replace(boxes=boxes)

    def _classify_proposals(
        self, feature_maps: Sequence[Tensor], proposals: Detections, image_size: Tensor
    ) -> Detections:
        """Return one candidate detection for each (proposal, class) pair of `proposals`."""
        head = self.detector.roi_head
        logits, deltas = self._run_box_head(feature_maps, proposals.boxes)
        shape = *proposals.scores.shape, head.bbox_head.num_classes
        scores = logits.softmax(1)[:, :-1].reshape(shape)
        is_valid = (proposals.scores[..., None] >= 0) & (scores > head.test_cfg.score_thr)
        priors, deltas = (
            rows.reshape(*shape[:2], -1, 4).expand(*shape, 4).flatten(1, 2)
            for rows in (proposals.boxes, deltas)
        )
        return Detections(
            decode_boxes(head.bbox_head.bbox_coder, priors, deltas, image_size),
            scores.where(is_valid, INVALID_SCORE).flatten(1),
            torch.arange(shape[2]).repeat(*shape[:2]),
        )

    def _predict_masks(self, feature_maps: Sequence[Tensor], detections: Detections) -> Tensor:
        """Return the mask probabilities for the label of each box in `detections`.

        The result has shape [batch size, box count, mask size, mask size].
        """
        head, rois = self.detector.roi_head, _convert_to_rois(detections.boxes)
        logits = head.mask_head(_pool_levels(head.mask_roi_extractor, feature_maps, rois))
        labels = detections.labels.flatten()
        channels = torch.zeros_like(labels) if head.mask_head.class_agnostic else labels
        selected = logits[torch.arange(len(rois)), channels]
        return selected.sigmoid().unflatten(0, detections.labels.shape)


def _convert_to_rois(boxes: Tensor) -> Tensor:
    """Convert `boxes` [batch size, box count, 4] to rows of (image index, x1, y1, x2, y2)."""
    image_indices = torch.arange(len(boxes)).float()[:, None, None].expand_as(boxes[..., :1])
    return torch.cat([image_indices, boxes], 2).flatten(0, 1)


def _pool_levels(
    extractor: SingleRoIExtractor, feature_maps: Sequence[Tensor], rois: Tensor
) -> Tensor:
    """Pool each RoI in `rois` from the level of `feature_maps` that `extractor` assigns to it."""
    levels, pooled = extractor.map_roi_levels(rois, extractor.num_inputs), rois.new_zeros(())
    for level, (layer, features) in enumerate(zip(extractor.roi_layers, feature_maps)):
        is_on_level = (levels == level)[:, None]
        # The RoIs of other levels become empty boxes, which are the cheapest to pool.
        level_pooled = _pool_rois(layer, features, rois * is_on_level)
        pooled = level_pooled.where(is_on_level[..., None, None], pooled)
    return pooled


def _pool_rois(layer: nn.Module, features: Tensor, rois: Tensor) -> Tensor:
    # The RoIAlign of a compiled mmcv cannot be traced.
    if isinstance(layer, mmcv.ops.RoIAlign) and layer.aligned and layer.pool_mode == "avg":
        options = layer.output_size, layer.spatial_scale, layer.sampling_ratio
        return deform_roi_pool(features, rois, None, *options)
    return layer(features, rois)
