"""COCO JSON, including the variations that common annotation tools export."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ...errors import DataError
from ...utils.output_files import exclude_generated_files
from ..annotations import BoxAnnotations
from ..classes import disambiguate_class_name, find_case_sensitive_keys
from ..instance_masks import Segmentation
from ..instances import RESERVED_LABELS, IgnoreMode, Instance
from ..listing import iterate_path_suffixes, list_directory, list_subdirectories
from ..split_names import FilesBySplit, group_by_split, list_unassigned_siblings
from ..text_files import read_json, read_prefix
from .base import Format, ReadOptions
from .fields import (
    ENTRY_ERRORS,
    compute_rotated_bounds,
    format_entry_error,
    parse_class_name,
    parse_flag,
    parse_ignore_mode,
    parse_size,
)
from .labelme import is_labelme_file

# A file with any other name is identified by its content.
_STANDARD_NAME = re.compile(
    r"^instances_|(^|\.)(coco|result|annotations|train|val|valid|test)\.json$"
)
# Prefixes of the official COCO files for other tasks, which have the same top-level keys.
_OTHER_TASK_PREFIXES = "captions_", "image_info_", "panoptic_", "person_keypoints_", "stuff_"
_MAX_INSPECTED_BYTES = 1 << 24
_Entry = dict[str, Any]


class COCO(Format):
    """The COCO format, which has one JSON file per split."""

    layout = "COCO: DIR/annotations/instances_SPLIT.json, DIR/SPLIT/*.json, or one JSON file"

    def find_splits(self, root: Path) -> FilesBySplit:
        directories = [root, *list_subdirectories(root)]
        files = (file for directory in directories for file in list_directory(directory, ".json"))
        candidates = list(exclude_generated_files(files))
        if not any(file.name.lower().startswith("instances_") for file in candidates):
            return group_by_split(root, filter(_is_coco_file, candidates))
        candidates = list(filter(_is_detection_file, candidates))
        # For each split, files with a standard name have precedence.
        standard_splits = group_by_split(root, filter(_has_standard_name, candidates))
        return group_by_split(root, candidates) | standard_splits

    def can_read(self, path: Path) -> bool:
        return path.suffix.lower() == ".json" and not path.is_dir()

    def read_annotations(self, path: Path, options: ReadOptions) -> BoxAnnotations:
        content = read_json(path)
        if not isinstance(content, dict):
            raise DataError(f"{path}: not a COCO file: expected a JSON object at the top level")
        content.setdefault("annotations", [])
        for key in ("images", "categories", "annotations"):
            if not isinstance(content.get(key), list):
                raise DataError(f"{path}: not a COCO file: expected a list for {key!r}")
        image_directory = options.image_directory or _find_image_directory(path, content["images"])
        annotations = _Parser(path, content, image_directory).parse_content()
        siblings = list_unassigned_siblings(path)
        siblings += [directory / path.name for directory in list_unassigned_siblings(path.parent)]
        annotations.unassigned_paths += exclude_generated_files(
            filter(_is_detection_file, siblings)
        )
        return annotations


def _has_standard_name(file: Path) -> bool:
    return _STANDARD_NAME.search(file.name.lower()) is not None


def _is_detection_file(file: Path) -> bool:
    return not file.name.lower().startswith(_OTHER_TASK_PREFIXES) and _is_coco_file(file)


def _is_coco_file(file: Path) -> bool:
    if file.suffix.lower() != ".json" or not os.path.isfile(file) or is_labelme_file(file):
        return False
    if _has_standard_name(file) or file.stat().st_size > _MAX_INSPECTED_BYTES:
        return True
    content = read_prefix(file, _MAX_INSPECTED_BYTES)
    return b'"categories"' in content and (b'"images"' in content or b'"annotations"' in content)


class _Parser:
    """A parser that converts the `content` of a COCO `file` to `BoxAnnotations`."""

    def __init__(self, file: Path, content: _Entry, image_directory: Path) -> None:
        self.file, self.content = file, content
        self.annotations = BoxAnnotations(image_directory)
        self.indices_by_image: dict[Hashable, list[int]] = defaultdict(list)
        self.used_category_ids: set[Hashable] = set()
        self.labels: dict[Hashable, int] = {}

    def parse_content(self) -> BoxAnnotations:
        """Return the parsed annotations."""
        self._index_annotations()
        self._parse_categories()
        self._parse_images()
        self.annotations.has_class_order = True
        self.annotations.labelled = bool(self.content["annotations"])
        return self.annotations

    def _add_error(self, key: str, index: int, message: str) -> None:
        entry = self.content[key][index]
        id_text = f" (id {entry['id']})" if isinstance(entry, dict) and "id" in entry else ""
        self.annotations.add_error(f"{self.file}: {key}[{index}]{id_text}: {message}")

    def _index_annotations(self) -> None:
        for index, entry in enumerate(self.content["annotations"]):
            try:
                self.used_category_ids.add(_normalize_id(entry["category_id"]))
                self.indices_by_image[_normalize_id(entry["image_id"])].append(index)
            except ENTRY_ERRORS as error:
                self._add_error("annotations", index, format_entry_error(error))

    def _parse_categories(self) -> None:
        categories: dict[int | float | str, _Entry] = {}
        for index, entry in enumerate(self.content["categories"]):
            try:
                if (category_id := _normalize_id(entry["id"])) in categories:
                    raise ValueError("duplicate category id")
                categories[category_id] = dict(entry, name=parse_class_name("name", entry["name"]))
            except ENTRY_ERRORS as error:
                self._add_error("categories", index, format_entry_error(error))
        placeholder_ids = set(_iterate_placeholder_ids(categories)) - self.used_category_ids
        category_ids = sorted(
            categories.keys() - placeholder_ids, key=lambda i: (type(i) is str, i)
        )
        name_counts = Counter(categories[category_id]["name"] for category_id in category_ids)
        for category_id in category_ids:
            name = categories[category_id]["name"]
            if name_counts[name] > 1 and name not in RESERVED_LABELS:
                name = disambiguate_class_name(name, category_id)
            label = self.labels[category_id] = self.annotations.register_class(name)
            if label >= 0:
                name = self.annotations.classes[label]
                self.annotations.category_ids[name] = categories[category_id]["id"]
        self.annotations.case_sensitive_keys = find_case_sensitive_keys(self.annotations.classes)

    def _parse_images(self) -> None:
        directory = str(self.annotations.image_directory)
        image_ids: set[Hashable] = set()
        names_by_path: dict[str, str] = {}
        for index, entry in enumerate(self.content["images"]):
            try:
                if (image_id := _normalize_id(entry["id"])) in image_ids:
                    raise ValueError("duplicate image id")
                image_ids.add(image_id)
                size, name = parse_size(entry.get("width"), entry.get("height")), entry["file_name"]
                path = _find_image(directory, name)
                if path is None:
                    raise ValueError(f"{name} is not in {directory}")
                if names_by_path.setdefault(path, name) != name:
                    raise ValueError(f"{name} and {names_by_path[path]} both resolve to {path}")
            except ENTRY_ERRORS as error:
                self._add_error("images", index, format_entry_error(error))
            else:
                self.annotations.add_image(entry["id"], path, size, self._parse_objects(image_id))
        for annotated_id, indices in self.indices_by_image.items():
            for index in () if annotated_id in image_ids else indices:
                self._add_error("annotations", index, f"no image has id {annotated_id}")

    def _parse_objects(self, image_id: Hashable) -> list[Instance]:
        instances = []
        for index in self.indices_by_image.get(image_id, ()):
            try:
                instances.append(self._parse_object(self.content["annotations"][index]))
            except ENTRY_ERRORS as error:
                self._add_error("annotations", index, format_entry_error(error))
        return instances

    def _parse_object(self, entry: _Entry) -> Instance:
        label = self.labels.get(_normalize_id(entry["category_id"]))
        if label is None:
            raise ValueError(f"no category has id {entry['category_id']}")
        try:
            x, y, width, height = map(float, entry["bbox"] if type(entry["bbox"]) is list else ())
        except (TypeError, ValueError):
            raise ValueError(f"bbox must be [x, y, width, height], got {entry['bbox']}") from None
        box, segmentation = (x, y, width, height), _normalize_polygons(entry.get("segmentation"))
        is_crowd = entry.get("iscrowd") and parse_flag("iscrowd", entry["iscrowd"])
        ignore_mode = IgnoreMode.BOX if is_crowd else IgnoreMode.NONE
        if isinstance(attributes := entry.get("attributes"), dict):
            box = compute_rotated_bounds(box, float(attributes.get("rotation") or 0))
            if "occluded" in attributes and isinstance(segmentation, dict):
                ignore_mode = IgnoreMode.NONE  # CVAT exports every brush mask with iscrowd=1.
            ignore_mode = max(ignore_mode, parse_ignore_mode(attributes))
        if entry.get("ignore") and parse_flag("ignore", entry["ignore"]):
            ignore_mode = IgnoreMode.BOX_AND_PIXELS
        return Instance(label, box, segmentation, float(entry.get("area") or 0), ignore_mode)


def _normalize_id(value: object) -> int | float | str:
    """Return the id `value` as a dict key, so that 7, 7.0 and "7" give equal keys."""
    if isinstance(value, (int, float)):
        return value
    if isinstance(value, str):
        return int(value) if value.strip().isdecimal() else value
    raise TypeError(f"an id must be a number or a string, got {value!r}")


def _normalize_polygons(segmentation: Any) -> Segmentation | None:
    """Return `segmentation` with polygons as nested lists of numbers, or None if it is empty."""
    if segmentation == [[]] or not segmentation:
        return None
    if not isinstance(segmentation, list):
        return segmentation
    polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
    if polygons[0] and isinstance(polygons[0][0], str):
        return [list(map(float, polygon)) for polygon in polygons]
    return polygons


def _iterate_placeholder_ids(categories: dict[int | float | str, _Entry]) -> Iterator[Hashable]:
    """Yield the ids of Roboflow's parent category and of `__background__` in `categories`."""
    parent_names = {str(entry.get("supercategory")) for entry in categories.values()}
    for category_id, entry in categories.items():
        is_parent = entry.get("supercategory") == "none" and entry["name"] in parent_names
        if is_parent or entry["name"] == "__background__":
            yield category_id


