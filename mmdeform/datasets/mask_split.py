"""A split whose labels are mask files."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from ..constants import IGNORE_INDEX
from ..errors import DataError
from .annotations import ImageEntry, MaskAnnotations
from .classes import IGNORED_CLASS_NAME
from .image_io import Size, open_image, resolve_orientation
from .masks import read_mask_values
from .split import MAX_FULL_SCAN_IMAGES, DataRequirements, Region, Split, sample_evenly

_MASK_SAMPLE_COUNT = 200
_Histogram = dict[int, int]  # The pixel count of each value that occurs in a mask.


class MaskSplit(Split):
    """A split of `MaskAnnotations`."""

    parts: Sequence[MaskAnnotations]

    @functools.cached_property
    def _scan_results(self) -> dict[str, _Histogram | DataError]:
        """The cache of `_scan_masks`, by mask path."""
        return {}

    def _scan_masks(self, full_scan: bool = False) -> dict[str, _Histogram | DataError]:
        """Return the histogram or `DataError` of each mask, by path.

        Unless `full_scan` is True, only a sample of the masks of a large split is read.
        """
        entries: Sequence[tuple[int, int]] = self.entries
        if not full_scan and len(entries) > MAX_FULL_SCAN_IMAGES:
            entries = sample_evenly(entries, _MASK_SAMPLE_COUNT)
        for part_index, image_index in entries:
            part = self.parts[part_index]
            path = str(part.images[image_index].mask)
            if path not in self._scan_results:
                self._scan_results[path] = _compute_histogram(path, part)
        return self._scan_results

    def get_histograms(self) -> dict[str, _Histogram]:
        """Return the histogram of each valid mask that was scanned, by path."""
        results = self._scan_masks().items()
        return {path: result for path, result in results if not isinstance(result, DataError)}

    def count_pixels(self, white_is_object: bool) -> dict[str, int]:
        """Return the pixel count by class name. `white_is_object` counts value 255 as class 1."""
        names = dict(enumerate(self.parts[0].values))
        names[IGNORE_INDEX] = names.get(1) if white_is_object else None
        counts = dict.fromkeys([*self.parts[0].classes, IGNORED_CLASS_NAME], 0)
        for histogram in self.get_histograms().values():
            for value, count in histogram.items():
                counts[names.get(value) or IGNORED_CLASS_NAME] += count
        return counts

    def _read_image_size(self, image: ImageEntry) -> Size:
        with open_image(str(image.mask)) as mask:
            mask_size = mask.size
        with open_image(image.path) as opened_image:
            try:
                return resolve_orientation(opened_image, mask_size, self.exif)[1]
            except DataError as error:
                raise DataError(f"{image.mask} does not match its image: {error}") from None

    def _iterate_object_regions(self, part_index: int, image: ImageEntry) -> Iterator[Region]:
        part = self.parts[part_index]
        values = read_mask_values(str(image.mask), len(part.values), part.colors)
        return (values == value for value in np.unique(values))

    def _iterate_label_errors(
        self, requirements: DataRequirements, full_scan: bool
    ) -> Iterator[str]:
        if requirements.boxes:
            yield f"{self}: contains masks, but a detector requires boxes"
        for result in self._scan_masks(full_scan).values():
            if isinstance(result, DataError):
                yield str(result)

    def explain_missing_targets(self) -> str | None:
        if set().union(*self.get_histograms().values()) == {IGNORE_INDEX}:
            return f"every pixel has the ignored value, {IGNORE_INDEX}"
        return None


def _compute_histogram(path: str, part: MaskAnnotations) -> _Histogram | DataError:
    try:
        counts = np.bincount(read_mask_values(path, len(part.values), part.colors).ravel())
    except DataError as error:
        return error
    return {int(value): int(counts[value]) for value in np.flatnonzero(counts)}


def infer_white_is_object(splits: Sequence[MaskSplit]) -> bool | None:
    """Return whether value 255 is the second of two classes in the masks of `splits`.

    Return False if 255 marks ignored pixels, and None if no mask contains 255.
    """
    histograms = [item for split in splits for item in split.get_histograms().items()]
    white_masks = [path for path, histogram in histograms if IGNORE_INDEX in histogram]
    indexed_masks = [path for path, histogram in histograms if set(histogram) - {0, IGNORE_INDEX}]
    class_count = len(splits[0].parts[0].values)
    if not white_masks:
        return None
    if set(white_masks) & set(indexed_masks) or (indexed_masks and class_count != 2):
        return False
    if indexed_masks:
        raise DataError(
            f"the foreground value is 1 in {indexed_masks[0]}, but 255 in {white_masks[0]}. Use "
            "one value in all masks, or set white_is_object=False on the datasets to ignore 255"
        )
    if class_count != 2:
        raise DataError(
            f"{splits[0]}: the masks contain only 0 and 255, so classes.txt must name two "
            f"classes, got {class_count}"
        )
    return True
