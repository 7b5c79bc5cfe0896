"""Patches to mmengine's package lookup, configs, registries, checkpoints and data structures."""

import importlib.util
import pickle
import pkgutil
import sysconfig
from collections.abc import Callable
from importlib.abc import Loader
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING

from ..utils.paths import CONFIG_DIRECTORY
from .import_hook import replace_function, run_after_import

if TYPE_CHECKING:
    from mmengine.registry import Registry


@run_after_import("mmengine")
def patch_package_lookup(mmengine: ModuleType) -> None:
    """Make mmengine resolve `mmdet::` without `pkg_resources`, which setuptools has removed."""

    def is_installed(package: str) -> bool:
        spec = importlib.util.find_spec(package)
        return spec is not None and spec.origin is not None

    def get_installed_path(package: str) -> str:
        spec = importlib.util.find_spec(package)
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError(f"package {package!r} is not installed")
        return str(Path(spec.origin).parent)

    if not is_installed("pkg_resources"):
        replace_function(mmengine.utils.is_installed, is_installed)
        replace_function(mmengine.utils.get_installed_path, get_installed_path)


@run_after_import("mmengine.utils.dl_utils.misc", "mmcv.utils.ext_loader")
def patch_find_loader(module: ModuleType) -> None:
    """Give `module` a replacement for `pkgutil.find_loader`, which Python 3.14 removed."""

    def find_loader(module_name: str) -> Loader | None:
        spec = importlib.util.find_spec(module_name)
        return None if spec is None else spec.loader

    # `pkgutil` itself is unchanged, because other packages may test for the function's absence.
    if not hasattr(pkgutil, "find_loader"):
        vars(module)["pkgutil"] = SimpleNamespace(find_loader=find_loader)


@run_after_import("mmengine")
def patch_config_scheme(mmengine: ModuleType) -> None:
    """Make mmengine resolve the `mmdeform::` prefix in a config's `_base_`."""
    upstream_get_path = mmengine.Config._get_cfg_path

    def get_config_path(cfg_path: str, filename: str) -> tuple[str, str | None]:
        if cfg_path.startswith("mmdeform::"):
            return str(CONFIG_DIRECTORY / cfg_path.removeprefix("mmdeform::")), None
        return upstream_get_path(cfg_path, filename)

    mmengine.Config._get_cfg_path = staticmethod(get_config_path)


def patch_registry_lookup(register_modules: Callable[[], None], mmengine: ModuleType) -> None:
    """Call `register_modules` when a lookup in an mmdet registry fails.

    Lazy registration avoids a name conflict in a project that registers its own `FCN` and uses no
    mmdeform type.
    """
    upstream_get = mmengine.Registry.get

    def get_component(self: "Registry", key: str) -> type | None:
        component = upstream_get(self, key)
        if component is None and (self.scope == "mmdet" or key == "SafeRunner"):
            register_modules()
            return upstream_get(self, key)
        return component

    mmengine.Registry.get = get_component


def _get_history_statistic(owner: type, name: str) -> Callable[..., object]:
    """Return `getattr(owner, name)`, only for the four statistics methods of `HistoryBuffer`."""
    from mmengine.logging import HistoryBuffer

    if owner is not HistoryBuffer or name not in ("min", "max", "mean", "current"):
        raise pickle.UnpicklingError(f"a checkpoint may not look up {name!r} on {owner!r}")
    return getattr(owner, name)


@run_after_import("mmengine.runner", "mmcv")
def allow_history_unpickling(module: ModuleType) -> None:
    """Let `torch.load(weights_only=True)` read the log history in mmengine's checkpoints."""
    import numpy as np
    import torch
    from mmengine.logging import HistoryBuffer

    dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}
    allowed: list = [HistoryBuffer, np.ndarray, np.dtype, *dtypes]
    allowed.append((_get_history_statistic, "builtins.getattr"))
    for name, value in (("_reconstruct", np.zeros(1)), ("scalar", np.float64(0))):
        for package in ("numpy.core", "numpy._core"):  # Checkpoints saved under NumPy 1 and 2.
            allowed.append((value.__reduce__()[0], f"{package}.multiarray.{name}"))
    torch.serialization.add_safe_globals(allowed)


@run_after_import("mmengine.runner")
def patch_collect_env(module: ModuleType) -> None:
    """Make `collect_env` succeed on Windows without Visual C++, where the compiler query fails."""
    from mmengine.utils.dl_utils import collect_env

    def collect_environment() -> dict[str, object]:
        try:
            return collect_env()
        except Exception:
            # If `CC` is set, mmengine runs it in a shell instead of querying setuptools.
            variables = sysconfig.get_config_vars()
            original = variables.copy()
            variables["CC"] = "exit"
            try:
                return collect_env()
            finally:
                del variables["CC"]
                variables.update(original)

    replace_function(collect_env, collect_environment)


@run_after_import("mmengine.structures")
def patch_index_types(structures: ModuleType) -> None:
    """Make `InstanceData` accept an index tensor on any device, not only on CPU and CUDA."""
    import torch

    class TensorOfDtype(type):
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, torch.Tensor) and value.dtype == vars(cls)["dtype"]

    bool_tensor = TensorOfDtype("BoolTensor", (), dict(dtype=torch.bool))
    long_tensor = TensorOfDtype("LongTensor", (), dict(dtype=torch.long))
    structures.instance_data.BoolTypeTensor |= bool_tensor
    structures.instance_data.IndexType |= bool_tensor | long_tensor
