"""Import mmdeform just before a process first executes mmengine, mmcv or mmdet.

mmdet's tools need mmdeform's patches before they read a config's `custom_imports`.
`mmdeform.pth` runs this file at every interpreter start, so this file defers its imports.
"""

import os
import sys


class _OpenMMLabFinder:
    def find_spec(self, name, path=None, target=None):
        # Python holds its global import lock here, so an import could deadlock another thread.
        if name not in ("mmengine", "mmcv", "mmdet"):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.loader is not None:
                    _import_mmdeform_on_load(spec)
                return spec
        return None


def _import_mmdeform_on_load(spec):
    """Make the loader of `spec` import mmdeform and attach its patches in `create_module`.

    `create_module` runs without the global import lock, before the module enters `sys.modules`.
    """
    loader, create_module = spec.loader, spec.loader.create_module

    def create_patched_module(spec):
        loader.create_module = create_module  # A zip archive's modules share one loader.
        try:
            import mmdeform  # Unlike a submodule import, this waits for another importing thread.
        except ModuleNotFoundError as error:
            if error.name != "mmdeform":
                raise
        else:
            mmdeform.compat.import_hook.attach_patches(spec)
        return create_module(spec)

    loader.create_module = create_patched_module


if not os.environ.get("MMDEFORM_NO_IMPORT_HOOK"):
    sys.meta_path.insert(0, _OpenMMLabFinder())
if os.environ.get("MMDEFORM_REGISTER_EXTENSIONS"):  # Set by `python -m mmdeform.integrations`.
    from mmdeform import register_extensions

    register_extensions()
