"""labelme JSON: one file per image, with polygons, rectangles, circles and masks."""

import base64
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import DataError
from ..annotations import BoxAnnotations
from ..box_masks import BoxMask
from ..classes import find_case_sensitive_keys
from ..image_io import PREFER_UPRIGHT, Size, open_image, read_image_size
from ..instance_masks import Box, Segmentation, compute_box_and_area, convert_box_to_polygon
from ..instances import Instance
from ..listing import (
    ImageIndex,
    get_relative_stem,
    iterate_files,
    iterate_path_suffixes,
    list_subdirectories,
    normalize_path,
)
from ..split_names import FilesBySplit, group_by_split, has_split_name, list_unassigned_siblings
from ..text_files import escape_surrogates, read_json, read_prefix
from .base import Format, ReadOptions
from .fields import parse_class_name, parse_ignore_mode, parse_size, record_errors

_LABELME_KEY = re.compile(rb'"(shapes|imageData|imagePath)"\s*:')
_POINT_AND_LINE_TYPES = "point", "points", "line", "linestrip"
# labelme's own types, then X-AnyLabeling's.
_POLYGON_TYPES = "polygon", "oriented_rectangle", "rotation", "quadrilateral"
_CIRCLE_VERTEX_COUNT = 48
_Geometry = tuple[Box, Segmentation, float]  # (box, segmentation, area)


class Labelme(Format):
    """The labelme format, which has one directory of JSON files per split."""

    layout = "labelme: a JSON file beside each image, in DIR or in DIR/SPLIT"

    def find_splits(self, root: Path) -> FilesBySplit:
        for parent in (root, root / "images"):
            directories = list(filter(self.can_read, list_subdirectories(parent)))
            split_directories = list(filter(has_split_name, directories))
            # A single split name among other names may be a class, as in bus, car and train.
            if len(split_directories) > 1 or len(split_directories) == len(directories) == 1:
                return group_by_split(root, split_directories)
        return dict(train=[root]) if self.can_read(root) else {}

    def can_read(self, path: Path) -> bool:
        return any(map(is_labelme_file, iterate_files(path, ".json")))

    def read_annotations(self, path: Path, options: ReadOptions) -> BoxAnnotations:
        images = ImageIndex(options.image_directory or path)
        annotations = BoxAnnotations(images.directory)
        annotations.default_exif = PREFER_UPRIGHT
        files_by_image: dict[str, Path] = {}
        for file in iterate_files(path, ".json"):
            stem = get_relative_stem(path, file)
            if stem not in images.paths and not is_labelme_file(file):
                continue
            with record_errors(annotations, file):
                content = read_json(file)
                if not isinstance(content, dict) or not isinstance(content.get("shapes"), list):
                    raise ValueError("not a labelme file: expected a list for 'shapes'")
                declared_path = str(content.get("imagePath") or "").replace("\\", "/")
                image_path = str(_find_image(file, stem, declared_path, images, options))
                if files_by_image.setdefault(image_path, file) != file:
                    raise ValueError(f"{files_by_image[image_path]} also annotates {image_path}")
                size = parse_size(content.get("imageWidth"), content.get("imageHeight"))
                size = size or read_image_size(image_path, None, options.exif or PREFER_UPRIGHT)
                instances = _parse_shapes(annotations, file, content["shapes"], size)
                annotations.add_image(escape_surrogates(stem), image_path, size, instances)
        # labelme saves no file until an image is annotated, so these images may contain objects.
        image_paths = {str(image) for paths in images.paths.values() for image in paths}
        if (count := len(image_paths - files_by_image.keys())) and not annotations.errors:
            annotations.warnings.append(
                f"{count} image(s) in {images.directory} have no JSON file, and are not used"
            )
        annotations.unassigned_paths = [
            sibling
            for sibling in list_unassigned_siblings(path)
            if self.can_read(sibling) or is_labelme_file(sibling)
        ]
        return annotations


def is_labelme_file(file: Path) -> bool:
    """Return whether `file` is a JSON file with a labelme key in its first 64 KiB."""
    is_json = file.suffix.lower() == ".json" and os.path.isfile(file)
    return is_json and _LABELME_KEY.search(read_prefix(file, 1 << 16)) is not None