def _find_image(directory: str, name: str) -> str | None:
    """Return the path of the image `name` in `directory`, or None if no such file exists.

    If `directory/name` does not exist, try the path suffixes of `name`, longest first.
    """
    if not isinstance(name, str):
        raise TypeError(f"file_name must be a string, got {name!r}")
    if os.path.isfile(path := os.path.join(directory, name)):
        return path
    names = name, unquote(name)  # Label Studio writes URLs.
    relative_names = [text.replace("\\", "/") for text in names]
    relative_names += [suffix for text in names for suffix in iterate_path_suffixes(text)]
    paths = (os.path.join(directory, relative_name) for relative_name in relative_names)
    return next(filter(os.path.isfile, paths), None)


def _find_image_directory(file: Path, images: list[object]) -> Path:
    """Return the standard directory near `file` that contains most of the first 20 `images`.

    On a tie, the directory with more exact path matches has precedence.
    """
    roots = [file.parent, file.absolute().parent.parent]
    if file.absolute().parent.name.lower() == "annotations":  # Its images may be masks.
        roots.reverse()
    candidates = [
        root / directory / subset
        for root in roots
        for subset in (file.stem.removeprefix("instances_"), "")
        for directory in ("", "images", "JPEGImages", "data")
    ]
    names = [str(entry.get("file_name")) for entry in images[:20] if isinstance(entry, dict)]

    def count_matches(directory: Path) -> tuple[int, int]:
        exact_count = sum(os.path.isfile(directory / name.replace("\\", "/")) for name in names)
        return sum(bool(_find_image(str(directory), name)) for name in names), exact_count

    return max(candidates, key=count_matches)
