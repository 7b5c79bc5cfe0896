"""Discovery of the annotation files of each split, from `--data` and the per-split flags."""

import dataclasses
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import DataError
from .formats import FORMATS, Format, detect_format, yolo
from .formats.yolo_classes import YAML_SUFFIXES, find_class_files
from .listing import (
    IMAGE_SUFFIXES,
    format_truncated_list,
    iterate_files,
    list_directory,
    list_subdirectories,
    normalize_path,
)
from .split_names import FilesBySplit

_MAX_DESCRIBED_FILES, _MAX_DESCRIBED_DIRECTORIES = 200_000, 10
_MAX_WRAPPER_DEPTH = 8


@dataclasses.dataclass(frozen=True)
class Source:
    """The annotation files and the image directory of a split."""

    files: tuple[Path, ...]  # Annotation files or directories.
    images: Path | None = None  # The image directory, if it is not the format's default.
    holdout: str | None = None  # The holdout partition to use: "train" or "val".
    class_file: Path | None = None  # The YAML file or class list of a YOLO dataset.

    @classmethod
    def from_config(cls, dataset: Mapping[str, Any]) -> "Source":
        """Return the source that `dataset`, a dataset config, refers to."""
        root, files = Path(dataset.get("data_root") or ""), dataset["ann_file"]
        images = (dataset.get("data_prefix") or {}).get("img")
        return cls(
            tuple(root / file for file in ([files] if isinstance(files, (str, Path)) else files)),
            root / images if images else None,
            dataset.get("holdout"),
            root / dataset["class_file"] if dataset.get("class_file") else None,
        )

    def to_config(self) -> dict[str, Any]:
        """Return the dataset config keys that refer to this source, with absolute paths."""
        files = [str(file.absolute()) for file in self.files]
        return dict(
            type="SegmentationDataset" if self.format.has_masks else "DetectionDataset",
            data_root=None,
            ann_file=files[0] if len(files) == 1 else files,
            data_prefix=dict(img=str(self.images.absolute()) if self.images else ""),
            holdout=self.holdout,
            **({"class_file": str(self.class_file.absolute())} if self.class_file else {}),
        )

    @property
    def format(self) -> Format:
        """The annotation format of `files[0]`."""
        return detect_format(self.files[0], self.class_file)

    def split_holdout(self) -> dict[str, "Source"]:
        """Return the "train" and "val" partitions of this source."""
        return {split: dataclasses.replace(self, holdout=split) for split in ("train", "val")}


class _Layout(NamedTuple):
    """The result of searching the directory `root` for a dataset."""

    root: Path
    format: Format | None
    files: FilesBySplit
    class_file: Path | None = None


def find_sources(
    root: Path | None,
    annotations: Mapping[str, Path] = {},
    images: Mapping[str, Path] = {},
    masks_first: bool = False,
) -> dict[str, Source]:
    """Return the source of each split in `root`, a directory or a YOLO dataset's YAML file.

    `annotations` and `images` override the paths of a split, and may be relative to `root`. If
    `root` has both masks and boxes, `masks_first` selects the masks. If there is no "val" split,
    validation uses "test". If "test" is also missing, validation uses a holdout of "train".
    """
    layout = _detect_root_layout(root, masks_first) if root else None
    directory = root.parent if root and root.is_file() else root
    annotations = {split: _resolve_path(directory, path) for split, path in annotations.items()}
    images = {split: _resolve_path(directory, path) for split, path in images.items()}
    sources = _select_sources(layout, annotations) if layout else {}
    for split, path in annotations.items():
        is_inside = layout and normalize_path(path).is_relative_to(normalize_path(layout.root))
        class_file = layout.class_file if layout and is_inside and yolo.has_labels(path) else None
        sources[split] = Source((path,), class_file=class_file)
    if "val" not in sources and "test" in sources:
        sources["val"] = sources["test"]
        if directory := images.get("test") or images.get("val"):
            images = dict(val=directory, test=directory) | images
    for split, directory in images.items():
        if split not in sources:
            raise DataError(f"--{split}-images requires --{split}-ann: no {split} split was found")
        sources[split] = dataclasses.replace(sources[split], images=directory)
    if "val" not in sources and "train" in sources:
        return sources["train"].split_holdout()
    return sources


def _resolve_path(root: Path | None, path: Path) -> Path:
    """Return `root / path` if that path exists, and otherwise `path`.

    Raise `DataError` if both paths exist and refer to different files.
    """
    if root is None or not os.path.exists(root / path):
        return path
    if os.path.exists(path) and not path.samefile(root / path):
        raise DataError(
            f"{path} is ambiguous: both {path.absolute()} and {(root / path).absolute()} exist. "
            "Pass an absolute path"
        )
    return root / path


