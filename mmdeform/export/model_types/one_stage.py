"""Export RetinaNet, FCOS, ATSS, RTMDet and other detectors that use `BaseDenseHead`'s decoding."""

from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.models.detectors import SingleStageDetector
from torch import Tensor

from ...config.traversal import ConfigNode
from ..preprocessing import InputShape
from ..selection import validate_test_cfg
from .base import Network
from .detector import (
    DetectorExporter,
    DetectorGraph,
    merge_levels,
    predict_dense_head,
    require_inherited_methods,
    suppress_detections,
    validate_box_head,
)

_HEAD_METHODS = "predict", "predict_by_feat", "_predict_by_feat_single", "_bbox_post_process"


class OneStageExporter(DetectorExporter[SingleStageDetector]):
    model_class = SingleStageDetector

    def get_test_cfg(self, model: SingleStageDetector) -> ConfigNode:
        return model.bbox_head.test_cfg

    def build_network(self, model: SingleStageDetector, shape: InputShape) -> Network:
        require_inherited_methods(model, "model", SingleStageDetector, "predict")
        require_inherited_methods(model.bbox_head, "model.bbox_head", BaseDenseHead, *_HEAD_METHODS)
        validate_box_head(model.bbox_head, "model.bbox_head")
        validate_test_cfg(self.get_test_cfg(model), "model.test_cfg", has_top_k=True)
        return self.create_network(OneStageGraph(model, shape))


class OneStageGraph(DetectorGraph):
    def forward(self, input: Tensor, image_size: Tensor, box_scale: Tensor) -> list[Tensor]:
        head, feature_maps = self.detector.bbox_head, self.detector.extract_feat(input)
        cfg = head.test_cfg
        levels = predict_dense_head(head, feature_maps, image_size, cfg.get("score_thr", 0))
        candidates = merge_levels(levels, cfg.get("min_bbox_size", -1), box_scale)
        return self.format_outputs(suppress_detections(candidates, cfg), box_scale)
