"""Match class names between annotation files, configs and checkpoints.

Names that differ only in case are one class, unless a single file or list contains both.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from .text_files import escape_surrogates

BACKGROUND = "background"
# labelme's reserved class names, which converters copy into the other formats.
IGNORED_CLASS_NAME, RESERVED_BACKGROUND_NAME = "__ignore__", "_background_"
_INVISIBLE_CHARACTERS = str.maketrans("\xa0\u2007\u202f", "   ", "\0\u200b\ufeff")


def normalize_class_name(name: str) -> str:
    """Return `name` in Unicode NFC, without surrounding whitespace or invisible characters."""
    name = name.translate(_INVISIBLE_CHARACTERS).strip()
    return escape_surrogates(unicodedata.normalize("NFC", name))


def _get_class_key(name: str) -> str:
    return re.sub(r" \(id [^()]*\)$", "", normalize_class_name(name)).casefold()


def disambiguate_class_name(name: str, category_id: object) -> str:
    """Return `name` with `category_id` appended, to distinguish categories with equal names."""
    return f"{name} (id {category_id})"


def find_case_sensitive_keys(names: Iterable[str]) -> set[str]:
    """Return the case-folded keys that more than one of `names` map to."""
    counts = Counter(map(_get_class_key, set(map(normalize_class_name, names))))
    return {key for key, count in counts.items() if count > 1}


def _get_class_identity(name: str, case_sensitive_keys: Collection[str]) -> str:
    key = _get_class_key(name)
    return normalize_class_name(name) if key in case_sensitive_keys else key


def deduplicate_classes(
    names: Iterable[str], case_sensitive_keys: Collection[str] = ()
) -> list[str]:
    """Return the first spelling of each class in `names`, in order."""
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(_get_class_identity(name, case_sensitive_keys), name)
    return list(spellings.values())


def map_names_to_labels(
    names: Iterable[str], classes: Sequence[str], case_sensitive_keys: Collection[str] = ()
) -> list[int]:
    """Return the index in `classes` of each name in `names`, or -1 for an unknown name."""
    keys = {*case_sensitive_keys, *find_case_sensitive_keys(classes)}
    labels = {_get_class_identity(name, keys): label for label, name in enumerate(classes)}
    return [labels.get(_get_class_identity(name, keys), -1) for name in names]


def is_same_class_set(first: Sequence[str], second: Sequence[str]) -> bool:
    """Return whether `first` and `second` name the same classes, in any order."""
    return sorted(map_names_to_labels(first, second)) == list(range(len(second)))


def add_background_class(classes: Sequence[str]) -> tuple[str, ...]:
    """Return `classes` with `BACKGROUND` prepended, unless `classes` already starts with it."""
    return tuple(classes) if BACKGROUND in classes[:1] else (BACKGROUND, *classes)
