"""Replace the absolute paths in a checkpoint with placeholders.

The file `.mmdeform-paths` in the checkpoint's directory maps each placeholder to its path, so that
commands on the training machine still find the dataset.
"""

import hashlib
import json
import os
from pathlib import Path

from ..config.traversal import ConfigNode, map_config_values
from ..utils.atomic_write import encode_json
from ..utils.output_files import OutputWriter

_PATH_MAP_NAME = ".mmdeform-paths"
_CWD_PREFIX = "<cwd>/"


def redact_paths(record: ConfigNode) -> tuple[ConfigNode, dict[str, str]]:
    """Return a copy of `record` with placeholders for absolute paths, and the path map.

    The path map is a dict from each placeholder to its path.
    """
    paths: dict[str, str] = {}

    def redact_value(value: object) -> object:
        # A class name may look like a path, as Open Images' "/m/01g317" does.
        if not isinstance(value, str) or not os.path.isabs(value) or value in record["classes"]:
            return value
        placeholder = _create_placeholder(Path(value))
        paths[placeholder] = value
        return placeholder

    return map_config_values(record, redact_value), paths


def _create_placeholder(path: Path) -> str:
    directory = Path.cwd()
    # Relative to a parent of the home directory, a path would still contain the user name.
    if path.is_relative_to(directory) and directory not in Path("~").expanduser().parents:
        return _CWD_PREFIX + path.relative_to(directory).as_posix()
    return (
        f"<path-{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}>/{path.name * path.is_file()}"
    )


def restore_paths(record: ConfigNode, checkpoint_directory: Path) -> ConfigNode:
    """Return a copy of `record` in which each known placeholder is replaced by its path.

    The path map is read from `checkpoint_directory`.
    """
    paths = _read_path_map(checkpoint_directory)

    def restore_value(value: object) -> object:
        if not isinstance(value, str) or value in record["classes"]:
            return value
        if value in paths and os.path.exists(paths[value]):
            return paths[value]
        if value.startswith(_CWD_PREFIX):
            return os.path.abspath(value.removeprefix(_CWD_PREFIX))
        return paths.get(value, value)

    return map_config_values(record, restore_value)


def _read_path_map(directory: Path) -> dict[str, str]:
    """Return the path map in `directory`, or {} if the file is missing or is not valid JSON."""
    path = directory / _PATH_MAP_NAME
    try:
        return json.loads(path.read_bytes()) if os.path.isfile(path) else {}
    except ValueError:
        return {}


def write_path_map(directory: Path, paths: dict[str, str]) -> None:
    """Merge `paths` into the path map in `directory`.

    Existing entries are kept, because earlier checkpoints may refer to them.
    """
    writer, path = OutputWriter("train"), directory / _PATH_MAP_NAME
    writer.adopt_file(path)
    writer.write_file(path, encode_json(_read_path_map(directory) | paths, indent=2))
