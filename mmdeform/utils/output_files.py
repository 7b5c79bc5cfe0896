"""Overwrite protection: a command replaces only its own unmodified output files.

Any other existing file is protected. If a user-specified path is protected, `UserError` is raised.
If a default path is protected, a numeric suffix is added. The manifest in each directory has one
line per written file: the command, and the SHA-256 of the file's name and content.
"""

import contextlib
import functools
import hashlib
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

from ..errors import UserError
from .atomic_write import write_atomically

MANIFEST_NAME = ".mmdeform-outputs"
_MAX_STEM_BYTES = 200  # File systems allow 255 bytes, and suffixes are appended to the stem.


def iterate_numbered_directories(directory: Path) -> Iterator[Path]:
    """Yield `directory`, then `directory_2`, `directory_3` and so on."""
    yield directory
    for index in itertools.count(2):
        yield directory.with_name(f"{directory.name}_{index}")


def create_unique_directory(default_directory: Path) -> Path:
    """Create and return `default_directory`, with a numeric suffix if the path already exists.

    Concurrent processes get different directories.
    """
    for directory in iterate_numbered_directories(default_directory):
        with contextlib.suppress(FileExistsError):
            directory.mkdir(parents=True)
            break
    return directory


def create_directory_lock(directory: Path) -> filelock.BaseFileLock:
    """Create `directory`, and return its reentrant lock, which the OS releases at process exit.

    Acquiring the lock raises `filelock.Timeout` immediately if another process or thread holds it.
    """
    directory.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(directory.resolve() / ".lock", timeout=0, is_singleton=True)


def mark_generated_directory(directory: Path) -> None:
    """Create an empty manifest in `directory`, which marks all of its files as generated."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / MANIFEST_NAME).touch()


def exclude_generated_files(paths: Iterable[Path]) -> Iterator[Path]:
    """Yield the `paths` that are not unmodified outputs of an mmdeform command."""

    @functools.cache
    def read_hashes(directory: Path) -> set[bytes] | None:
        if not (directory / MANIFEST_NAME).exists():
            return None
        return {entry.rpartition(b" ")[2] for entry in _read_manifest(directory)}

    for path in paths:
        hashes = read_hashes(path.parent)
        has_manifest = hashes is not None and path.is_file()
        if not has_manifest or (hashes and _hash_file(path.name, path) not in hashes):
            yield path


def _read_manifest(directory: Path) -> set[bytes]:
    manifest_path = directory / MANIFEST_NAME
    return set(manifest_path.read_bytes().splitlines() if manifest_path.exists() else ())


def _hash_file(name: str, content_path: Path) -> bytes:
    with content_path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.sha256(os.fsencode(name) + b"/"))
    return digest.hexdigest().encode()


class OutputWriter:
    """An atomic writer for the output files of one `command`, such as "train".

    If `replace` is False, earlier outputs of `command` are also protected from overwriting.
    """

    def __init__(self, command: str, replace: bool = True) -> None:
        self.command, self.replace = command, replace
        self._get_manifest = functools.cache(_read_manifest)

    def require_writable(self, path: Path) -> Path:
        """Return `path` after creating its parent. Raise `UserError` if `path` is protected."""
        if not self._is_writable(path):
            raise UserError(
                f"{path} exists and is not an unchanged output of `{self.command}`. "
                "Remove it, or choose another path"
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def find_writable_path(self, default_path: Path) -> Path:
        """Return `default_path`, with a numeric suffix on its stem if the path is protected."""
        stems = iterate_numbered_directories(default_path.with_suffix(""))
        paths = (stem.with_name(stem.name + default_path.suffix) for stem in stems)
        return next(filter(self._is_writable, paths))

    @contextlib.contextmanager
    def stage_file(self, path: Path) -> Iterator[Path]:
        """Yield a temporary path, and rename it to `path` if the block raises no exception."""
        with write_atomically(self.require_writable(path)) as temporary_path:
            yield temporary_path
            self.require_writable(path)  # Another program may have created `path` in the block.
            self._record_file(path, temporary_path)

    def write_file(self, path: Path, content: bytes) -> None:
        """Write `content` to `path`. Raise `UserError` if `path` is protected."""
        with self.stage_file(path) as temporary_path:
            temporary_path.write_bytes(content)

    def write_default_file(self, default_path: Path, content: bytes) -> Path:
        """Write `content` to `find_writable_path(default_path)`, and return that path."""
        path = self.find_writable_path(default_path)
        self.write_file(path, content)
        return path

    def adopt_file(self, path: Path) -> None:
        """Record `path` in the manifest as an output of `command`, if the file exists."""
        if path.is_file():
            self._record_file(path, path)

    def owns_file(self, path: Path) -> bool:
        """Return whether `path` is an unchanged output of this command."""
        if path.is_symlink() or not path.is_file():
            return False
        manifest = self._get_manifest(path.parent)
        return bool(manifest) and self._create_entry(path, path) in manifest

    def _is_writable(self, path: Path) -> bool:
        return not os.path.lexists(path) or (self.replace and self.owns_file(path))

    def _create_entry(self, path: Path, content_path: Path) -> bytes:
        return b"%s %s" % (self.command.encode(), _hash_file(path.name, content_path))

    def _record_file(self, path: Path, content_path: Path) -> None:
        entry, manifest = self._create_entry(path, content_path), self._get_manifest(path.parent)
        if entry not in manifest:
            with open(path.parent / MANIFEST_NAME, "ab") as file:
                file.write(entry + b"\n")
            manifest.add(entry)


class UniqueNames:
    """A callable that returns the stem of a path, with a numeric suffix for a duplicate stem."""

    def __init__(self) -> None:
        self._used_names: set[str] = set()  # Case-folded, for case-insensitive file systems.
        self._duplicate_counts: Counter[str] = Counter()

    def __call__(self, path: str | Path) -> str:
        name = stem = os.fsencode(Path(path).stem)[:_MAX_STEM_BYTES].decode(errors="ignore")
        while name.casefold() in self._used_names:
            self._duplicate_counts[stem] += 1
            name = f"{stem}_{self._duplicate_counts[stem] + 1}"
        self._used_names.add(name.casefold())
        return name