def _find_image(
    file: Path, stem: str, declared_path: str, images: ImageIndex, options: ReadOptions
) -> Path:
    """Return the path of the image that the labelme `file` annotates.

    Use `declared_path` if that file exists, and otherwise the entry of `images` for `stem`.
    """
    same_stem_paths = images.paths.get(stem, [])
    path = file.parent / declared_path
    if os.path.isfile(path) and not (options.image_directory and same_stem_paths):
        if matches := [
            other for other in same_stem_paths if other.exists() and other.samefile(path)
        ]:
            return matches[0]
        if same_stem_paths and path.stem != file.stem:  # Renaming files does not update imagePath.
            raise ValueError(
                f"imagePath refers to {path}, but the file is named after {same_stem_paths[0]}. "
                "Correct imagePath, or rename the file"
            )
        return normalize_path(path)
    if len(same_stem_paths) == 1:
        return same_stem_paths[0]
    for suffix in iterate_path_suffixes(declared_path):
        for directory in (file.parent, images.directory):
            if os.path.isfile(directory / suffix):
                return directory / suffix
    raise ValueError(f"imagePath {declared_path!r} is not in {file.parent} or {images.directory}")


def _parse_shapes(
    annotations: BoxAnnotations, file: Path, shapes: list, size: Size
) -> list[Instance]:
    """Return an `Instance` for each entry of `shapes`, in order. Drop points and lines."""
    instances, names = [], []
    for index, shape in enumerate(shapes):
        with record_errors(annotations, f"{file}: shape {index + 1}"):
            name = parse_class_name("label", shape["label"])
            if (geometry := _parse_geometry(shape, size)) is None:
                annotations.record_dropped_objects("a point or a line")
                continue
            # X-AnyLabeling stores `difficult` in the shape itself, and has `attributes`.
            flags = {"difficult": shape.get("difficult")}
            for key in ("attributes", "flags"):
                flags |= shape[key] if isinstance(shape.get(key), dict) else {}
            group_id = None if shape.get("group_id") in (None, "") else str(shape["group_id"])
            label, ignore_mode = annotations.register_class(name), parse_ignore_mode(flags)
            instances.append(Instance(label, *geometry, ignore_mode, group_id, [index]))
            names.append(name)
    annotations.case_sensitive_keys |= find_case_sensitive_keys(names)
    return instances


def _parse_geometry(shape: dict[str, Any], size: Size) -> _Geometry | None:
    """Return the geometry of `shape`, or None for a point, a line or a polygon of two points."""
    shape_type = shape.get("shape_type") or "polygon"
    if shape_type in _POINT_AND_LINE_TYPES or (
        shape_type == "polygon" and len(shape["points"]) < 3
    ):
        return None
    points = np.array(shape["points"], float)
    if points.ndim != 2 or points.shape[1] != 2 or not (abs(points) < 1e9).all():
        raise ValueError("points must be a list of [x, y] with finite coordinates")
    if shape_type == "mask" and len(points) == 2:
        return _parse_mask(base64.b64decode(shape["mask"]), points.min(0), size)
    if shape_type == "rectangle" and len(points) in (2, 4):
        points = np.reshape(convert_box_to_polygon(compute_box_and_area(points)[0]), (4, 2))
    elif shape_type == "circle" and len(points) == 2:  # The center, and a point on the circle.
        angles = np.linspace(0, 2 * np.pi, _CIRCLE_VERTEX_COUNT, endpoint=False)
        radius = np.hypot(*(points[1] - points[0]))
        points = points[0] + radius * np.column_stack([np.cos(angles), np.sin(angles)])
    elif shape_type not in _POLYGON_TYPES or len(points) < 3:
        raise ValueError(f"shape_type={shape_type!r} with {len(points)} point(s) is not supported")
    box, area = compute_box_and_area(points)
    return box, [points.ravel().tolist()], area


def _parse_mask(png_content: bytes, origin: np.ndarray, size: Size) -> _Geometry:
    """Return the geometry of the PNG mask whose top-left pixel is at `origin`, (x, y)."""
    try:
        with open_image("mask", content=png_content) as image:
            pixels = np.asarray(image if image.mode == "P" else image.convert("L")) > 0
    except DataError as error:
        raise ValueError(error) from None  # The caller adds the file name and the shape index.
    (left, top), (width, height) = origin.astype(int).tolist(), size  # labelme truncates.
    pixels = pixels[max(0, -top) : max(0, height - top), max(0, -left) : max(0, width - left)]
    mask = BoxMask.from_mask(pixels, max(0, top), max(0, left))
    box = mask.left, mask.top, mask.pixels.shape[1], mask.pixels.shape[0]
    return box, mask.to_rle(height, width), float(mask.pixels.sum())
