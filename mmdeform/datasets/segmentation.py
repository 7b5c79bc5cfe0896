"""The segmentation dataset: an image file and a mask file per sample."""

from typing import Any

from mmdet.registry import DATASETS
from mmengine.logging import print_log

from ..constants import IGNORE_INDEX
from ..errors import DataError
from .annotations import MaskAnnotations
from .base import CheckedDataset
from .classes import map_names_to_labels
from .mask_split import MaskSplit, infer_white_is_object


@DATASETS.register_module()
class SegmentationDataset(CheckedDataset):
    """A dataset of images with one mask file per image.

    `ann_file` is a VOC list in `ImageSets/Segmentation`, or a directory of masks. With two classes,
    `white_is_object` selects whether the value 255 is the second class or is ignored. If
    `white_is_object` is None, it is inferred from the masks.
    """

    split: MaskSplit

    def __init__(self, *args: Any, white_is_object: bool | None = None, **kwargs: Any) -> None:
        self.white_is_object = white_is_object
        super().__init__(*args, **kwargs)

    def load_data_list(self) -> list[dict]:
        split = self.split
        if not isinstance(split, MaskSplit):
            raise DataError(f"{split}: contains boxes, but SegmentationDataset requires masks")
        classes = self._validate_split()
        labels = map_names_to_labels(split.classes, classes, self.case_sensitive_keys)
        unlisted = [name for name, label in zip(split.classes, labels) if label < 0]
        self._reject_unlisted_classes(unlisted, classes)
        self.label_maps = [self._create_label_map(part, classes) for part in split.parts]
        if self.white_is_object is None:
            self.white_is_object = len(split.classes) == 2 and infer_white_is_object([split])
        self._metainfo.update(classes=classes, seg_classes=classes)
        print_log(f"{split}: {len(split.entries)} images with masks", "current")
        return [dict(entry=entry) for entry in split.entries]

    def _create_label_map(self, part: MaskAnnotations, classes: tuple[str, ...]) -> list[int]:
        """Return the label of each mask value of `part`."""
        labels = map_names_to_labels(part.classes, classes, self.case_sensitive_keys)
        labels_by_name = {name: label for name, label in zip(part.classes, labels) if label >= 0}
        return [labels_by_name.get(name or "", IGNORE_INDEX) for name in part.values]

    def get_data_info(self, idx: int) -> dict:
        info = super().get_data_info(idx)
        part_index, image_index = info.pop("entry")
        part, label_map = self.split.parts[part_index], self.label_maps[part_index]
        info.update(seg_map_path=part.images[image_index].mask, colors=part.colors)
        label_of_255 = label_map[1] if self.white_is_object else IGNORE_INDEX
        return dict(info, label_map=label_map, label_of_255=label_of_255)
