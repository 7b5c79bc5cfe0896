"""The format-independent content of one annotation file or directory."""

import os
import pickle
from array import array
from collections import Counter
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .image_io import Size, read_image_size
from .instance_masks import Segmentation, convert_box_to_polygon
from .instances import (
    BACKGROUND_LABEL,
    IGNORE_REGION_LABEL,
    RESERVED_LABELS,
    IgnoreMode,
    Instance,
    merge_groups,
    subtract_background,
)
from .text_files import escape_surrogates

Color = tuple[int, int, int]


class ImageEntry(NamedTuple):
    """The id, path and size of an image, with references to its annotations."""

    id: Hashable  # The annotation file's own id, which saved predictions refer to.
    path: str
    size: Size | None
    boxes: range = range(0)  # Indices into `BoxAnnotations.box_rows`.
    mask: str | None = None  # The path of the mask file.
    ignore_regions: Sequence[Instance] = ()


class Annotations:
    """Parsed images and classes, with fatal `errors` and non-fatal `warnings`."""

    def __init__(self, image_directory: Path) -> None:
        self.image_directory = image_directory
        self.images: list[ImageEntry] = []
        self.classes: list[str] = []
        self.case_sensitive_keys: set[str] = set()  # Keys that several classes of one file share.
        self.errors: list[str] = []
        self.warnings: list[str] = []
        self.labelled = True  # False for a test split whose labels are not published.
        self.default_exif: str | None = None  # The format's default value of `exif`.
        self.unassigned_paths: list[Path] = []  # Sibling annotations without a split name.

    def add_error(self, *messages: str) -> None:
        """Append `messages` to `errors`, with lone surrogates escaped."""
        self.errors += map(escape_surrogates, messages)

    def get_relative_path(self, image: ImageEntry) -> str:
        """Return the POSIX path of `image` relative to `image_directory`."""
        prefix = os.path.join(self.image_directory, "")
        return image.path.removeprefix(prefix).replace(os.sep, "/")


class MaskAnnotations(Annotations):
    """Annotations that have one mask file per image.

    `values[v]` is the class name of mask value `v`, or None if that value is ignored. If `colors`
    is not empty, a color mask may represent `v` by `colors[v]`.
    """

    def __init__(
        self, image_directory: Path, values: list[str | None], colors: list[Color]
    ) -> None:
        super().__init__(image_directory)
        self.values, self.colors = values, colors
        self.classes = [name for name in values if name is not None]


