"""A stub of the compiled extension `mmcv._ext`, which mmcv-lite lacks."""

import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import NoReturn

import torch
from torch import Tensor

from ..errors import UserError

_NAME = "mmcv._ext"


class MissingOperatorError(UserError, NotImplementedError):
    """The error raised when a model calls an operator that only compiled mmcv provides."""


def _add_box_offset(boxes: Tensor, offset: int) -> Tensor:
    """Return `boxes` with `offset` added to (x2, y2): mmcv's `offset=1` means inclusive ends."""
    return torch.cat([boxes[:, :2], boxes[:, 2:] + offset], 1).float() if offset else boxes.float()


class _ExtensionStub(ModuleType):
    @staticmethod
    def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
        import torchvision  # Deferred, because every import of mmcv imports this module.

        return torchvision.ops.nms(_add_box_offset(boxes, offset), scores.float(), iou_threshold)

    @staticmethod
    def softnms(
        boxes: Tensor, scores: Tensor, dets: Tensor, method: int, offset: int, **kwargs: float
    ) -> Tensor:
        from ..ops.soft_nms import METHODS, soft_nms

        indices, decayed_scores = soft_nms(
            _add_box_offset(boxes, offset), scores, METHODS[method], **kwargs
        )
        dets[: len(indices)] = torch.cat([boxes[indices], decayed_scores[:, None]], 1)
        return indices

    @staticmethod
    def nms_match(detections: Tensor, iou_threshold: float) -> list[list[int]]:
        from .mmcv_torch_operators import compute_nms_groups

        return compute_nms_groups(detections, iou_threshold)

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)

        def raise_missing_operator(*args: object, **kwargs: object) -> NoReturn:
            raise MissingOperatorError(
                f"this model requires mmcv's compiled operator '{name}', which mmdeform does not "
                "implement. Install a compiled mmcv instead of mmcv-lite"
            )

        return raise_missing_operator


def is_compiled() -> bool:
    """Return whether `mmcv._ext` is mmcv's compiled extension. mmcv must already be imported."""
    return not isinstance(sys.modules.get(_NAME), _ExtensionStub)


def install_extension_stub() -> None:
    """Add the stub to `sys.modules`, unless the compiled extension is installed."""
    if _NAME not in sys.modules and importlib.util.find_spec(_NAME) is None:
        stub = sys.modules[_NAME] = _ExtensionStub(_NAME)
        # mmengine's `mmcv_full_available` requires a spec with a loader.
        loader = importlib.machinery.SourceFileLoader(_NAME, __file__)
        stub.__spec__ = importlib.machinery.ModuleSpec(_NAME, loader)
