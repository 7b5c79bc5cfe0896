"""The ONNX exporters of the supported model types."""

from torch import nn

from ...errors import UserError
from .base import ModelExporter
from .fcn import FCNExporter
from .one_stage import OneStageExporter
from .two_stage import TwoStageExporter

_EXPORTERS = FCNExporter(), OneStageExporter(), TwoStageExporter()


def get_exporter(model: nn.Module) -> ModelExporter:
    """Return the exporter for `model`. Raise `UserError` if the model type is unsupported."""
    for exporter in _EXPORTERS:
        if isinstance(model, exporter.model_class):
            return exporter
    raise UserError(
        "ONNX export supports R-FCN, Faster R-CNN, Mask R-CNN, FCN, and one-stage detectors such "
        f"as RetinaNet, FCOS, ATSS and RTMDet; got {type(model).__name__}"
    )
