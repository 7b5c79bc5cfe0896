"""Deformable convolutional networks for PyTorch and MMDetection.

Importing this package imports neither torch nor mmdet. Each public name is imported on first use,
and the mmdet components are registered when a lookup in an mmdet registry fails.
"""

import importlib
from typing import TYPE_CHECKING

from . import compat

if TYPE_CHECKING:
    from .apis import Predictor, ablate, evaluate, train
    from .integrations.registration import register_extensions
    from .integrations.replacement import replace_operators
    from .nn import make_deformable

__version__ = "0.3.3"
__all__ = [
    "Predictor",
    "ablate",
    "evaluate",
    "make_deformable",
    "register_all_modules",
    "register_extensions",
    "replace_operators",
    "train",
]

_MODULE_BY_NAME = {
    **dict.fromkeys(["Predictor", "ablate", "evaluate", "train"], "apis"),
    "make_deformable": "nn",
    "register_extensions": "integrations.registration",
    "replace_operators": "integrations.replacement",
}
_REGISTERING_PACKAGES = "models", "datasets", "evaluation", "checkpoints", "engine"


def register_all_modules() -> None:
    """Register every mmdeform component in mmdet's registries."""
    for package in _REGISTERING_PACKAGES:
        importlib.import_module(f"{__name__}.{package}")


def __getattr__(name: str) -> object:
    if name in _MODULE_BY_NAME:
        return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
    if name in (*_REGISTERING_PACKAGES, "analysis", "errors", "nn", "ops", "tracing"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


compat.install_patches(register_all_modules)
