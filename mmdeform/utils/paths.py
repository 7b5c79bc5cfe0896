"""Locate the built-in configs."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# `configs` is inside the package in a wheel, and next to it in a source checkout.
CONFIG_DIRECTORY = (
    _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
)


def list_builtin_configs() -> list[str]:
    """Return the sorted names of the built-in configs, such as "small/rfcn_dcn"."""
    paths = (
        path.relative_to(CONFIG_DIRECTORY).with_suffix("")
        for path in CONFIG_DIRECTORY.rglob("*.py")
    )
    return sorted(path.as_posix() for path in paths if not path.parts[0].startswith("_"))
