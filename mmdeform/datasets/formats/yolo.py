"""YOLO labels: one text file per image, one line per object, in fractions of the image size."""

import contextlib
import math
import os
import reprlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ...errors import DataError
from ..annotations import BoxAnnotations
from ..classes import find_case_sensitive_keys
from ..image_io import PREFER_UPRIGHT, Size, read_image_size
from ..instance_masks import compute_box_and_area
from ..instances import Instance
from ..listing import (
    get_relative_stem,
    is_image,
    iterate_files,
    iterate_images,
    iterate_path_suffixes,
    list_directory,
    list_subdirectories,
    normalize_path,
)
from ..split_names import FilesBySplit, group_by_split, has_split_name, list_unassigned_siblings
from ..text_files import escape_surrogates, read_lines
from .base import Format, ReadOptions
from .fields import record_errors
from .labelme import Labelme
from .yolo_classes import (
    YAML_SUFFIXES,
    ClassFile,
    find_class_files,
    find_class_lists,
    find_dataset_yaml,
    has_label_rows,
    is_class_list,
    merge_class_names,
    read_class_file,
)

_IMAGE_DIRECTORY_NAMES, _LABEL_DIRECTORY_NAMES = ("images", "jpegimages"), ("labels", "annotations")
_MAX_YAML_DISTANCE = 4  # The number of ancestors that are searched for a split's YAML file.
_MIN_COORDINATE, _MAX_COORDINATE = -0.5, 1.5  # Tools allow a box to extend beyond its image.
_MIN_POLYGON_FRACTION = 0.2  # At or below this fraction, polygons are probably malformed box rows.


class YOLO(Format):
    """The YOLO format, in which a split is a directory of images or labels, or an image list."""

    layout = "YOLO: DIR/data.yaml or DIR/classes.txt, with `images` and `labels` directories"

    def find_splits(self, root: Path) -> FilesBySplit:
        yaml_path = find_dataset_yaml(root)
        splits = find_yaml_splits(yaml_path) if yaml_path else _find_default_splits(root)
        if yaml_path and any(read_class_file(yaml_path).iterate_splits()):
            return splits
        paths = filter(has_labels, (path for paths in splits.values() for path in paths))
        return splits if any(find_class_files(root) or _find_class_files(p) for p in paths) else {}

    def can_concatenate(self, paths: list[Path]) -> bool:
        return True

    def can_read(self, path: Path) -> bool:
        if not path.is_dir():
            return has_labels(path)
        class_files = _find_class_files(path)
        if any(file.suffix.lower() in YAML_SUFFIXES for file in class_files):
            return True  # A test split may have no labels.
        return has_labels(path) and (bool(class_files) or not Labelme().can_read(path))

    def read_annotations(self, path: Path, options: ReadOptions) -> BoxAnnotations:
        default_directory = _find_image_directory(path) if path.is_dir() else path.parent
        annotations = BoxAnnotations(options.image_directory or default_directory)
        annotations.has_class_order, annotations.default_exif = True, PREFER_UPRIGHT
        matcher = _LabelMatcher(annotations)
        pairs = matcher.match_directory(path) if path.is_dir() else matcher.match_list(path)
        class_paths = [*_find_class_files(path, options.class_file), *matcher.class_lists]
        class_files = list(map(read_class_file, dict.fromkeys(map(normalize_path, class_paths))))
        if not class_files:
            hint = "" if path.is_dir() else ". Move a VOC list into its dataset's ImageSets/Main"
            raise DataError(f"{path}: no data.yaml or classes.txt defines the YOLO classes{hint}")
        parser = _LabelParser(annotations, class_files)
        annotations.labelled = any(pairs.values())
        for image, label_file in pairs.items():
            with record_errors(annotations, image):
                size = read_image_size(image, None, options.exif or PREFER_UPRIGHT)
                instances = parser.parse_file(label_file, size) if label_file else []
                stem = os.path.relpath(image.with_suffix(""), annotations.image_directory)
                image_id = escape_surrogates(stem.replace(os.sep, "/"))
                annotations.add_image(image_id, str(image), size, instances)
        annotations.warnings += class_files[0].collect_warnings()
        polygon_count = len(annotations.box_rows) - annotations.count_missing_segmentations()
        if 0 < polygon_count <= _MIN_POLYGON_FRACTION * len(annotations.box_rows):
            annotations.warnings.append(
                f"{path}: {polygon_count} row(s) among the boxes have more than 5 values, and are "
                "read as polygons. Check that they are not keypoints, or two joined rows"
            )
        if path.is_dir() and not class_files[0].settings:
            siblings = filter(Path.is_dir, list_unassigned_siblings(path))
            annotations.unassigned_paths = list(filter(has_labels, siblings))
        return annotations


