"""The interface of an annotation format."""

import abc
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ..annotations import Annotations
from ..split_names import FilesBySplit


class ReadOptions(NamedTuple):
    """Options that override the values that a `Format` infers by default."""

    image_directory: Path | None = None
    class_file: Path | None = None  # The YAML file or class list of a YOLO dataset.
    exif: str | None = None  # "stored" or "upright", for a format that stores no image size.


class Format(abc.ABC):
    """The base class for detecting and parsing one annotation format."""

    layout: str  # A one-line description, shown in the error for an unsupported layout.
    has_masks = False  # Whether the labels are mask files, not boxes.

    @abc.abstractmethod
    def find_splits(self, root: Path) -> FilesBySplit:
        """Return the annotation paths in `root` by split, or {} if `root` has another format."""

    @abc.abstractmethod
    def can_read(self, path: Path) -> bool:
        """Return whether the annotation file or directory `path` is of this format."""

    @abc.abstractmethod
    def read_annotations(self, path: Path, options: ReadOptions) -> Annotations:
        """Parse `path`, and collect the errors of individual entries in the result."""

    def select_splits(self, files: FilesBySplit, overrides: Mapping[str, Path]) -> FilesBySplit:
        """Return the splits in `files` that are compatible with the paths in `overrides`."""
        return files

    def can_concatenate(self, paths: list[Path]) -> bool:
        """Return whether `paths` can be concatenated into one split."""
        return False

    def get_metrics(self) -> list[dict[str, str]]:
        """Return the configs of the metrics that this format adds to the COCO metrics."""
        return []
