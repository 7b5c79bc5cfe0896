"""A parsed dataset split and its validation, which the datasets and `check` share."""

import abc
import copy
import functools
import math
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from ..errors import DataError
from .annotations import Annotations, ImageEntry
from .classes import deduplicate_classes
from .discovery import Source
from .holdout import choose_holdout_fraction, compute_holdout_mask
from .image_io import (
    Size,
    decode_pixels,
    is_16_bit,
    open_image,
    read_image,
    read_image_size,
    resolve_orientation,
)
from .text_files import escape_surrogates

# In a split of up to this many images, every image is opened before a run starts.
MAX_FULL_SCAN_IMAGES = 5000
_INTENSITY_SAMPLE_COUNT = 256
Region = tuple[slice, slice] | np.ndarray  # An index into the pixels of an image.


class DataRequirements(NamedTuple):
    """The annotations that a model requires, and the size that it resizes images to."""

    boxes: bool = False
    segmentations: bool = False
    max_size: int | None = None  # The longer dimension of a resized image.


def sample_evenly[Item](items: Sequence[Item], count: int) -> Sequence[Item]:
    """Return at most `count` evenly spaced `items`."""
    return items[:: max(1, math.ceil(len(items) / count))]


class Split(abc.ABC):
    """A dataset split read from `source`. `parts` has one read-only `Annotations` per file."""

    def __init__(
        self,
        source: Source,
        parts: Sequence[Annotations],
        exif: str | None = None,
        holdout_share: float | str | None = None,
    ) -> None:
        self.source, self.parts = source, _make_image_ids_unique(source, parts)
        default_exifs = {part.default_exif for part in parts}
        self.exif = exif or (default_exifs.pop() if len(default_exifs) == 1 else None)
        self.case_sensitive_keys = set().union(*(part.case_sensitive_keys for part in parts))
        self.entries = [
            (part_index, image_index)
            for part_index, part in enumerate(parts)
            for image_index in range(len(part.images))
        ]
        self.holdout_share = None
        if source.holdout and not any(part.errors for part in parts):
            paths = [part.get_relative_path(image) for part in parts for image in part.images]
            self.holdout_share = holdout_share or choose_holdout_fraction(paths)
            is_val = source.holdout == "val"
            mask = compute_holdout_mask(paths, self.holdout_share)
            self.entries = [entry for entry, in_val in zip(self.entries, mask) if in_val == is_val]

    def __str__(self) -> str:
        files = escape_surrogates(", ".join(map(str, self.source.files)))
        if self.source.holdout:
            return f"{files}, {self.source.holdout} partition (no separate validation split)"
        return files

    @functools.cached_property
    def images(self) -> list[ImageEntry]:
        """The `ImageEntry` of each (part index, image index) pair in `entries`."""
        return [self.parts[part].images[index] for part, index in self.entries]

    @property
    def class_names(self) -> list[str]:
        """The class names of all files, with duplicates."""
        return [name for part in self.parts for name in part.classes]

    @property
    def classes(self) -> list[str]:
        """The names in `class_names`, without duplicates."""
        return deduplicate_classes(self.class_names, self.case_sensitive_keys)

    @property
    def labelled(self) -> bool:
        """Whether any annotation file of the split has labels."""
        return any(part.labelled for part in self.parts)

    def get_image_size(self, image: ImageEntry) -> Size:
        """Return the annotated size of `image`. If no size is annotated, read the file header."""
        return image.size or self._read_image_size(image)

    def _read_image_size(self, image: ImageEntry) -> Size:
        return read_image_size(image.path, image.size, self.exif)

    def read_16_bit_images(self) -> Iterator[np.ndarray]:
        """Yield the pixels of an evenly spaced sample of 16-bit images, and of their objects."""
        entries = []
        for part_index, image_index in sample_evenly(self.entries, MAX_FULL_SCAN_IMAGES):
            image = self.parts[part_index].images[image_index]
            with open_image(image.path) as opened_image:
                if is_16_bit(opened_image):
                    entries.append((part_index, image))
        for part_index, image in sample_evenly(entries, _INTENSITY_SAMPLE_COUNT):
            size = self.get_image_size(image)
            with open_image(image.path) as opened_image:
                upright = resolve_orientation(opened_image, size, self.exif)[0]
                pixels = decode_pixels(opened_image, upright)
            yield pixels
            # An object may be smaller than `OUTLIER_FRACTION`, so a median filter removes outliers.
            filtered = cv2.medianBlur(pixels.astype(np.float32), 3)
            median = np.median(filtered)
            for region in self._iterate_object_regions(part_index, image):
                yield np.append(filtered[region], median)  # A constant array would be skipped.

    @abc.abstractmethod
    def _iterate_object_regions(self, part_index: int, image: ImageEntry) -> Iterator[Region]:
        """Yield the region of each box, or of each mask value, in `image`."""

    def get_annotation_errors(self) -> list[str]:
        """Return the errors that were found without opening an image."""
        errors = [error for part in self.parts for error in part.errors]
        return errors if errors or self.entries else [f"{self}: contains no images"]

    def collect_errors(self, requirements: DataRequirements, decode: bool = False) -> list[str]:
        """Return the messages of all fatal data errors, given the model's `requirements`.

        If `decode` is True, decode every image, which also detects truncated files.
        """
        errors = self.get_annotation_errors()
        if decode or len(self.entries) <= MAX_FULL_SCAN_IMAGES:
            errors += self._iterate_image_errors(requirements.max_size, decode)
        errors += self._iterate_label_errors(requirements, decode)
        return list(map(escape_surrogates, errors))

    def _iterate_image_errors(self, max_size: int | None, decode: bool) -> Iterator[str]:
        for image in self.images:
            try:
                size = self._read_image_size(image)
                if decode:
                    read_image(image.path, size, self.exif)
            except DataError as error:
                if os.path.isfile(image.path):  # The reader has reported a missing file.
                    yield str(error)
                continue
            if max_size and min(size) * max_size < max(size) / 2:
                yield (
                    f"{image.path}: resizing {size[0]}×{size[1]} to a maximum size of {max_size} "
                    "gives an empty image"
                )

    @abc.abstractmethod
    def _iterate_label_errors(
        self, requirements: DataRequirements, full_scan: bool
    ) -> Iterator[str]:
        """Yield an error for each label that does not meet `requirements`."""

    @abc.abstractmethod
    def explain_missing_targets(self) -> str | None:
        """Return the reason why the split has no targets, or None if the split has targets."""


def _make_image_ids_unique(source: Source, parts: Sequence[Annotations]) -> Sequence[Annotations]:
    """Return `parts` with unique image ids.

    If any id is duplicated, return copies in which every id has its file's path as a prefix.
    """
    if len(parts) == 1:
        return parts
    image_ids = [image.id for part in parts for image in part.images]
    if len(set(image_ids)) == len(image_ids):
        return parts
    root = os.path.commonpath([os.path.abspath(file.parent) for file in source.files])
    copies = [copy.copy(part) for part in parts]
    for part, file in zip(copies, source.files):
        prefix = escape_surrogates(os.path.relpath(file, root).replace(os.sep, "/"))
        part.images = [image._replace(id=f"{prefix}/{image.id}") for image in part.images]
    return copies
