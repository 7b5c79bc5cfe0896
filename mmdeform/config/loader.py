"""Find and read a config."""

import contextlib
import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import mmdet
from mmengine.config import Config

from ..errors import UserError
from ..utils.paths import CONFIG_DIRECTORY, list_builtin_configs
from .options import Options, apply_options, format_suggestion
from .traversal import (
    ConfigNode,
    flatten_config,
    get_type_name,
    map_config_values,
    normalize_value,
    walk_config_nodes,
)

type ConfigSource = str | os.PathLike[str] | Config

MMDET_CONFIG_DIRECTORY = Path(mmdet.__file__).parent / ".mim" / "configs"
_DIAGNOSTIC_HOOKS = "OffsetStatsHook", "PictureHook", "ReceptiveFieldHook"


def find_config(name: str) -> Path:
    """Return the path of the config `name`.

    `name` is a path, the name of a built-in config, or `mmdet::FAMILY/FILE.py`.
    """
    if Path(name).is_file():
        return Path(name)
    is_mmdet_config = name.startswith("mmdet::")
    root = MMDET_CONFIG_DIRECTORY if is_mmdet_config else CONFIG_DIRECTORY
    stem = name.removeprefix("mmdet::").removeprefix("mmdeform::").removeprefix("configs/")
    stem = stem.removesuffix(".py")
    if (root / f"{stem}.py").is_file():
        return root / f"{stem}.py"
    if is_mmdet_config:
        names = [f"mmdet::{path.relative_to(root).as_posix()}" for path in root.rglob("*.py")]
        raise UserError(f"config {name} was not found.{format_suggestion(stem, names)}")
    names = list_builtin_configs()
    raise UserError(
        f"config {name} was not found.{format_suggestion(stem, names)}\n"
        f"Built-in configs: {', '.join(names)}"
    )


def read_config(source: ConfigSource, options: Options | None = None) -> Config:
    """Return a new `Config` from `source`, with `options` merged as `--cfg-options` does."""
    if not isinstance(options or {}, Mapping):
        raise UserError(f"cfg_options must be a dict with dotted keys, got {options!r}")
    if isinstance(source, Config):
        cfg = copy.deepcopy(source)
    else:
        path = find_config(os.fspath(source))
        try:
            cfg = Config.fromfile(str(path))
        except Exception as error:
            raise UserError(f"{path}: {type(error).__name__}: {error}") from error
    if "model" not in cfg:
        raise UserError(f"config {cfg.filename} has no `model`")
    _restore_base_hooks(cfg)
    if options:
        apply_options(cfg, options)
    _normalize_values(cfg)
    return cfg


def _normalize_values(cfg: Config) -> None:
    """Convert the path objects and NumPy scalars in `cfg` to built-in types, in place.

    mmengine cannot write path objects or NumPy scalars to a config file.
    """
    for node in walk_config_nodes(cfg._cfg_dict):
        for key, value in node.items():
            if not any(walk_config_nodes(value)):
                normalized = map_config_values(value, normalize_value)
                if repr(flatten_config(normalized)) != repr(flatten_config(value)):
                    node[key] = normalized


def _restore_base_hooks(cfg: Config) -> None:
    """Append the base config's hooks to `cfg.custom_hooks` if it has only diagnostic hooks.

    mmengine replaces lists, so adding a diagnostic hook would otherwise remove inherited hooks,
    such as RTMDet's `EMAHook`.
    """
    path = Path(cfg.filename or "").resolve()
    is_user_file = path.is_file() and not path.is_relative_to(CONFIG_DIRECTORY)
    if is_user_file and _has_only_diagnostic_hooks(cfg.get("custom_hooks")):
        cfg.custom_hooks = [*cfg.custom_hooks, *_find_base_hooks(str(path))]


def _has_only_diagnostic_hooks(hooks: Sequence[ConfigNode] | None) -> bool:
    return bool(hooks) and all(get_type_name(hook) in _DIAGNOSTIC_HOOKS for hook in hooks or ())


def _find_base_hooks(filename: str) -> Iterator[ConfigNode]:
    for base in Config._get_base_files(filename):
        base_filename = Config._get_cfg_path(base, filename)[0]
        hooks = Config._file2dict(base_filename)[0].get("custom_hooks") or []
        if _has_only_diagnostic_hooks(hooks):
            hooks = _find_base_hooks(base_filename)
        yield from (hook for hook in hooks if get_type_name(hook) not in _DIAGNOSTIC_HOOKS)


@contextlib.contextmanager
def wrap_config_errors(config_name: str | None) -> Iterator[None]:
    """Convert the exceptions that an invalid config causes during a build into `UserError`."""
    try:
        yield
    except (AssertionError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"cannot build {config_name or 'the config'}: {type(error).__name__}: {error}\n"
            "Set MMDEFORM_TRACEBACK=1 to print the traceback."
        ) from error


def get_config_name(cfg: Config) -> str:
    """Return the stem of `cfg.filename`.

    For a built-in config, the name includes the subdirectory, as in `small/rfcn`.
    """
    path = Path(cfg.filename or "config").resolve().with_suffix("")
    if path.is_relative_to(CONFIG_DIRECTORY):
        return path.relative_to(CONFIG_DIRECTORY).as_posix()
    return path.name
