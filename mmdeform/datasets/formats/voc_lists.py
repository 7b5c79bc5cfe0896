"""Pascal VOC's image sets: the lists of image names in `ImageSets`, for boxes and for masks."""

import re
from collections import Counter
from collections.abc import Container, Mapping
from pathlib import Path

from ..annotations import Annotations
from ..listing import IMAGE_SUFFIXES, list_directory
from ..split_names import FilesBySplit
from ..text_files import read_lines
from .base import Format

_SPLITS_BY_STEM = dict(trainval="trainval", train="train", default="train", test="test")
_SPLITS_BY_STEM.update(val="val", valid="val", validation="val")


class ImageSetFormat(Format):
    """A format whose splits may be lists in `ImageSets/TASK`."""

    def find_image_sets(self, root: Path, task: str, all_years: bool) -> FilesBySplit:
        """Return the image lists in `ImageSets/{task}` below `root`, by split.

        With `all_years`, a training split has the lists of all VOC years, and an evaluation split
        has the list of the earliest year. Otherwise, only the latest year is used.
        """
        directories = [root, *sorted(root.glob("VOC*")), *sorted(root.glob("VOCdevkit/VOC*"))]
        years = [list_directory(path / "ImageSets" / task, ".txt") for path in directories]
        years = [files for files in years if files]
        splits: FilesBySplit = {}
        for files in years if all_years else years[-1:]:
            for file in files:
                if split := _SPLITS_BY_STEM.get(file.stem.lower()):
                    splits.setdefault(split, []).append(file)
        return {split: files if "train" in split else files[:1] for split, files in splits.items()}

    def select_splits(self, files: FilesBySplit, overrides: Mapping[str, Path]) -> FilesBySplit:
        """Return `files` with "trainval" renamed to "train" or removed, given the `overrides`.

        "trainval" includes the "val" images, so "val" is removed if "trainval" is used for
        training.
        """
        files = dict(files)
        trainval = files.pop("trainval", None)
        if trainval and "train" not in overrides:
            uses_val = "val" in overrides or ("val" in files and "test" not in {*files, *overrides})
            if not (uses_val and "train" in files):
                files["train"] = trainval
                files.pop("val", None)
        elif "train" in overrides and overrides["train"].stem.lower() == "trainval":
            files.pop("val", None)
        return files

    def can_concatenate(self, paths: list[Path]) -> bool:
        year_directories = {path.parent for path in paths if not path.is_dir()}
        return len(year_directories) == len(paths)


def read_image_set(annotations: Annotations, file: Path, known_stems: Container[str]) -> list[str]:
    """Return the image stems in `file`, and add an error to `annotations` for each duplicate.

    The label column (1, 0 or -1) of a per-class list is removed.
    """
    lines = [line.replace("\\", "/") for line in read_lines(file) if line]
    has_label_column = all(re.search(r"\s(-1|0|1)$", line) for line in lines)
    if has_label_column and not all(line in known_stems for line in lines):
        lines = [line.rsplit(None, 1)[0] for line in lines]
    counts = Counter(line if line in known_stems else _remove_image_suffix(line) for line in lines)
    for stem, count in counts.items():
        if count > 1:
            annotations.add_error(f"{file}: lists {stem} twice")
    return list(counts)


def _remove_image_suffix(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def find_image_directory(root: Path) -> Path:
    """Return `root/JPEGImages`, or Label Studio's `root/images` if only the latter exists."""
    standard, alternative = root / "JPEGImages", root / "images"
    return alternative if alternative.is_dir() and not standard.is_dir() else standard
