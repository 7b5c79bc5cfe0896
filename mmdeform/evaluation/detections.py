"""The per-image data of the detection metrics, and its conversion to COCO's results format."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
from mmdet.structures.mask import encode_mask_results
from mmengine.evaluator import BaseMetric
from mmengine.structures import InstanceData

from ..datasets.image_io import get_image_source
from ..errors import UserError


class RLE(TypedDict):
    size: list[int]
    counts: str


class COCOResult(TypedDict):
    image_id: Hashable
    category_id: Hashable
    bbox: list[float]  # (x, y, width, height)
    score: float
    segmentation: NotRequired[RLE]


class GroundTruthInstance(TypedDict):
    bbox: list[float]  # (x1, y1, x2, y2)
    bbox_label: int
    ignore_flag: int
    area: float
    mask: NotRequired[RLE | list[list[float]]]


class Detections(NamedTuple):
    boxes: np.ndarray  # [n, (x1, y1, x2, y2)]
    scores: np.ndarray
    labels: np.ndarray
    masks: list[RLE] | None

    @classmethod
    def from_instances(
        cls, instances: InstanceData | dict, shape: Sequence[int] = ()
    ) -> "Detections":
        """Convert `instances` to NumPy arrays. `box_masks` require `shape`, the image's (H, W)."""
        masks = None
        if "box_masks" in instances:
            masks = [mask.to_rle(*shape) for mask in instances["box_masks"]]
        if "masks" in instances:
            encoded = encode_mask_results(instances["masks"].cpu().numpy())
            masks = [RLE(size=rle["size"], counts=rle["counts"].decode()) for rle in encoded]
        boxes, scores = (instances[key].cpu().double().numpy() for key in ("bboxes", "scores"))
        return cls(boxes, scores, instances["labels"].cpu().long().numpy(), masks)

    def to_coco(self, image_id: Hashable, category_ids: Sequence[Hashable]) -> list[COCOResult]:
        """Return one COCO result per detection. `category_ids` maps labels to category ids."""
        boxes = np.hstack([self.boxes[:, :2], self.boxes[:, 2:] - self.boxes[:, :2]]).tolist()
        results = [
            COCOResult(image_id=image_id, category_id=category_ids[label], bbox=box, score=score)
            for box, score, label in zip(boxes, self.scores.tolist(), self.labels.tolist())
        ]
        for result, mask in zip(results, self.masks or ()):
            result["segmentation"] = mask
        return results


@dataclass
class EvaluatedImage:
    id: int | str
    shape: tuple[int, int]
    ground_truth: list[GroundTruthInstance]
    detections: Detections
    category_ids: Sequence[Hashable]
    source: dict[str, object]  # The argument of `read_sample_image`.


def get_max_detections(max_objects: int) -> int:
    """Return the detection limit for images with up to `max_objects` objects.

    The limit is COCO's 100 if `max_objects <= 100`. Otherwise, it is `1.5 * max_objects`, rounded
    up to a multiple of 100.
    """
    return 100 if max_objects <= 100 else 100 * math.ceil(1.5 * max_objects / 100)


def convert_to_coco_results(images: Sequence[EvaluatedImage]) -> list[COCOResult]:
    """Return the detections of `images`, with the image and category ids of the annotation file."""
    return [
        result
        for image in images
        for result in image.detections.to_coco(image.id, image.category_ids)
    ]


class DetectionMetric(BaseMetric):
    """Base class of metrics that take the ground truth from the samples of `DetectionDataset`."""

    def process(self, data_batch: object, data_samples: Sequence[dict[str, Any]]) -> None:
        default_category_ids = range(1, len(self.dataset_meta["classes"]) + 1)
        for sample in data_samples:
            if "instances" not in sample:
                raise UserError(
                    f"{type(self).__name__} requires a DetectionDataset with test_mode=True, but "
                    "the data sample has no 'instances' key"
                )
            image = EvaluatedImage(
                sample["img_id"],
                sample["ori_shape"],
                sample["instances"],
                Detections.from_instances(sample["pred_instances"]),
                sample.get("category_ids") or default_category_ids,
                get_image_source(sample),
            )
            self.results.append(image)
