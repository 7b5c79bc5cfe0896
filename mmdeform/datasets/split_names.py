"""Inference of the split that a file or directory belongs to, from its name."""

import re
from collections.abc import Iterable
from pathlib import Path

from .listing import list_directory

SPLITS = "train", "val", "test"
FilesBySplit = dict[str, list[Path]]
_NAME_PATTERNS = dict(train="train(val|ing)?", val="val(id(ation)?)?", test="test(ing)?")


def infer_split_name(path: Path) -> str | None:
    """Return the split named by the last matching word in the last two components of `path`."""
    for word in reversed(re.findall("[a-z]+", "/".join(path.parts[-2:]).lower())):
        for split, pattern in _NAME_PATTERNS.items():
            if re.fullmatch(f"(mini)?{pattern}(s|set|data)?", word):
                return split
    return None


def has_split_name(path: Path) -> bool:
    """Return whether the last component of `path` names a split."""
    return infer_split_name(Path(path.name)) is not None


def list_unassigned_siblings(path: Path) -> list[Path]:
    """Return the siblings of `path` without a split name, or [] if `path` has no split name."""
    siblings = list_directory(path.parent) if has_split_name(path) else []
    return [sibling for sibling in siblings if not has_split_name(sibling)]


def group_by_split(root: Path, paths: Iterable[Path]) -> FilesBySplit:
    """Return `paths` grouped by the split name in their path relative to `root`.

    Paths without a split name form the "train" group if no other path belongs to "train".
    """
    groups: FilesBySplit = {}
    for path in paths:
        groups.setdefault(infer_split_name(path.relative_to(root)) or "", []).append(path)
    if unassigned_paths := groups.pop("", None):
        groups.setdefault("train", unassigned_paths)
    return groups
