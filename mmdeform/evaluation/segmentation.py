"""FCN's four metrics (Long et al. 2015, section 5), computed from one confusion matrix."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from mmdet.registry import METRICS
from mmengine.dist import all_gather_object, get_dist_info, is_main_process
from mmengine.evaluator import BaseMetric
from mmengine.logging import print_log

from ..constants import IGNORE_INDEX
from ..datasets.image_io import get_image_source
from ..datasets.masks import read_labels
from ..errors import DataError
from .formatting import format_metric, format_table, format_title
from .result import EvaluatedMask, EvaluationResult, SegmentationDetails

_WORST_MASK_COUNT, _MAX_MASK_SIZE = 3, 480


def _select_worst_masks(masks: list[EvaluatedMask]) -> list[EvaluatedMask]:
    """Return the `masks` with the highest nonzero error rates, at most one per image."""
    by_path = {mask.source.get("img_path"): mask for mask in masks if mask.error_rate}
    return sorted(by_path.values(), key=lambda mask: -mask.error_rate)[:_WORST_MASK_COUNT]


def _compute_confusion_matrix(
    ground_truth: np.ndarray, prediction: np.ndarray, class_count: int
) -> np.ndarray:
    """Return the matrix whose entry [i, j] counts the pixels of class `i` predicted as `j`."""
    is_valid = ground_truth != IGNORE_INDEX
    indices = ground_truth[is_valid].astype(np.int64) * class_count + prediction[is_valid]
    return np.bincount(indices, minlength=class_count**2).reshape(class_count, class_count)


@METRICS.register_module()
class FCNMetric(BaseMetric):
    """A metric that reports pixel accuracy, mean accuracy, mean IU and frequency-weighted IU.

    Pixel counts are summed over the dataset. Undefined (0/0) class values are excluded from the
    means. `split` is the split name in the table's title.
    """

    default_prefix = "seg"

    def __init__(self, split: str | None = None, **kwargs: str | None) -> None:
        super().__init__(**kwargs)
        self.split = split
        self.result = EvaluationResult()
        self._reset_state()

    def _reset_state(self) -> None:
        # The last image is counted separately, because it may be the sampler's padding.
        self._confusion: np.ndarray | int = 0
        self._last_confusion: np.ndarray | int = 0
        self._image_count = 0
        self._worst_masks: list[EvaluatedMask] = []

    @property
    def classes(self) -> Sequence[str]:
        return self.dataset_meta.get("seg_classes") or self.dataset_meta["classes"]

    def process(self, data_batch: object, data_samples: Sequence[dict[str, Any]]) -> None:
        for sample in data_samples:
            prediction = sample["pred_sem_seg"]["sem_seg"][0].cpu().numpy()
            if "label_map" in sample:
                ground_truth = read_labels(sample)
            else:  # A third-party dataset, whose pipeline loaded the mask.
                ground_truth = sample["gt_sem_seg"]["sem_seg"][0].cpu().numpy()
            confusion = _compute_confusion_matrix(ground_truth, prediction, len(self.classes))
            self._confusion += self._last_confusion
            self._last_confusion = confusion
            self._image_count += 1
            error_rate = (confusion.sum() - confusion.trace()) / max(1, confusion.sum())
            step = math.ceil(max(ground_truth.shape) / _MAX_MASK_SIZE)
            label_maps = (x[::step, ::step].astype(np.uint8) for x in (ground_truth, prediction))
            mask = EvaluatedMask(error_rate, get_image_source(sample), *label_maps)
            self._worst_masks = _select_worst_masks([*self._worst_masks, mask])

    def evaluate(self, size: int) -> dict[str, float]:
        rank, world_size = get_dist_info()
        # The distributed sampler pads the dataset to a multiple of `world_size`.
        is_padding = world_size > 1 and (self._image_count - 1) * world_size + rank >= size
        counts = all_gather_object(self._confusion + (0 if is_padding else self._last_confusion))
        confusion = sum(counts, np.zeros((len(self.classes),) * 2, int))
        worst_masks = _select_worst_masks(sum(all_gather_object(self._worst_masks), []))
        self._reset_state()
        details = SegmentationDetails(self.classes, confusion, worst_masks)
        self.result = EvaluationResult(segmentation=details)
        self.result.metrics = self.compute_metrics([confusion])
        return {f"{self.prefix}/{key}": value for key, value in self.result.metrics.items()}

    def compute_metrics(self, results: list[np.ndarray]) -> dict[str, float]:
        confusion = np.sum(results, 0)
        true_positives, pixel_counts = np.diag(confusion), confusion.sum(1)
        if not (total := pixel_counts.sum()):
            raise DataError(f"Cannot evaluate: every pixel has the ignored value {IGNORE_INDEX}")
        with np.errstate(invalid="ignore"):
            accuracy = true_positives / pixel_counts
            iu = true_positives / (pixel_counts + confusion.sum(0) - true_positives)
        metrics = dict(
            mean_iu=np.nanmean(iu),
            pixel_accuracy=true_positives.sum() / total,
            mean_accuracy=np.nanmean(accuracy),
            frequency_weighted_iu=np.nansum(pixel_counts * iu) / total,
        )
        rows = [("(mean)", metrics["mean_iu"], metrics["mean_accuracy"], 1)]
        rows += zip(self.classes, iu, accuracy, pixel_counts / total)
        table = [["class", "IU", "accuracy", "fraction of pixels"]]
        table += [[name, *map(format_metric, values)] for name, *values in rows]
        title = format_title("Segmentation metrics", self.split)
        self.result.tables[title] = table
        if is_main_process():
            print_log(format_table(title, table), "current")
        metrics.update({f"iu/{name}": value for name, value in zip(self.classes, iu) if value >= 0})
        return {key: float(value) for key, value in metrics.items()}