def find_yaml_splits(yaml_path: Path) -> FilesBySplit:
    """Return the splits that `yaml_path` declares. Fall back to `_find_default_splits`."""
    class_file = read_class_file(yaml_path)
    splits = class_file.resolve_splits()
    if splits.get("val") == splits.get("train"):  # Ultralytics requires `val`, so it may be a copy.
        splits.pop("val", None)
    return splits or _find_default_splits(class_file.find_root() or yaml_path.parent)


def _find_default_splits(root: Path) -> FilesBySplit:
    """Return the splits in `root`, inferred from file and directory names.

    Search for lists such as `train.txt`, then for `images/SPLIT`, then for `SPLIT` directories. If
    no name matches, all images form the "train" split.
    """
    images = _find_subdirectory(root, _IMAGE_DIRECTORY_NAMES)
    image_lists = [
        file
        for file in filter(has_split_name, list_directory(root, ".txt"))
        if is_image(Path(next(filter(None, read_lines(file)), "")))
    ]
    for paths in (image_lists, list_subdirectories(images), list_subdirectories(root)):
        if split_paths := list(filter(has_split_name, paths)):
            return group_by_split(root, split_paths)
    return dict(train=[images if images.is_dir() else root])


def _find_subdirectory(directory: Path, names: tuple[str, ...]) -> Path:
    """Return the path of the first of `names` that exists in `directory`, ignoring case.

    If no name exists, return `directory / names[0]`.
    """
    paths = {path.name.lower(): path for path in list_directory(directory, names)}
    return next((paths[name] for name in names if name in paths), directory / names[0])


def _replace_directory(path: Path, old_names: tuple[str, ...], new_names: tuple[str, ...]) -> Path:
    """Return the directory that corresponds to `path` and is named by one of `new_names`.

    Try a subdirectory of `path` first. Then replace the last component of `path` that is in
    `old_names`. If no directory with a name in `new_names` exists, return `path`.
    """
    if (subdirectory := _find_subdirectory(path, new_names)).is_dir():
        return subdirectory
    absolute_path = path.absolute()
    for directory in [absolute_path, *absolute_path.parents]:
        if directory.name.lower() in old_names:
            sibling = _find_subdirectory(directory.parent, new_names)
            return sibling / absolute_path.relative_to(directory) if sibling.is_dir() else path
    return path


def _find_image_directory(path: Path) -> Path:
    directory = _replace_directory(path, _LABEL_DIRECTORY_NAMES, _IMAGE_DIRECTORY_NAMES)
    return directory if directory.is_dir() else path  # An unrelated ancestor may be `annotations`.


def _find_label_directory(path: Path) -> Path:
    return _replace_directory(path, _IMAGE_DIRECTORY_NAMES, _LABEL_DIRECTORY_NAMES)


def has_labels(path: Path) -> bool:
    """Return whether `path` may be an image list, or is a directory with YOLO label files."""
    if not os.path.isdir(path):
        return path.suffix.lower() == ".txt" and path.parent.name != "Segmentation"
    directories = dict.fromkeys([_find_label_directory(path), _find_image_directory(path)])
    return any(any(map(has_label_rows, iterate_files(path, ".txt"))) for path in directories)


