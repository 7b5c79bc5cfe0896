"""Detection errors at IoU 0.5: the best F1 threshold, the confusion matrix and the worst images."""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

import hotcoco
import numpy as np
from mmdet.evaluation.functional import bbox_overlaps

from .coco import run_coco_evaluation
from .detections import EvaluatedImage

_IOU_THRESHOLD, _WORST_IMAGE_COUNT, _CURVE_POINT_COUNT = 0.5, 6, 100


class OperatingPoint(NamedTuple):
    threshold: float
    f1: float
    precision: float
    recall: float


class LabeledBox(NamedTuple):
    corners: list[float]
    label: int
    score: float | None = None  # None for ground truth.


class ImageMatches(NamedTuple):
    """The boxes of one image by matching outcome. Ignored objects are excluded."""

    source: dict[str, object]
    matched_objects: list[LabeledBox]
    true_positives: list[LabeledBox]
    false_negatives: list[LabeledBox]
    false_positives: list[LabeledBox]

    @property
    def error_count(self) -> int:
        return len(self.false_negatives) + len(self.false_positives)


class DetectionErrors(NamedTuple):
    precision: np.ndarray  # [classes, 101 recall values]
    threshold_curve: np.ndarray  # [(threshold, F1, precision, recall), points]
    best: OperatingPoint
    confusion: np.ndarray  # [ground truth, prediction]. The last index is the background.
    worst_images: list[ImageMatches]


def analyze_detection_errors(images: list[EvaluatedImage], class_count: int) -> DetectionErrors:
    """Return the errors of the detections in `images`, at the score threshold with the best F1."""
    evaluation = run_coco_evaluation(images, class_count, "bbox", [_IOU_THRESHOLD])
    precision = np.asarray(evaluation.eval["precision"])[0, :, :, 0, -1].T
    scores, is_counted, gt_ids = _get_match_arrays(evaluation, images)
    curve = _compute_threshold_curve(scores[is_counted], gt_ids[is_counted] > 0, images)
    best = _select_best_point(curve)
    # Matching is greedy by score, so removing low-scoring detections changes no other match.
    matches = list(_split_matches(images, gt_ids, is_counted & (scores >= best.threshold)))
    confusion = np.zeros((class_count + 1, class_count + 1), np.int64)
    for image in matches:
        _update_confusion_matrix(confusion, image)
    worst = heapq.nlargest(_WORST_IMAGE_COUNT, matches, key=lambda image: image.error_count)
    worst = [image for image in worst if image.error_count]
    return DetectionErrors(precision, _subsample_curve(curve), best, confusion, worst)


def find_best_threshold(images: list[EvaluatedImage], class_count: int) -> float | None:
    """Return the score threshold with the best F1, or None if there is no true positive."""
    evaluation = run_coco_evaluation(images, class_count, "bbox", [_IOU_THRESHOLD])
    scores, is_counted, gt_ids = _get_match_arrays(evaluation, images)
    curve = _compute_threshold_curve(scores[is_counted], gt_ids[is_counted] > 0, images)
    best = _select_best_point(curve)
    return best.threshold if best.f1 else None


