"""The detection dataset: boxes in any supported format, with classes matched by name."""

from collections import Counter
from collections.abc import Hashable, Sequence

from mmdet.registry import DATASETS
from mmengine.logging import print_log

from ..errors import DataError
from .annotations import BoxAnnotations
from .base import CheckedDataset
from .box_split import BoxSplit
from .classes import add_background_class, map_names_to_labels


@DATASETS.register_module()
class DetectionDataset(CheckedDataset):
    """A dataset of images with boxes, in COCO, VOC, YOLO or labelme format.

    `ann_file` is a COCO JSON file, an image list, or a VOC, YOLO or labelme directory. The classes
    are `metainfo["classes"]`, and default to the classes in the annotations.
    """

    split: BoxSplit

    def load_data_list(self) -> list[dict]:
        split = self.split
        if not isinstance(split, BoxSplit):
            raise DataError(f"{split}: contains masks, but DetectionDataset requires boxes")
        classes, box_counts = self._validate_split(), split.count_boxes()
        labels = map_names_to_labels(box_counts, classes, self.case_sensitive_keys)
        unlisted = [
            name for name, label in zip(box_counts, labels) if box_counts[name] and label < 0
        ]
        self._reject_unlisted_classes(unlisted, classes)
        self.labels = [
            map_names_to_labels(part.classes, classes, self.case_sensitive_keys)
            for part in split.parts
        ]
        self.category_ids = [
            _get_category_ids(part, labels, len(classes))
            for part, labels in zip(split.parts, self.labels)
        ]
        seg_classes = add_background_class(classes)
        self.label_map = list(range(len(seg_classes) - len(classes), len(seg_classes)))
        self._metainfo.update(classes=classes, seg_classes=seg_classes)
        self._log_counts(sum(box_counts[name] for name in unlisted))
        return [dict(entry=entry) for entry in split.entries]

    def _log_counts(self, unlisted_box_count: int) -> None:
        images = self.split.images
        empty_image_count = sum(not image.boxes for image in images)
        box_count = sum(len(image.boxes) for image in images) - unlisted_box_count
        dropped_counts = self.split.count_dropped_objects() + Counter(
            {"unlisted class": unlisted_box_count}
        )
        dropped = ", ".join(f"{count} ({reason})" for reason, count in dropped_counts.items())
        drops_empty_images = not self.test_mode and (self.filter_cfg or {}).get("filter_empty_gt")
        print_log(
            f"{self.split}: {len(images)} images, {empty_image_count} with no objects "
            f"({'dropped' if drops_empty_images else 'kept'}); {box_count} boxes kept, "
            f"dropped: {dropped or 'none'}",
            logger="current",
        )

    def filter_data(self) -> list[dict]:
        if self.test_mode or not self.filter_cfg:
            return self.data_list
        requires_boxes = self.filter_cfg.get("filter_empty_gt")
        min_size = self.filter_cfg.get("min_size", 0)
        data_list = [
            info
            for info, image in zip(self.data_list, self.split.images)
            if (image.boxes or not requires_boxes) and min(image.size or [min_size]) >= min_size
        ]
        if not data_list:
            raise DataError(f"{self.split}: filter_cfg={self.filter_cfg} removes every image")
        return data_list

    def get_data_info(self, idx: int) -> dict:
        info = super().get_data_info(idx)
        part_index, image_index = info.pop("entry")
        part = self.split.parts[part_index]
        info["instances"] = part.get_instances(part.images[image_index], self.labels[part_index])
        return dict(info, label_map=self.label_map, category_ids=self.category_ids[part_index])

    def get_cat_ids(self, idx: int) -> list[int]:
        return [instance["bbox_label"] for instance in self.get_data_info(idx)["instances"]]


def _get_category_ids(
    part: BoxAnnotations, labels: Sequence[int], class_count: int
) -> list[Hashable]:
    """Return the `category_id` of each label, or a negative id for a class that `part` lacks.

    If `part` defines no category ids, return the ids 1 to `class_count`.
    """
    if not part.category_ids:
        return list(range(1, class_count + 1))
    ids = {label: part.category_ids[name] for name, label in zip(part.classes[::-1], labels[::-1])}
    return [ids.get(label, -1 - label) for label in range(class_count)]