def _find_class_files(path: Path, class_file: Path | None = None) -> list[Path]:
    """Return `class_file`, and the class files that describe the split at `path`.

    Search from the split's directory up to the parent of its `images` directory. A YAML file in a
    higher ancestor is included only if the file declares this split.
    """
    path = normalize_path(path)
    chain = [path, *path.parents] if path.is_dir() else list(path.parents)
    layout_names = _IMAGE_DIRECTORY_NAMES + _LABEL_DIRECTORY_NAMES
    depth = next((i + 1 for i, d in enumerate(chain[:3]) if d.name.lower() in layout_names), 0)
    directories = chain[: depth + 1]
    if path.is_dir() and (label_directory := _find_label_directory(path)) != path:
        directories += [label_directory, label_directory.parent]
    files = [class_file] if class_file else []
    selected_directory = normalize_path(class_file).parent if class_file else None
    for directory in dict.fromkeys(directories):
        # Skip other YAML files in the directory of `class_file`: the user did not select them.
        is_selected = directory == selected_directory
        files += find_class_lists(directory) if is_selected else find_class_files(directory)
    # In the `SPLIT/images` layout, the dataset's root is one level higher.
    root = chain[depth].parent if has_split_name(chain[depth]) else chain[depth]
    if class_file:
        return files + (find_class_lists(root) if root == selected_directory else [])
    for directory in chain[depth + 1 : _MAX_YAML_DISTANCE + 1]:
        with contextlib.suppress(DataError):  # An invalid file may belong to another dataset.
            if yaml_path := find_dataset_yaml(directory):
                splits = find_yaml_splits(yaml_path).values()
                if any(normalize_path(other) == path for paths in splits for other in paths):
                    return [yaml_path, *files]
    return files or find_class_lists(root)


class _LabelMatcher:
    """A matcher that pairs images with label files by stem, and adds errors to `annotations`."""

    def __init__(self, annotations: BoxAnnotations) -> None:
        self.annotations = annotations
        self.class_lists: list[Path] = []  # labelImg writes a list in each label directory.

    def match_directory(self, path: Path) -> dict[Path, Path | None]:
        """Return the label file, or None, of each image of the split directory `path`."""
        label_directory = _find_label_directory(path)
        pairs, errors = self._match_files(self.annotations.image_directory, label_directory)
        self.annotations.add_error(*errors)
        return pairs

    def match_list(self, list_file: Path) -> dict[Path, Path | None]:
        """Return the label file, or None, of each image that `list_file` names."""
        images_by_directory: dict[Path, list[Path]] = defaultdict(list)
        pairs: dict[Path, Path | None] = {}
        for image in self._iterate_listed_images(list_file):
            if image in pairs:
                self.annotations.add_error(f"{list_file}: lists {image} twice")
            pairs[image] = None
            images_by_directory[image.parent].append(image)
        for directory, images in images_by_directory.items():
            directory_pairs, errors = self._match_files(directory, _find_label_directory(directory))
            pairs.update({image: directory_pairs.get(image) for image in images})
            # If every listed image has labels, the errors concern only images that are not listed.
            if not all(map(pairs.get, images)):
                self.annotations.add_error(*errors)
        return pairs

    def _iterate_listed_images(self, list_file: Path) -> Iterator[Path]:
        directory = self.annotations.image_directory
        for line in filter(None, read_lines(list_file)):
            path = line.replace("\\", "/")
            # As in Ultralytics, "./" is the list's directory, and never the working directory.
            candidates = [directory / path, *([] if path.startswith("./") else [Path(path)])]
            if not (image := next(filter(os.path.isfile, candidates), None)):
                suffix_paths = (directory / suffix for suffix in iterate_path_suffixes(path))
                image = next(filter(os.path.isfile, suffix_paths), None)
            if image and is_image(image):
                yield normalize_path(image) if ".." in image.parts or image == Path(path) else image
            else:
                self.annotations.add_error(f"{list_file}: {line} is not an image in {directory}")

    def _match_files(
        self, image_directory: Path, label_directory: Path
    ) -> tuple[dict[Path, Path | None], list[str]]:
        """Return the label file of each image, and the errors for unmatched or ambiguous files."""
        images, label_files = defaultdict(list), defaultdict(list)
        for image in iterate_images(image_directory):
            images[get_relative_stem(image_directory, image).casefold()].append(image)
        for file in iterate_files(label_directory, ".txt"):
            if is_class_list(file):
                self.class_lists.append(file)
            else:
                label_files[get_relative_stem(label_directory, file).casefold()].append(file)
        errors = [
            f"{files[0]}: {image_directory} has no image with this name"
            for stem, files in label_files.items()
            if stem not in images and has_label_rows(files[0])
        ]
        pairs: dict[Path, Path | None] = {}
        for stem, paths in images.items():
            files = label_files.get(stem, [])
            if len(paths) == 1 and len(files) <= 1:
                pairs[paths[0]] = (
                    files[0] if files else _find_fallback_label_file(paths[0], label_directory)
                )
            elif len({path.stem for path in paths}) == len(paths) > 1:  # Stems differ in case.
                files_by_stem = {file.stem: file for file in files}
                pairs.update({path: files_by_stem.get(path.stem) for path in paths})
            else:
                names = ", ".join(map(str, paths + files))
                errors.append(f"{names}: expected one image and one label file with this stem")
        return pairs, errors