def _get_match_arrays(
    evaluation: hotcoco.COCOeval, images: list[EvaluatedImage]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return three arrays with one element per detection in `images`.

    The arrays are the scores, a mask of the detections that `evaluation` counts, and the matched
    ground-truth ids (0 if unmatched).
    """
    diagnostics = evaluation.image_diagnostics(iou_thr=_IOU_THRESHOLD)
    scores = np.concatenate([image.detections.scores for image in images])
    # Detections that match an ignored object, or exceed the limit per image, have no status.
    is_counted, gt_ids = np.zeros(len(scores), bool), np.zeros(len(scores), int)
    for detection_id, status in diagnostics["dt_status"].items():
        is_counted[detection_id - 1] = True
        gt_ids[detection_id - 1] = diagnostics["dt_match"][detection_id] if status == "tp" else 0
    return scores, is_counted, gt_ids


def _select_best_point(curve: np.ndarray) -> OperatingPoint:
    """Return the best-F1 point of `curve`, with a threshold between two consecutive scores.

    A threshold equal to a score would drop that detection after a rounding error in prediction.
    """
    index = curve[1].argmax()
    score, *metrics = curve[:, index].tolist()
    next_score = curve[0, index + 1].item() if index + 1 < curve.shape[1] else 0.0
    midpoint, tolerance = (score + next_score) / 2, (score - next_score) / 4
    rounded = (round(midpoint, digit_count) for digit_count in range(3, 18))
    threshold = next((value for value in rounded if abs(value - midpoint) <= tolerance), score)
    return OperatingPoint(threshold, *metrics)


def _compute_threshold_curve(
    scores: np.ndarray, is_true_positive: np.ndarray, images: list[EvaluatedImage]
) -> np.ndarray:
    """Return the rows (threshold, F1, precision, recall), with one column per distinct score.

    The columns are sorted by descending threshold.
    """
    if not len(scores):
        return np.zeros((4, 1))
    object_count = sum(not gt["ignore_flag"] for image in images for gt in image.ground_truth)
    order = np.argsort(-scores, kind="stable")
    scores, true_positives = scores[order], is_true_positive[order].cumsum()
    detection_counts = np.arange(1, len(scores) + 1)
    f1 = 2 * true_positives / (detection_counts + object_count)
    curve = np.stack([scores, f1, true_positives / detection_counts, true_positives / object_count])
    return curve[:, np.append(scores[1:] < scores[:-1], True)]


def _subsample_curve(curve: np.ndarray) -> np.ndarray:
    """Return the best-F1 column of `curve`, and columns evenly spaced by index and threshold."""
    by_index = np.linspace(0, curve.shape[1] - 1, _CURVE_POINT_COUNT).round().astype(int)
    by_threshold = np.searchsorted(-curve[0], -np.linspace(0, 1, _CURVE_POINT_COUNT)) - 1
    return curve[:, np.unique([*by_index, *by_threshold.clip(min=0), curve[1].argmax()])]


def _split_matches(
    images: list[EvaluatedImage], gt_ids: np.ndarray, is_kept: np.ndarray
) -> Iterator[ImageMatches]:
    """Yield the `ImageMatches` of each image in `images`.

    `gt_ids` (0 if unmatched) and `is_kept` have one entry for each detection of all `images`.
    """
    start, first_gt_id = 0, 1
    matched_gt_ids = set(gt_ids[is_kept].tolist())
    for image in images:
        matches = ImageMatches(image.source, [], [], [], [])
        boxes, scores, labels, _ = image.detections
        for index in np.flatnonzero(is_kept[start : start + len(scores)]):
            group = matches.true_positives if gt_ids[start + index] else matches.false_positives
            group.append(LabeledBox(boxes[index].tolist(), labels[index], scores[index]))
        for gt_id, instance in enumerate(image.ground_truth, first_gt_id):
            group = matches.matched_objects if gt_id in matched_gt_ids else matches.false_negatives
            if not instance["ignore_flag"]:
                group.append(LabeledBox(instance["bbox"], instance["bbox_label"]))
        start, first_gt_id = start + len(scores), first_gt_id + len(image.ground_truth)
        yield matches


def _update_confusion_matrix(confusion: np.ndarray, image: ImageMatches) -> None:
    """Add the boxes of `image` to `confusion`, whose diagonal counts exactly the true positives.

    Only false positives and false negatives are matched across classes, greedily by score.
    """
    for box in image.true_positives:
        confusion[box.label, box.label] += 1
    detections = sorted(image.false_positives, key=lambda box: -(box.score or 0))
    corners = [[box.corners for box in boxes] for boxes in (detections, image.false_negatives)]
    ious = bbox_overlaps(*(np.reshape(boxes, (-1, 4)) for boxes in corners))
    gt_labels = np.array([box.label for box in image.false_negatives], int)
    is_unmatched = np.ones(len(gt_labels), bool)
    for detection, iou in zip(detections, ious):
        iou = np.where(is_unmatched & (gt_labels != detection.label), iou, 0)
        if iou.max(initial=0) >= _IOU_THRESHOLD:
            is_unmatched[iou.argmax()] = False
            confusion[gt_labels[iou.argmax()], detection.label] += 1
        else:
            confusion[-1, detection.label] += 1
    np.add.at(confusion[:, -1], gt_labels[is_unmatched], 1)
