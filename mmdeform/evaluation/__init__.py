"""Detection and segmentation metrics, registered in mmdet's `METRICS`."""

from .coco import COCOScores
from .segmentation import FCNMetric
from .voc import VOCScores

__all__ = ["COCOScores", "FCNMetric", "VOCScores"]
