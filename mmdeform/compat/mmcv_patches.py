"""Patches to mmcv: its missing extension, its normalization layers, and installation errors."""

import importlib
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING

from ..errors import InstallError
from .import_hook import replace_function, run_after_import, run_around_import

if TYPE_CHECKING:
    from torch import nn


@run_around_import("mmengine.visualization", "mmcv")
def check_opencv_libraries() -> Iterator[None]:
    """Raise `InstallError` if importing OpenCV fails because a shared library is missing."""
    try:
        importlib.import_module("cv2")
    except ImportError as error:
        if "cannot open shared object file" not in str(error):
            raise
        raise InstallError(
            f"Cannot import OpenCV ({error}). Install its headless build:\n"
            "  pip uninstall -y opencv-python && pip install --force-reinstall --no-deps "
            "opencv-python-headless\n"
            "or install the missing libraries: apt-get install libgl1 libglib2.0-0"
        ) from None
    yield


@run_around_import("mmcv.ops")
def wrap_extension_errors() -> Iterator[None]:
    """Raise `InstallError` if `mmcv._ext` is compiled and importing `mmcv.ops` fails."""
    from .mmcv_extension import is_compiled

    try:
        yield
    except (AssertionError, ImportError) as error:
        if not is_compiled():
            raise
        raise InstallError(
            f"The compiled mmcv._ext is incompatible with mmcv's Python files or with torch "
            f"({error}). If mmcv-lite was installed over mmcv, run `pip uninstall mmcv-lite mmcv` "
            "and reinstall only one of these packages. To keep a compiled mmcv, install mmdeform "
            "with --no-deps"
        ) from None


@run_after_import("mmcv")
def patch_missing_extension(mmcv: ModuleType) -> None:
    """Install a stub for `mmcv._ext`, which mmcv-lite lacks and mmdet's imports require."""
    from .mmcv_extension import install_extension_stub

    install_extension_stub()


@run_after_import("mmcv.ops")
def patch_missing_operators(ops: ModuleType) -> None:
    """Replace the functions in `mmcv.ops` with mmdeform's versions if mmcv is not compiled."""
    from .mmcv_operators import replace_mmcv_functions

    replace_mmcv_functions()


@run_after_import("mmcv.cnn")
def patch_zero_eps(cnn: ModuleType) -> None:
    """Make `build_norm_layer` replace `eps=0`, which NAS-FCOS's configs set and torch rejects."""
    import torch

    upstream_build = cnn.build_norm_layer

    def build_norm_layer(cfg: dict, *args: object, **kwargs: object) -> "tuple[str, nn.Module]":
        if isinstance(cfg, dict) and cfg.get("eps") == 0:
            # This `eps` does not change a float32 variance above 1e-30.
            cfg = dict(cfg, eps=torch.finfo(torch.float32).tiny)
        return upstream_build(cfg, *args, **kwargs)

    replace_function(upstream_build, build_norm_layer)
