"""One mask file per image: in a directory per split, or in Pascal VOC's segmentation layout."""

from pathlib import Path

from mmdet.datasets import VOCDataset

from ...constants import IGNORE_INDEX
from ...errors import DataError
from ..annotations import Color, ImageEntry, MaskAnnotations
from ..classes import (
    BACKGROUND,
    IGNORED_CLASS_NAME,
    RESERVED_BACKGROUND_NAME,
    add_background_class,
    find_case_sensitive_keys,
    normalize_class_name,
)
from ..listing import IMAGE_SUFFIXES, ImageIndex, iterate_files, list_directory, list_subdirectories
from ..split_names import FilesBySplit, group_by_split, list_unassigned_siblings
from ..text_files import escape_surrogates, read_lines
from .base import ReadOptions
from .fields import record_errors
from .voc_lists import ImageSetFormat, find_image_directory, read_image_set

_VOC_MASK_DIRECTORY = "SegmentationClass"
_CLASS_LIST_NAMES = "classes.txt", "class_names.txt", "labelmap.txt"  # Default, labelme, CVAT.
_VOC_VOID_COLOR = 224, 224, 192


class MaskFiles(ImageSetFormat):
    """The mask format, which has one mask directory or `ImageSets/Segmentation` list per split."""

    layout = (
        "masks: DIR/images/SPLIT, DIR/annotations/SPLIT and DIR/classes.txt, or VOC's "
        "segmentation layout"
    )
    has_masks = True

    def find_splits(self, root: Path) -> FilesBySplit:
        # The segmentation sets of different years overlap.
        if image_sets := self.find_image_sets(root, "Segmentation", all_years=False):
            return image_sets
        if _contains_masks(mask_directory := _find_voc_mask_directory(root)):
            return dict(train=[mask_directory])
        return group_by_split(
            root, filter(_contains_masks, list_subdirectories(root / "annotations"))
        )

    def can_read(self, path: Path) -> bool:
        return path.is_dir() or path.parent.name == "Segmentation"

    def read_annotations(self, path: Path, options: ReadOptions) -> MaskAnnotations:
        parents, is_list = path.absolute().parents, not path.is_dir()
        is_voc = is_list or path.name.startswith(_VOC_MASK_DIRECTORY)
        root = parents[min(2 if is_list else 0 if is_voc else 1, len(parents) - 1)]
        default_directory = find_image_directory(root) if is_voc else root / "images" / path.name
        images = ImageIndex(options.image_directory or default_directory)
        masks = ImageIndex(_find_voc_mask_directory(root) if is_list else path, is_mask=True)
        annotations = MaskAnnotations(images.directory, *_read_classes([root, parents[0]], is_voc))
        annotations.case_sensitive_keys = find_case_sensitive_keys(annotations.classes)
        if is_list:
            stems = read_image_set(annotations, path, images.paths)
        else:  # VOC has masks for only some of its images.
            stems = sorted({*masks.paths, *(() if is_voc else images.paths)})
        annotations.labelled = any(stem in masks.paths for stem in stems)
        annotations.unassigned_paths = list(filter(_contains_masks, list_unassigned_siblings(path)))
        for stem in stems:
            with record_errors(annotations, path):
                image_path, mask_path = str(images.get_path(stem)), str(masks.get_path(stem))
                image = ImageEntry(escape_surrogates(stem), image_path, None, mask=mask_path)
                annotations.images.append(image)
        return annotations


def _find_voc_mask_directory(root: Path) -> Path:
    """Return `root/SegmentationClassPNG` if it exists, and otherwise `root/SegmentationClass`.

    Earlier labelme versions export their masks to `SegmentationClassPNG`.
    """
    png_directory = root / f"{_VOC_MASK_DIRECTORY}PNG"
    return png_directory if png_directory.is_dir() else root / _VOC_MASK_DIRECTORY


def _contains_masks(directory: Path) -> bool:
    return any(iterate_files(directory, IMAGE_SUFFIXES))


def _read_classes(directories: list[Path], is_voc: bool) -> tuple[list[str | None], list[Color]]:
    """Return the class names and colors, by mask value, from the class lists in `directories`."""
    paths = (path for directory in directories for path in list_directory(directory))
    files = [path for path in paths if path.name.lower() in _CLASS_LIST_NAMES]
    if not files and is_voc:
        return list(add_background_class(VOCDataset.METAINFO["classes"])), []
    if not files:
        raise DataError(f"{directories[0]} has no classes.txt: expected one class name per line")
    class_lists = list(map(_read_class_list, files))
    for file, (names, _) in zip(files, class_lists):
        if names != class_lists[0][0]:
            raise DataError(
                f"{files[0]} and {file} define different classes. Correct or remove either file"
            )
    return max(class_lists, key=lambda class_list: len(class_list[1]))


def _read_class_list(file: Path) -> tuple[list[str | None], list[Color]]:
    lines, is_label_map = read_lines(file), file.name.lower() == "labelmap.txt"
    names, colors = _parse_label_map(file, lines) if is_label_map else (lines, [])
    names = list(map(normalize_class_name, names))
    if len(names) > IGNORE_INDEX:
        raise DataError(f"{file}: has {len(names)} classes, expected at most {IGNORE_INDEX}")
    for index, name in enumerate(names or [""]):
        if not name or (name != IGNORED_CLASS_NAME and name in names[:index]):
            raise DataError(f"{file}: the name of class {index}, {name!r}, is blank or a duplicate")
    reserved_names = {IGNORED_CLASS_NAME: None, RESERVED_BACKGROUND_NAME: BACKGROUND}
    return [reserved_names.get(name, name) for name in names], colors


def _parse_label_map(file: Path, lines: list[str]) -> tuple[list[str], list[Color]]:
    """Return the names and colors in `lines`, of the form `name:red,green,blue:parts:actions`."""
    names_by_color: dict[Color, str] = {}
    for line in lines:
        if not line or line.startswith("#"):
            continue
        try:
            name, color_text = line.rsplit(":", 3)[:2]
            red, green, blue = bytes(map(int, color_text.split(",")))
        except ValueError:
            raise DataError(f"{file}: expected NAME:RED,GREEN,BLUE::, got {line!r}") from None
        if (color := (red, green, blue)) in names_by_color:
            raise DataError(f"{file}: {name} and {names_by_color[color]} both have color {color}")
        is_void = (name, color) == ("ignored", _VOC_VOID_COLOR)
        names_by_color[color] = IGNORED_CLASS_NAME if is_void else name
    return list(names_by_color.values()), list(names_by_color)
