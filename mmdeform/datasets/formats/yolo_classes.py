"""The class files of a YOLO dataset: Ultralytics' YAML file, and plain class lists."""

import os
import re
import reprlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ...errors import DataError
from ..classes import disambiguate_class_name, normalize_class_name
from ..listing import find_local_copy, iterate_path_suffixes, list_directory, normalize_path
from ..split_names import FilesBySplit, infer_split_name
from ..text_files import MAX_YAML_NODES, read_lines, read_prefix, read_yaml

YAML_SUFFIXES = ".yaml", ".yml"
_CLASS_LIST_NAMES = "classes.txt", "class_names.txt", "_darknet.labels"
_SPLITS_BY_KEY = dict(train="train", val="val", valid="val", validation="val", test="test")
_ROBOFLOW_PATHS = "../valid/images", "../test/images"  # Exported even if the split is empty.
_YAML_NULLS = "", "~", "null", "Null", "NULL", "None"


class ClassFile(NamedTuple):
    """A parsed YAML file or class list."""

    path: Path
    names: list[str]  # Empty if a YAML file has only `nc`.
    class_count: int
    settings: dict[str, object]  # The YAML file's non-null items, with lowercase keys.

    def _get_root(self) -> str:
        root = self.settings.get("path", "")
        if not isinstance(root, str):
            raise DataError(f"{self.path}: `path` must be a string, got a {type(root).__name__}")
        return root.replace("\\", "/")

    def find_root(self) -> Path | None:
        """Return the directory that the `path` setting names, or None if it does not exist.

        The setting is resolved relative to this file, and then to the working directory.
        """
        candidates = self.path.parent / self._get_root(), Path(self._get_root())
        return next(filter(os.path.isdir, candidates), None)

    def iterate_splits(self) -> Iterator[tuple[str, str, Path | None]]:
        """Yield (split, declared path, existing path or None) for each path of each split."""
        for key in filter(_SPLITS_BY_KEY.__contains__, self.settings):
            value = self.settings[key]
            for path in value if isinstance(value, list) else [value]:
                if not isinstance(path, str):
                    raise DataError(f"{self.path}: `{key}` must be a path or a list of paths")
                if path not in _YAML_NULLS:
                    yield _SPLITS_BY_KEY[key], path, self._resolve_path(path.replace("\\", "/"))

    def _resolve_path(self, path: str) -> Path | None:
        """Return `path` resolved against the dataset root, or None if no such file exists.

        If `path` does not exist, try its suffixes that name the same split, longest first.
        """
        root, split = self.find_root(), infer_split_name(Path(path))
        declared_path = path if root else os.path.join(self._get_root(), path)
        root = root or self.path.parent
        suffixes = map(Path, iterate_path_suffixes(declared_path))
        candidates = [root / declared_path]
        candidates += [root / suffix for suffix in suffixes if infer_split_name(suffix) == split]
        return next(map(normalize_path, filter(os.path.exists, candidates)), None)

    def resolve_splits(self) -> FilesBySplit:
        """Return the existing paths of each split. Only the test split may be missing."""
        splits: FilesBySplit = {}
        declared_paths: dict[Path, str] = {}
        for split, declared_path, path in self.iterate_splits():
            if path is None:
                if split == "test" or declared_path in _ROBOFLOW_PATHS:
                    continue
                raise DataError(
                    f"{self.path}: {split} is {declared_path}, but neither that path nor a suffix "
                    f"of it exists in {self.find_root() or self.path.parent}"
                )
            other_path = declared_paths.setdefault(path, declared_path)
            if Path(other_path) != Path(declared_path):
                raise DataError(
                    f"{self.path}: {other_path} and {declared_path} both resolve to {path}"
                )
            if path not in splits.setdefault(split, []):
                splits[split].append(path)
        return splits

    def collect_warnings(self) -> list[str]:
        """Return a warning for each declared path that is missing, or has an unused local copy."""
        warnings = []
        for split, declared_path, path in self.iterate_splits():
            if path is None and declared_path not in _ROBOFLOW_PATHS:
                warnings.append(
                    f"{self.path}: {split} is {declared_path}, which does not exist and is not used"
                )
            elif path and (local_copy := find_local_copy(path, self.path.parent)):
                warnings.append(
                    f"{self.path}: {split} is read from {path}, not from {local_copy}. If the "
                    f"dataset was copied, correct `path` or `{split}` in this file"
                )
        return warnings


def has_label_rows(file: Path) -> bool:
    """Return whether a line near the start of `file` has a class and four numbers."""
    rows = (re.split(rb"[\s,;]+", line.strip()) for line in read_prefix(file, 4096).splitlines())
    return any(len(row) > 4 and all(re.match(rb"[-+.\d]", x) for x in row[1:5]) for row in rows)