def _detect_root_layout(root: Path, masks_first: bool) -> _Layout:
    if os.path.isfile(root) and root.suffix.lower() in YAML_SUFFIXES:
        return _Layout(root.parent, detect_format(root, root), yolo.find_yaml_splits(root), root)
    if not os.path.isdir(root):
        raise DataError(f"--data {root} is not a directory or a YAML file. {_describe_layouts()}")
    layout = _detect_layout(root, masks_first)
    if layout.format is None or isinstance(layout.format, yolo.YOLO):
        class_files = find_class_files(layout.root)
        return layout._replace(class_file=class_files[0] if class_files else None)
    return layout


def _detect_layout(root: Path, masks_first: bool, depth: int = 0) -> _Layout:
    """Return the dataset layout in `root`, or in the only subdirectory of `root`.

    Extracting an archive often adds such a subdirectory.
    """
    layout = _Layout(root, None, {})
    for format in sorted(FORMATS, key=lambda format: format.has_masks != masks_first):
        if files := format.find_splits(root):
            layout = _Layout(root, format, files)
            break
    # A format that searches recursively reads a nested dataset as one training split.
    if layout.files in ({}, dict(train=[root])) and depth < _MAX_WRAPPER_DEPTH:
        subdirectories = list_subdirectories(root)
        if len(subdirectories) == 1 and not list_directory(root, IMAGE_SUFFIXES):
            inner_layout = _detect_layout(subdirectories[0], masks_first, depth + 1)
            if len(inner_layout.files) > len(layout.files):
                return inner_layout
    return layout


def _select_sources(layout: _Layout, annotations: Mapping[str, Path]) -> dict[str, Source]:
    """Return the splits of `layout` that `annotations` does not override."""
    if layout.format is None:
        if annotations:
            return {}
        raise DataError(
            f"{layout.root} contains no dataset in a supported layout. It has "
            f"{_describe_contents(layout.root)}\n{_describe_layouts()}"
        )
    overridden_paths = {os.path.realpath(path) for path in annotations.values()}
    candidates = {
        split: files
        for split, files in layout.format.select_splits(layout.files, annotations).items()
        if split not in annotations and overridden_paths.isdisjoint(map(os.path.realpath, files))
    }
    sources = {}
    for split, files in candidates.items():
        if len(files) == 1 or layout.format.can_concatenate(files):
            sources[split] = Source(tuple(files), class_file=layout.class_file)
        elif split != "test" or "val" not in {*candidates, *annotations}:  # "test" is optional.
            names = format_truncated_list([file.relative_to(layout.root) for file in files], 8)
            raise DataError(
                f"{layout.root} has several candidates for the {split} split ({names}). "
                f"Select one with --{split}-ann"
            )
    return sources


def _describe_layouts() -> str:
    layouts = "".join(f"\n  {format.layout}" for format in FORMATS)
    return (
        f"The supported layouts are:{layouts}\nExport a tool's native files as COCO. For another "
        "directory layout, pass --train-ann and --val-ann."
    )


def _describe_contents(root: Path) -> str:
    """Return a description of the file counts in `root`, by directory and suffix."""
    counts: dict[Path, Counter[str]] = defaultdict(Counter)
    paths = list(itertools.islice(iterate_files(root), _MAX_DESCRIBED_FILES))
    for path in paths:
        directory = Path(*path.parent.relative_to(root).parts[:3])
        counts[directory][path.suffix.lower() or "with no suffix"] += 1
    lines = [
        f"\n  {directory}: " + ", ".join(f"{n} {suffix}" for suffix, n in suffixes.most_common(4))
        for directory, suffixes in counts.items()
    ]
    if (omitted_count := len(lines) - _MAX_DESCRIBED_DIRECTORIES) > 0:
        lines[_MAX_DESCRIBED_DIRECTORIES:] = [f"\n  and {omitted_count} more directories"]
    if sum(suffixes[".txt"] for suffixes in counts.values()) > 3:
        lines.append("\nIf the .txt files are YOLO labels, add a classes.txt or a data.yaml.")
    if empty_files := [path for path in paths if os.path.isfile(path) and not path.stat().st_size]:
        lines.append(f"\nThese files are empty: {format_truncated_list(empty_files, 3)}")
    return "these files:" + "".join(lines) if lines else "no files."
