"""Supply compiled deformable extensions that are not installed. Does not import torch."""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

# Each supplied module re-exports the `__all__` of one module in `extensions`.
_IMPLEMENTATIONS = {
    "MultiScaleDeformableAttention": "deformable_detr",
    "_ext": "dcnv2",
    "DCNv3": "dcnv3",
    "DCNv4": "dcnv4",
    "DCNv4.ext": "dcnv4",
    "DCNv4.functions": "dcnv4",
    "DCNv4.functions.dcnv4_func": "dcnv4",
    "DCNv4.functions.flash_deform_attn_func": "dcnv4",
    "DCNv4.modules": "dcnv4",
    "DCNv4.modules.dcnv4": "dcnv4",
    "DCNv4.modules.flash_deform_attn": "dcnv4",
    "pkg_resources": "pkg_resources",
}
_DCNV3_VERSION = "1.1"  # Callers pass `remove_center` to versions above 1.0.


def _list_submodules(name: str) -> list[str]:
    return [child for child in _IMPLEMENTATIONS if child.rpartition(".")[0] == name]


class _ExtensionImporter(Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _IMPLEMENTATIONS:
            return None
        return ModuleSpec(name, self, is_package=bool(_list_submodules(name)))

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        source = importlib.import_module(f".extensions.{_IMPLEMENTATIONS[name]}", __package__)
        vars(module).update({key: getattr(source, key) for key in source.__all__})
        for child in _list_submodules(name):
            importlib.import_module(child)


_IMPORTER = _ExtensionImporter()


def register_extensions() -> None:
    """Make `MultiScaleDeformableAttention`, `DCNv3`, `DCNv4` and DCNv2's `_ext` importable.

    An installed module of the same name takes precedence.
    """
    if _IMPORTER in sys.meta_path:
        return
    sys.meta_path.append(_IMPORTER)
    # InternImage reads the version of DCNv3 from `pkg_resources` at import.
    pkg_resources = importlib.import_module("pkg_resources")
    get_installed_distribution = pkg_resources.get_distribution

    def get_distribution(name: str) -> object:
        spec = importlib.util.find_spec(name) if name == "DCNv3" else None
        if spec is not None and spec.loader is _IMPORTER:
            return SimpleNamespace(project_name=name, version=_DCNV3_VERSION)
        return get_installed_distribution(name)

    vars(pkg_resources)["get_distribution"] = get_distribution
