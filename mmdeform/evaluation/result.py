"""The result of one evaluation, which the console, `metrics.json` and the report all read."""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from mmengine.evaluator import BaseMetric

from .detections import EvaluatedImage
from .formatting import METRIC_NAMES, Table, format_metric, format_table, format_title

_METRICS_WITHOUT_COLUMN = "pascal_voc/mAP", "pascal_voc/mAP_11_points", "seg/pixel_accuracy"


class DetectionDetails(NamedTuple):
    classes: Sequence[str]
    images: list[EvaluatedImage]


class EvaluatedMask(NamedTuple):
    """The downscaled label maps of one image."""

    error_rate: float  # Fraction of misclassified pixels, at full resolution.
    source: dict[str, object]  # The argument of `read_sample_image`.
    ground_truth: np.ndarray
    prediction: np.ndarray


class SegmentationDetails(NamedTuple):
    classes: Sequence[str]
    confusion: np.ndarray  # [ground truth, prediction], in pixels.
    worst_masks: list[EvaluatedMask]


@dataclasses.dataclass
class EvaluationResult:
    """The metrics, tables and error details of one evaluation.

    `metrics` is the content of `metrics.json`. The other fields are set on rank 0 only.
    """

    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    tables: dict[str, Table] = dataclasses.field(default_factory=dict)  # By title.
    detection: DetectionDetails | None = None
    segmentation: SegmentationDetails | None = None

    def format_extra_metrics(self) -> str:
        """Return the main metrics that have no column in `tables`, on one line."""
        keys = [key for key in _METRICS_WITHOUT_COLUMN if key in self.metrics]
        return ", ".join(f"{METRIC_NAMES[key]} {self.metrics[key]:.3f}" for key in keys)

    def __str__(self) -> str:
        tables = [format_table(title, table) for title, table in self.tables.items()]
        lines = [*tables, self.format_extra_metrics()]
        if (threshold := self.metrics.get("score_threshold")) is not None:
            lines.append(f"Score threshold with the best F1 on the val split: {threshold}")
        return "\n".join(filter(None, lines))


def collect_result(
    metrics: Sequence[BaseMetric], values: Mapping[str, object], split: str | None
) -> EvaluationResult:
    """Return an `EvaluationResult` with the finite `values` and the `result` of all `metrics`.

    mmdet's metrics have no `result` attribute, so their values are listed in a generic table.
    """
    merged = EvaluationResult()
    for key, value in values.items():
        if isinstance(value, numbers.Real) and math.isfinite(value):
            merged.metrics[key] = float(value)
    for metric in metrics:
        if isinstance(result := getattr(metric, "result", None), EvaluationResult):
            merged.tables.update(result.tables)
            merged.detection = merged.detection or result.detection
            merged.segmentation = merged.segmentation or result.segmentation
    if not merged.tables:
        rows = [[key, format_metric(value)] for key, value in merged.metrics.items()]
        merged.tables[format_title("Metrics", split)] = [["metric", "value"], *rows]
    return merged
