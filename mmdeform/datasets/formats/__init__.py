"""Annotation formats. To add a format, subclass `Format` and add an instance to `FORMATS`."""

import os
from pathlib import Path

from ...errors import DataError
from ..annotations import Annotations
from .base import Format, ReadOptions
from .coco import COCO
from .labelme import Labelme
from .mask_files import MaskFiles
from .voc import VOC
from .yolo import YOLO

# In order of precedence. YOLO datasets converted from labelme often keep the JSON files.
FORMATS = VOC(), COCO(), YOLO(), Labelme(), MaskFiles()


def detect_format(path: Path, class_file: Path | None = None) -> Format:
    """Return the format of the annotation file or directory `path`. A `class_file` implies YOLO."""
    if not os.path.exists(path):
        raise DataError(f"{path} does not exist")
    if class_file and path.suffix.lower() != ".json":
        return YOLO()
    for format in FORMATS:
        if format.can_read(path):
            return format
    raise DataError(f"{path} is not an annotation file, list or directory of a supported format")


def read_annotations(
    path: Path,
    image_directory: Path | None = None,
    class_file: Path | None = None,
    exif: str | None = None,
) -> Annotations:
    """Parse the annotation file or directory `path`. See `ReadOptions` for the other parameters."""
    options = ReadOptions(image_directory, class_file, exif)
    return detect_format(path, class_file).read_annotations(path, options)


__all__ = ["FORMATS", "Format", "detect_format", "read_annotations"]
