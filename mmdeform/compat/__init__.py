"""Patches that make mmengine, mmcv and mmdet work with current torch, Python and mmdeform.

Each patch runs when its upstream module is imported, so patches use function-level imports.
"""

import functools
from collections.abc import Callable

from . import import_hook, mmcv_patches, mmdet_patches, mmengine_patches, mmengine_training

__all__ = ["install_patches", "mmcv_patches", "mmdet_patches", "mmengine_training"]


def install_patches(register_modules: Callable[[], None]) -> None:
    """Patch the imported upstream modules, and install a hook that patches later imports.

    `register_modules` is called when a lookup in an mmdet registry fails.
    """
    patch = functools.partial(mmengine_patches.patch_registry_lookup, register_modules)
    import_hook.run_after_import("mmengine")(patch)
    import_hook.install_finder()
