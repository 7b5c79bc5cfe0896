"""Warnings about dataset contents that are probably unintended, but do not stop a run."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path

from ..errors import DataError
from .box_split import BoxSplit
from .classes import map_names_to_labels
from .content_hash import compute_file_hash
from .listing import find_local_copy, format_truncated_list
from .split import Split
from .text_files import escape_surrogates, read_bytes

_PREFIX_BYTES = 8192


def collect_data_warnings(
    train_splits: Sequence[Split],
    evaluated_splits: Sequence[Split],
    classes: Sequence[str],
) -> list[str]:
    """Return the warnings for training on `train_splits` and evaluating on `evaluated_splits`."""
    warnings = []
    box_splits = [split for split in train_splits if isinstance(split, BoxSplit)]
    box_counts = [split.count_boxes(include_ignored=False) for split in box_splits]
    names = [name for counts in box_counts for name, count in counts.items() if count]
    labels = set(map_names_to_labels(names, classes))
    empty_classes = [name for label, name in enumerate(classes) if label not in labels]
    if box_splits and empty_classes:
        warnings.append(f"no training boxes for the classes {format_truncated_list(empty_classes)}")

    splits = [*train_splits, *evaluated_splits]
    parts = [part for split in splits for part in split.parts]
    warnings += dict.fromkeys(warning for part in parts for warning in part.warnings)
    warnings += dict.fromkeys(
        warning for split in splits for warning in _iterate_copy_warnings(split)
    )
    used_paths = {file.absolute() for split in splits for file in split.source.files}
    unassigned_paths = {path.absolute() for part in parts for path in part.unassigned_paths}
    if unused_paths := sorted(unassigned_paths - used_paths):
        listing = format_truncated_list(unused_paths, 5)
        warnings.append(f"these annotations are in no split and are not used: {listing}")

    if not any(part.errors for part in parts):  # With errors, no holdout has been applied.
        path_counts = Counter(image.path for split in train_splits for image in split.images)
        if duplicates := [path for path, count in path_counts.items() if count > 1]:
            listing = format_truncated_list(duplicates, 3)
            warnings.append(f"{len(duplicates)} training image(s) are listed twice: {listing}")
        warnings += collect_leakage_warnings(train_splits, evaluated_splits)
    return list(map(escape_surrogates, warnings))


def _iterate_copy_warnings(split: Split) -> Iterator[str]:
    """Yield a warning for each file of `split` whose first image has an unused local copy."""
    for part, file in zip(split.parts, split.source.files):
        # With absolute image paths, the default image directory need not exist.
        directory = part.image_directory
        directory = directory if directory.is_dir() else directory.parent
        for image in part.images[:1]:
            if local_copy := find_local_copy(Path(image.path), directory):
                yield (
                    f"{file}: {image.path} is read, not {local_copy}. If the dataset was copied, "
                    "correct the image paths"
                )


def collect_leakage_warnings(
    train_splits: Sequence[Split], evaluated_splits: Sequence[Split]
) -> list[str]:
    """Return a warning for each of `evaluated_splits` that shares images with `train_splits`."""
    train_paths = {image.path for split in train_splits for image in split.images}
    evaluated_paths = {image.path for split in evaluated_splits for image in split.images}
    # Each comparison is more expensive than the last, and reads only the remaining candidates.
    for compute_key in (os.path.getsize, _hash_prefix, compute_file_hash):
        train_keys = _compute_keys(train_paths, compute_key)
        evaluated_keys = _compute_keys(evaluated_paths, compute_key)
        shared_keys = set(train_keys.values()) & set(evaluated_keys.values())
        train_paths = {path for path, key in train_keys.items() if key in shared_keys}
        evaluated_paths = {path for path, key in evaluated_keys.items() if key in shared_keys}
    warnings = []
    for split in evaluated_splits:
        if paths := [image.path for image in split.images if image.path in evaluated_paths]:
            warnings.append(
                f"{split}: {len(paths)} of {len(split.images)} evaluation images are also training "
                f"images, so the metrics are inflated: {format_truncated_list(paths, 3)}"
            )
    return list(dict.fromkeys(map(escape_surrogates, warnings)))


def _hash_prefix(path: str) -> int:
    return hash(read_bytes(Path(path), _PREFIX_BYTES))


def _compute_keys(
    paths: Iterable[str], compute_key: Callable[..., Hashable]
) -> dict[str, Hashable]:
    """Return `compute_key(path)` for each readable file of `paths`."""
    keys = {}
    for path in paths:
        with contextlib.suppress(DataError, OSError, ValueError):
            keys[path] = compute_key(path)
    return keys
