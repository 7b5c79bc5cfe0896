"""Pascal VOC boxes: `Annotations/NAME.xml`, `JPEGImages/NAME.jpg` and lists of names."""

from pathlib import Path
from xml.etree.ElementTree import Element

from ..annotations import BoxAnnotations
from ..classes import find_case_sensitive_keys
from ..instances import Instance
from ..listing import (
    ImageIndex,
    get_relative_stem,
    iterate_files,
    list_directory,
    list_subdirectories,
)
from ..split_names import FilesBySplit, group_by_split, has_split_name, list_unassigned_siblings
from ..text_files import escape_surrogates, read_xml
from .base import ReadOptions
from .fields import (
    compute_rotated_bounds,
    parse_class_name,
    parse_flag,
    parse_ignore_mode,
    parse_size,
    record_errors,
)
from .voc_lists import ImageSetFormat, find_image_directory, read_image_set


class VOC(ImageSetFormat):
    """The Pascal VOC format, which has one image list or one directory of XML files per split."""

    layout = "VOC: DIR/Annotations, DIR/JPEGImages and DIR/ImageSets/Main, or a VOCdevkit directory"

    def find_splits(self, root: Path) -> FilesBySplit:
        if image_sets := self.find_image_sets(root, "Main", all_years=True):
            return image_sets
        if _contains_xml(root / "Annotations"):
            splits = group_by_split(root, list_subdirectories(root / "Annotations"))
            return splits if len(splits) > 1 else dict(train=[root / "Annotations"])
        directories = list(filter(_contains_xml, list_subdirectories(root)))
        if not any(map(has_split_name, directories)) and list_directory(root, ".xml"):
            return dict(train=[root])
        paths = (
            path for path in directories if has_split_name(path) or list_directory(path, ".xml")
        )
        return group_by_split(root, paths)

    def can_read(self, path: Path) -> bool:
        if path.is_dir():
            return _contains_xml(path)
        is_list = path.suffix.lower() != ".json" and path.parent.name != "Segmentation"
        return is_list and _find_list_root(path) is not None

    def read_annotations(self, path: Path, options: ReadOptions) -> BoxAnnotations:
        xml_directory = _find_xml_directory(_find_list_root(path) or path)
        images = ImageIndex(options.image_directory or _find_images_for_xml(xml_directory))
        xml_files = iterate_files(xml_directory, ".xml")
        files = {get_relative_stem(xml_directory, file): file for file in xml_files}
        annotations = BoxAnnotations(images.directory)
        stems = list(files) if path.is_dir() else read_image_set(annotations, path, files)
        annotations.labelled = any(stem in files for stem in stems)
        annotations.unassigned_paths = list(filter(_contains_xml, list_unassigned_siblings(path)))
        for stem in stems:
            image_path = stem  # If the image is missing, its XML file is still validated.
            with record_errors(annotations, path):
                image_path = str(images.get_path(stem))
            file = files.get(stem) or xml_directory / f"{stem}.xml"
            with record_errors(annotations, file):
                root = read_xml(file)
                size = parse_size(_get_text(root, "size/width"), _get_text(root, "size/height"))
                instances = _parse_objects(annotations, file, root)
                annotations.add_image(escape_surrogates(stem), image_path, size, instances)
        return annotations

    def get_metrics(self) -> list[dict[str, str]]:
        return [dict(type="VOCScores")]


def _contains_xml(directory: Path) -> bool:
    return any(iterate_files(directory, ".xml"))


def _find_xml_directory(directory: Path) -> Path:
    """Return `directory/Annotations` (case-insensitive) if it exists, and otherwise `directory`."""
    subdirectories = list_subdirectories(directory)
    return next((path for path in subdirectories if path.name.lower() == "annotations"), directory)


def _find_list_root(path: Path) -> Path | None:
    """Return the VOC root directory that contains the list file `path`, or None if not found."""
    for directory in () if path.is_dir() else path.absolute().parents:
        if (directory / "JPEGImages").is_dir() or (directory / "Annotations").is_dir():
            return directory
    return None


def _find_images_for_xml(xml_directory: Path) -> Path:
    """Return the image directory for `xml_directory`. The default is `xml_directory` itself.

    `Annotations` maps to `JPEGImages`, and `Annotations/SPLIT` maps to `JPEGImages/SPLIT`.
    """
    xml_directory = xml_directory.absolute()
    for directory in (xml_directory, xml_directory.parent):
        images = find_image_directory(directory.parent) / xml_directory.relative_to(directory)
        if directory.name.lower() == "annotations" and images.is_dir():
            return images
    return xml_directory


def _get_text(element: Element, path: str) -> str:
    return element.findtext(path, "").strip()


def _parse_objects(annotations: BoxAnnotations, file: Path, root: Element) -> list[Instance]:
    if root.find("image/box") is not None or root.find("meta/task") is not None:
        raise ValueError("CVAT's native XML is not supported; export as COCO or Pascal VOC")
    elements = root.findall("object")
    if len(elements) != len(root.findall(".//object")):
        raise ValueError("every <object> must be a direct child of <annotation>")
    names = (_get_text(element, "name") for element in elements)
    annotations.case_sensitive_keys |= find_case_sensitive_keys(names)
    instances = []
    for index, element in enumerate(elements):
        with record_errors(annotations, f"{file}: object {index + 1}"):
            instances.append(_parse_object(annotations, element))
    return instances


def _parse_object(annotations: BoxAnnotations, element: Element) -> Instance:
    name = parse_class_name("name", element.findtext("name"))
    corners = []
    for path in ("bndbox/xmin", "bndbox/ymin", "bndbox/xmax", "bndbox/ymax"):
        if not (text := _get_text(element, path)):
            raise KeyError(path)
        corners.append(float(text) - 1)  # VOC coordinates are 1-based.
    x1, y1, x2, y2 = corners
    attributes = {
        _get_text(attribute, "name"): _get_text(attribute, "value")
        for attribute in element.findall("attributes/attribute")
    }
    box = compute_rotated_bounds((x1, y1, x2 - x1, y2 - y1), float(attributes.get("rotation") or 0))
    is_difficult = parse_flag("difficult", _get_text(element, "difficult"))
    ignore_mode = parse_ignore_mode(attributes | ({"difficult": "1"} if is_difficult else {}))
    return Instance(annotations.register_class(name), box, ignore_mode=ignore_mode)
