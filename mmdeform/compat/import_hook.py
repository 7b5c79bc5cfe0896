"""Run each patch when its upstream module is imported."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

Patch = Callable[[ModuleType], None]
ImportContext = Callable[[], Iterator[None]]

_PATCHES: dict[str, list[Patch]] = {}
_IMPORT_CONTEXTS: dict[str, ImportContext] = {}


def run_after_import(*module_names: str) -> Callable[[Patch], Patch]:
    """Return a decorator that registers a patch to run after each of `module_names` is imported."""

    def register_patch(patch: Patch) -> Patch:
        for name in module_names:
            _PATCHES.setdefault(name, []).append(patch)
        return patch

    return register_patch


def run_around_import(*module_names: str) -> Callable[[ImportContext], ImportContext]:
    """Return a decorator that registers a generator as the import context of `module_names`."""

    def register_context(context: ImportContext) -> ImportContext:
        _IMPORT_CONTEXTS.update(dict.fromkeys(module_names, context))
        return context

    return register_context


class _PatchingFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Python holds its global import lock here, so an import could deadlock another thread.
        if name not in _PATCHES and name not in _IMPORT_CONTEXTS:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                attach_patches(spec)
                return spec
        return None


def install_finder() -> None:
    """Patch the already imported upstream modules, and install a finder for later imports."""
    sys.meta_path.insert(0, _PatchingFinder())
    for name in [name for name in _PATCHES if name in sys.modules]:
        if sys.modules[name] is not None:  # None blocks an import.
            _apply_patches(importlib.import_module(name))  # Waits for an import in another thread.


def attach_patches(spec: ModuleSpec) -> None:
    """Make the loader of `spec` run the patches of the module that it executes."""
    if spec.loader is None:
        return
    execute = spec.loader.exec_module

    def execute_and_patch(module: ModuleType) -> None:
        context = _IMPORT_CONTEXTS.get(module.__name__)
        with contextlib.contextmanager(context)() if context else contextlib.nullcontext():
            execute(module)
        _apply_patches(module)

    spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]


def _apply_patches(module: ModuleType) -> None:
    for patch in _PATCHES.pop(module.__name__, []):
        patch(module)


def replace_function(original: Callable[..., object], replacement: Callable[..., object]) -> None:
    """Rebind `original` to `replacement` in every imported mmengine, mmcv and mmdet module."""
    for name, module in sys.modules.copy().items():
        is_upstream = name.partition(".")[0] in ("mmengine", "mmcv", "mmdet")
        if is_upstream and getattr(module, "__dict__", {}).get(original.__name__) is original:
            setattr(module, original.__name__, replacement)
