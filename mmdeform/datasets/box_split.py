"""A split whose labels are boxes, with optional segmentations."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from ..errors import DataError
from .annotations import BoxAnnotations, ImageEntry
from .classes import map_names_to_labels
from .instance_masks import validate_segmentation
from .instances import IgnoreMode
from .split import DataRequirements, Region, Split


class BoxSplit(Split):
    """A split of `BoxAnnotations`."""

    parts: Sequence[BoxAnnotations]

    @property
    def class_names(self) -> list[str]:
        names = super().class_names
        return names if self.parts[0].has_class_order else sorted(names)

    @functools.cached_property
    def _rows_by_part(self) -> list[np.ndarray]:
        """The box rows that belong to this split, as one array per element of `parts`."""
        masks = [np.zeros(len(part.box_rows), bool) for part in self.parts]
        for (part_index, _), image in zip(self.entries, self.images):
            masks[part_index][image.boxes.start : image.boxes.stop] = True
        return [part.box_rows[mask] for part, mask in zip(self.parts, masks)]

    def count_boxes(self, include_ignored: bool = True) -> dict[str, int]:
        """Return the box count by class name. Count ignored boxes only if `include_ignored`."""
        classes = self.classes
        counts = np.zeros(len(classes), int)
        for part, rows in zip(self.parts, self._rows_by_part):
            labels = map_names_to_labels(part.classes, classes, self.case_sensitive_keys)
            rows = rows if include_ignored else rows[rows[:, 6] == IgnoreMode.NONE]
            box_labels = np.array(labels, int)[rows[:, 5].astype(int)]
            counts += np.bincount(box_labels, minlength=len(classes))
        return dict(zip(classes, counts.tolist()))

    def count_dropped_objects(self) -> Counter[str]:
        """Return the count of dropped objects, by reason."""
        counts = (self.parts[part].dropped_by_image.get(index) for part, index in self.entries)
        return sum(filter(None, counts), Counter())

    def get_max_box_count(self) -> int:
        """Return the largest number of boxes in one image."""
        return max((len(image.boxes) for image in self.images), default=0)

    def get_box_sizes(self) -> np.ndarray:
        """Return one row (box width, box height, image width, image height) per box."""
        sizes = [np.zeros((0, 4))]
        for (part_index, _), image in zip(self.entries, self.images):
            rows = self.parts[part_index].box_rows[image.boxes.start : image.boxes.stop]
            try:
                image_sizes = np.tile(self.get_image_size(image), (len(rows), 1))
            except DataError:  # `collect_errors` reports the unreadable image.
                continue
            sizes.append(np.column_stack([rows[:, 2:4], image_sizes]))
        return np.concatenate(sizes)

    def _iterate_object_regions(self, part_index: int, image: ImageEntry) -> Iterator[Region]:
        for x, y, width, height in self.parts[part_index].box_rows[image.boxes, :4].tolist():
            yield np.s_[max(0, int(y)) : int(y + height) + 1, max(0, int(x)) : int(x + width) + 1]

    def get_annotation_errors(self) -> list[str]:
        errors = super().get_annotation_errors()
        for part, file in zip(self.parts, self.source.files):
            if error := part.get_convention_error():
                errors.append(f"{file}: {error}")
        return errors

    def _iterate_label_errors(
        self, requirements: DataRequirements, full_scan: bool
    ) -> Iterator[str]:
        if not requirements.segmentations:
            return
        for part, file in zip(self.parts, self.source.files):
            if count := part.count_missing_segmentations():
                yield f"{file}: {count} boxes have no segmentation, which this model requires"
        for (part_index, _), image in zip(self.entries, self.images):
            segmentations = [self.parts[part_index].get_segmentation(row) for row in image.boxes]
            segmentations += [region.segmentation for region in image.ignore_regions]
            for segmentation in filter(None, segmentations):
                try:
                    validate_segmentation(segmentation, self.get_image_size(image))
                except ValueError as error:
                    file = self.source.files[part_index]
                    yield f"{file}: invalid segmentation in {image.path}: {error}"
                except DataError:  # `collect_errors` reports the unreadable image.
                    break

    def explain_missing_targets(self) -> str | None:
        if any(self.count_boxes(include_ignored=False).values()):
            return None
        if any(self.count_boxes().values()):
            return "every box is marked as a crowd (iscrowd=1), as ignored or as difficult"
        return "the split has no boxes"
