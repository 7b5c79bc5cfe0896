"""Directory listing that follows symlinks, skips system files and ignores the case of suffixes."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import DataError
from ..utils.output_files import exclude_generated_files

IMAGE_SUFFIXES = tuple(
    """.apng .avif .bmp .dib .gif .heic .heif .j2k .jfif .jp2 .jpe .jpeg .jpg .mpo .pbm .pcx .pgm
    .png .pnm .ppm .qoi .tga .tif .tiff .webp""".split()
)
MAX_DIRECTORY_DEPTH = 100
MAX_DIRECTORY_VISITS = 100  # Nested symlinks can multiply the paths to a directory exponentially.
_SYSTEM_NAMES = {
    *"$recycle.bin #recycle @eadir __macosx __pycache__ desktop.ini lost+found thumbs.db".split(),
    "system volume information",
}


def _scan_directory(directory: Path) -> list[os.DirEntry[str]]:
    """Return the sorted entries of `directory`, other than hidden and system files."""
    if not os.path.isdir(directory):
        return []
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    except OSError as error:
        raise DataError(f"{directory}: cannot list the directory: {error.strerror}") from None
    return [e for e in entries if e.name[0] != "." and e.name.lower() not in _SYSTEM_NAMES]


def list_directory(directory: Path, suffix: str | tuple[str, ...] = "") -> list[Path]:
    """Return the entries of `directory` that end in `suffix`, or [] if the directory is missing."""
    names = (entry.name for entry in _scan_directory(directory))
    return [directory / name for name in names if name.lower().endswith(suffix)]


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the directories directly in `directory`."""
    return [directory / entry.name for entry in _scan_directory(directory) if os.path.isdir(entry)]


def iterate_files(root: Path, suffix: str | tuple[str, ...] = "") -> Iterator[Path]:
    """Yield the files below `root` that end in `suffix`, in sorted order, skipping link cycles."""
    visit_counts: Counter[str] = Counter()

    def walk_directory(directory: Path, ancestors: tuple[str, ...]) -> Iterator[Path]:
        real_path = os.path.realpath(directory)
        if real_path in ancestors:
            return
        visit_counts[real_path] += 1
        if len(ancestors) > MAX_DIRECTORY_DEPTH:
            raise DataError(f"{root}: directory depth exceeds the limit of {MAX_DIRECTORY_DEPTH}")
        if visit_counts[real_path] > MAX_DIRECTORY_VISITS:
            raise DataError(
                f"{root}: symlinks reach {real_path} by more than {MAX_DIRECTORY_VISITS} paths"
            )
        for entry in _scan_directory(directory):
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                yield from walk_directory(directory / entry.name, (*ancestors, real_path))
            elif entry.name.lower().endswith(suffix):
                yield directory / entry.name

    return walk_directory(root, ())


def is_image(path: Path) -> bool:
    """Return whether `path` has the suffix of an image format."""
    return path.suffix.lower() in IMAGE_SUFFIXES


def iterate_images(root: Path) -> Iterator[Path]:
    """Yield the image files below `root`, other than outputs of mmdeform's commands."""
    return exclude_generated_files(iterate_files(root, IMAGE_SUFFIXES))


def get_relative_stem(directory: Path, path: Path) -> str:
    """Return `path` relative to `directory`, without its suffix: "day2/a" for `day2/a.jpg`."""
    return path.relative_to(directory).with_suffix("").as_posix()


def normalize_path(path: Path) -> Path:
    """Return `path` as an absolute path without "..", keeping its symlinks where possible."""
    lexical_path, real_path = os.path.abspath(path), os.path.realpath(path)
    return Path(lexical_path if os.path.realpath(lexical_path) == real_path else real_path)


def iterate_path_suffixes(path: str) -> Iterator[str]:
    """Yield "a/b/c", "b/c" and "c" for "/a/b/c", to locate a `path` from another machine."""
    parts = [part for part in path.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    parts = parts[-MAX_DIRECTORY_DEPTH:]
    return (os.sep.join(parts[start:]) for start in range(len(parts)))


def find_local_copy(path: Path, directory: Path) -> Path | None:
    """Return the longest path suffix of `path` that exists in `directory`, as a full path.

    Return None if `path` is inside `directory`, if no suffix exists, or if the suffix refers to the
    same file as `path`.
    """
    if normalize_path(path).is_relative_to(normalize_path(directory)):
        return None
    candidates = (directory / suffix for suffix in iterate_path_suffixes(str(path)))
    local_copy = next(filter(os.path.exists, candidates), None)
    return None if not local_copy or local_copy.samefile(path) else local_copy


class ImageIndex:
    """An index of the image files below `directory`, by relative stem. `is_mask` indexes masks."""

    def __init__(self, directory: Path, is_mask: bool = False) -> None:
        self.directory, self._file_type = directory, "mask" if is_mask else "image"
        self.paths: dict[str, list[Path]] = defaultdict(list)
        # Predicted masks are valid labels, so they are not excluded as generated files.
        paths = iterate_files(directory, IMAGE_SUFFIXES) if is_mask else iterate_images(directory)
        for path in paths:
            self.paths[get_relative_stem(directory, path)].append(path)

    def get_path(self, stem: str) -> Path:
        """Return the path for `stem`. Raise `ValueError` unless exactly one file matches."""
        paths = self.paths.get(stem, [])
        if not paths:
            raise ValueError(f"{self.directory} has no {self._file_type} named {stem}")
        if len(paths) > 1:
            raise ValueError(f"expected one {self._file_type}, got {format_truncated_list(paths)}")
        return paths[0]


def format_truncated_list(items: Sequence[object], max_count: int = 10) -> str:
    """Return the first `max_count` `items`, comma-separated, and the count of omitted items."""
    remainder = f" and {len(items) - max_count} more" if len(items) > max_count else ""
    return ", ".join(map(str, items[:max_count])) + remainder