def is_class_list(file: Path) -> bool:
    """Return whether `file` is a class list, not the label file of an image named `classes`."""
    has_list_name = file.name.lower() in _CLASS_LIST_NAMES or file.suffix.lower() == ".names"
    return (
        has_list_name
        and os.path.isfile(file)
        and file.stat().st_size > 0
        and not has_label_rows(file)
    )


def _is_dataset_yaml(file: Path) -> bool:
    """Return whether `file` has the key `names`, or the key `nc` and a `train` or `val` key."""
    content = read_prefix(file, 1 << 24) if os.path.isfile(file) else b""
    keys = set(re.findall(rb"\b(names|nc|train|val)\W?\s*:", content.lower()))
    return b"names" in keys or (b"nc" in keys and len(keys) > 1)


def find_dataset_yaml(directory: Path) -> Path | None:
    """Return the dataset YAML file in `directory`, or None if there is no such file.

    `data.yaml` has precedence. Raise `DataError` if several candidates remain.
    """
    files = list(filter(_is_dataset_yaml, list_directory(directory, YAML_SUFFIXES)))
    files = [file for file in files if file.stem.lower() == "data"] or files
    if len(files) > 1:
        names = " and ".join(file.name for file in files)
        raise DataError(
            f"{directory} has several dataset files, {names}. Select a file with --data"
        )
    return files[0] if files else None


def find_class_lists(directory: Path) -> list[Path]:
    """Return the class lists directly in `directory`."""
    return list(filter(is_class_list, list_directory(directory, (".txt", ".names", ".labels"))))


def find_class_files(directory: Path) -> list[Path]:
    """Return the paths of the dataset YAML file and of the class lists in `directory`."""
    return [*filter(None, [find_dataset_yaml(directory)]), *find_class_lists(directory)]


def read_class_file(path: Path) -> ClassFile:
    """Parse and validate the YAML file or class list at `path`."""
    if path.suffix.lower() not in YAML_SUFFIXES:
        names = _normalize_names(path, read_lines(path))
        return ClassFile(path, names, len(names), {})
    content = read_yaml(path)
    if not isinstance(content, dict):
        raise DataError(f"{path}: expected a YAML mapping with `names` or `nc`")
    settings = {key.lower(): value for key, value in content.items() if value not in _YAML_NULLS}
    declared_names, count = settings.get("names", []), settings.get("nc", "0")
    if isinstance(declared_names, dict):
        keys = [str(index) for index in range(len(declared_names))]
        if set(declared_names) != set(keys):
            raise DataError(f"{path}: the keys of `names` must be 0 to {len(keys) - 1}")
        declared_names = [declared_names[key] for key in keys]
    if not isinstance(declared_names, list) or not all(type(n) is str for n in declared_names):
        raise DataError(
            f"{path}: `names` must be a list of class names, or a mapping from class index to "
            f"name, got {reprlib.repr(declared_names)}"
        )
    if not isinstance(count, str) or not re.fullmatch(r"[0-9]{1,5}(\.0*)?", count):
        raise DataError(
            f"{path}: `nc` must be an integer below {MAX_YAML_NODES:,}, got {count!r:.80}"
        )
    names, class_count = _normalize_names(path, declared_names), int(float(count))
    if names and "nc" in settings and class_count != len(names):
        raise DataError(f"{path}: nc is {count}, but `names` has {len(names)} entries")
    if not names and not class_count:
        raise DataError(f"{path}: defines no class: expected `names` or `nc`")
    return ClassFile(path, names, len(names) or class_count, settings)


def _normalize_names(path: Path, names: list[str]) -> list[str]:
    names = list(map(normalize_class_name, names))
    if "" in names:
        raise DataError(f"{path}: the name of class {names.index('')} is blank")
    return names


def merge_class_names(files: Sequence[ClassFile]) -> list[str]:
    """Return the merged class names of `files`. Raise `DataError` if two files conflict.

    One list may be a prefix of another, because labelImg appends classes as they are first used.
    """
    longest = max(files, key=lambda file: len(file.names))
    for file in files:
        for index, (name, other_name) in enumerate(zip(file.names, longest.names)):
            if name.casefold() != other_name.casefold():
                raise DataError(
                    f"class {index} is {other_name!r} in {longest.path}, but {name!r} in "
                    f"{file.path}. Correct or remove one of these files"
                )
    primary = next((file for file in files if file.settings), longest)
    names = primary.names or longest.names
    names = [*names, *(f"class_{index}" for index in range(len(names), primary.class_count))]
    counts = Counter(names)
    return [disambiguate_class_name(n, i) if counts[n] > 1 else n for i, n in enumerate(names)]