class BoxAnnotations(Annotations):
    """Object annotations, stored in flat arrays that forked workers share without copying."""

    def __init__(self, image_directory: Path) -> None:
        super().__init__(image_directory)
        self.has_class_order = False  # Whether the format defines the order of `classes`.
        self.category_ids: dict[str, Hashable] = {}
        self.dropped_by_image: dict[int, Counter[str]] = {}  # The counts are by reason.
        self.has_rle_masks = False  # Whether any non-ignored object has an RLE mask.
        self._overflow_count = 0
        self._labels: dict[str, int] = {}
        self._rows = array("d")
        self._segmentations = bytearray()
        self._segmentation_ends = array("q", [0])
        self._z_orders: dict[int, list[int]] = {}

    def register_class(self, name: str) -> int:
        """Return the label of class `name`. Append a new, non-reserved `name` to `classes`."""
        if name not in self._labels and name not in RESERVED_LABELS:
            self._labels[name] = len(self.classes)
            self.classes.append(name)
        return RESERVED_LABELS.get(name) or self._labels[name]

    def record_dropped_objects(self, reason: str, count: int = 1) -> None:
        """Record that `count` objects of the next added image were dropped for `reason`."""
        if count:
            self.dropped_by_image.setdefault(len(self.images), Counter())[reason] += count

    @property
    def dropped_counts(self) -> Counter[str]:
        """The count of dropped objects in all images, by reason."""
        return sum(self.dropped_by_image.values(), Counter())

    def add_image(
        self, image_id: Hashable, path: str, size: Size | None, instances: list[Instance]
    ) -> None:
        """Append an image and its `instances`, which are in drawing order.

        Drop and count the instances that are empty, outside the image or duplicates.
        """
        if any(item.label == BACKGROUND_LABEL or item.group_id is not None for item in instances):
            try:
                instances = self._combine_shapes(instances, size or read_image_size(path))
            except ValueError as error:
                self.add_error(f"{path}: invalid segmentation: {error}")
                instances = []
        start = len(self._segmentation_ends) - 1
        ignore_regions: list[Instance] = []
        keys = set()
        for instance in instances:
            if instance.label == IGNORE_REGION_LABEL:
                instance.segmentation = instance.segmentation or [
                    convert_box_to_polygon(instance.box)
                ]
            serialized = pickle.dumps(instance.segmentation) if instance.segmentation else b""
            key = instance.label, instance.box, instance.ignore_mode, serialized
            x, y, width, height = instance.box
            if width == 0 or height == 0:
                self.record_dropped_objects("zero size")
            elif x + width <= 0 or y + height <= 0 or (size and (x >= size[0] or y >= size[1])):
                self.record_dropped_objects("outside the image")
            elif instance.label == IGNORE_REGION_LABEL:
                ignore_regions.append(instance)
            else:
                if size and (x + width > 1.05 * size[0] or y + height > 1.05 * size[1]):
                    self._overflow_count += 1
                if key in keys:
                    self.record_dropped_objects("duplicate")
                else:
                    keys.add(key)
                    self._append_row(instance, serialized)
        boxes = range(start, len(self._segmentation_ends) - 1)
        self.images.append(ImageEntry(image_id, path, size, boxes, None, tuple(ignore_regions)))

    def _combine_shapes(self, shapes: list[Instance], size: Size) -> list[Instance]:
        """Subtract each background shape from the earlier `shapes`, then merge by `group_id`."""
        foreground: list[Instance] = []
        for shape in shapes:
            if shape.label != BACKGROUND_LABEL:
                foreground.append(shape)
            elif shape.segmentation:
                subtract_background(foreground, shape, size)
            else:
                self.record_dropped_objects("background without a segmentation")
        visible = [shape for shape in foreground if shape.area]
        self.record_dropped_objects("zero size", len(foreground) - len(visible))
        return merge_groups(visible, size)

    def _append_row(self, instance: Instance, serialized_segmentation: bytes) -> None:
        if instance.z_orders:
            self._z_orders[len(self._segmentation_ends) - 1] = instance.z_orders
        if isinstance(instance.segmentation, dict) and not instance.ignore_mode:
            self.has_rle_masks = True
        self._rows.extend((*instance.box, instance.area, instance.label, instance.ignore_mode))
        self._segmentations += serialized_segmentation
        self._segmentation_ends.append(len(self._segmentations))

    @property
    def box_rows(self) -> np.ndarray:
        """The box array, with one row (x, y, width, height, area, label, ignore mode) per box."""
        return np.frombuffer(self._rows).reshape(-1, 7)

    def count_missing_segmentations(self) -> int:
        """Return the number of boxes without a segmentation."""
        return int((np.diff(self._segmentation_ends) == 0).sum())

    def get_convention_error(self) -> str | None:
        """Return an error message if the boxes do not appear to be in pixels of their images."""
        rows, outside_count = self.box_rows, self.dropped_counts["outside the image"]
        if len(rows) and (rows[:, :2] + rows[:, 2:4]).max() <= 2:
            return "every box coordinate is at most 2: expected pixels, not fractions of the image"
        overflow_count = self._overflow_count + outside_count
        if overflow_count >= 10 and overflow_count > 0.4 * (len(rows) + outside_count):
            return (
                f"{overflow_count} boxes exceed the bounds of their image. Check that the images "
                "were not resized, and that COCO boxes are [x, y, width, height], not corners"
            )
        return None

    def get_instances(self, image: ImageEntry, labels: list[int]) -> list[dict]:
        """Return the objects of `image` in mmdet's format, with label `i` mapped to `labels[i]`.

        Classes mapped to -1 are omitted. An ignore region becomes an ignored object of each class.
        """
        instances = []
        rows = self.box_rows[image.boxes.start : image.boxes.stop].tolist()
        for index, (*box, area, label, ignore_mode) in zip(image.boxes, rows):
            if (label := labels[int(label)]) >= 0:
                segmentation, z_orders = self.get_segmentation(index), self._z_orders.get(index)
                instances.append(
                    _create_instance_dict(box, label, area, ignore_mode, segmentation, z_orders)
                )
        for region in image.ignore_regions:
            fields = region.area, IgnoreMode.BOX_AND_PIXELS, region.segmentation, region.z_orders
            instances += [
                _create_instance_dict(region.box, i, *fields) for i in sorted(set(labels) - {-1})
            ]
        return instances

    def get_segmentation(self, index: int) -> Segmentation | None:
        """Return the segmentation of row `index`, or None if the row has no segmentation."""
        start, end = self._segmentation_ends[index : index + 2]
        # These bytes come from `add_image`, never from a file.
        return pickle.loads(self._segmentations[start:end]) if start < end else None


def _create_instance_dict(
    box: Sequence[float],
    label: int,
    area: float,
    ignore_mode: float,
    segmentation: Segmentation | None,
    z_orders: list[int] | None,
) -> dict:
    """Return an entry of mmdet's `instances`, with additional keys for `read_labels`."""
    x, y, width, height = box
    instance: dict = dict(bbox=[x, y, x + width, y + height], bbox_label=label, area=area)
    instance["ignore_flag"] = int(ignore_mode != IgnoreMode.NONE)
    if segmentation:
        instance["mask"] = segmentation
        if ignore_mode == IgnoreMode.BOX_AND_PIXELS:
            instance["ignore_pixels"] = True
        if z_orders:
            instance["z_orders"] = z_orders
    return instance