def _find_fallback_label_file(image: Path, label_directory: Path) -> Path | None:
    """Return the label file of `image` from a non-standard directory, or None if not found.

    Search the directory of `image`, and then `labels` if `label_directory` is `labels/SPLIT`.
    """
    directories = [image.parent]
    if label_directory.parent.name.lower() in _LABEL_DIRECTORY_NAMES:
        directories.append(label_directory.parent)
    files = filter(os.path.isfile, (path / f"{image.stem}.txt" for path in directories))
    return next(filter(has_label_rows, files), None)


class _LabelParser:
    """A parser of YOLO label files. It registers the classes of `class_files` in `annotations`."""

    def __init__(self, annotations: BoxAnnotations, class_files: list[ClassFile]) -> None:
        self.annotations, self.class_path = annotations, class_files[0].path
        self.labels = list(map(annotations.register_class, merge_class_names(class_files)))
        annotations.case_sensitive_keys = find_case_sensitive_keys(annotations.classes)
        match class_files[0].settings.get("kpt_shape", ["0", "0"]):
            case [str(), str()] as shape if all(n.isdecimal() and len(n) < 6 for n in shape):
                self.keypoint_value_count = math.prod(map(int, shape))
            case shape:
                raise DataError(
                    f"{self.class_path}: `kpt_shape` must be a list of two integers, "
                    f"got {reprlib.repr(shape)}"
                )

    def parse_file(self, file: Path, size: Size) -> list[Instance]:
        """Return the objects in `file`, in the pixels of an image of `size`."""
        instances = []
        for line_number, line in enumerate(read_lines(file), 1):
            if line:
                with record_errors(self.annotations, f"{file}: line {line_number}"):
                    instances.append(self._parse_row(self._remove_extra_fields(line.split()), size))
        return instances

    def _remove_extra_fields(self, fields: list[str]) -> list[str]:
        """Return `fields` without keypoints and without CVAT's trailing integer track id."""
        has_track_id = fields[-1].isdecimal() and len(fields) > 5
        if self.keypoint_value_count:
            box_field_count = len(fields) - self.keypoint_value_count
            if box_field_count == 5 or (box_field_count == 6 and has_track_id):
                return fields[:5]
            if len(fields) != 5:
                expected_count = 5 + self.keypoint_value_count
                raise ValueError(
                    f"has {len(fields)} values, but `kpt_shape` requires {expected_count}"
                )
        is_after_decimals = len(fields) == 6 or all("." in field for field in fields[1:-1])
        return (
            fields[:-1] if has_track_id and is_after_decimals and len(fields) % 2 == 0 else fields
        )

    def _parse_row(self, fields: list[str], size: Size) -> Instance:
        index, *coordinates = map(float, fields)
        if len(coordinates) < 4 or len(coordinates) % 2:
            raise ValueError(
                f"has {len(fields)} values. Expected a class index, and then 4 values for a box or "
                "(x, y) pairs for a polygon; a prediction's score is not accepted"
            )
        if not index.is_integer() or not 0 <= index < len(self.labels):
            raise ValueError(
                f"class index {index:g} is out of range: {self.class_path.name} defines indices 0 "
                f"to {len(self.labels) - 1}"
            )
        for value in coordinates:
            if not _MIN_COORDINATE <= value <= _MAX_COORDINATE:
                raise ValueError(f"coordinates must be fractions from 0 to 1, got {value:g}")
        label, points = self.labels[int(index)], np.reshape(coordinates, (-1, 2)) * size
        if len(points) == 2:
            (x, y), (width, height) = points.tolist()
            return Instance(label, (x - width / 2, y - height / 2, width, height))
        box, area = compute_box_and_area(points)
        return Instance(label, box, [points.ravel().tolist()], area)
