"""The interface that the exporter of each model type implements."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx
from mmdet.structures import DetDataSample
from torch import nn

from ..preprocessing import InputShape


class Network(NamedTuple):
    """The `module` that torch exports, and an optional ONNX graph that runs after it.

    `module` and `postprocessing` receive the outputs of `build_preprocessing` by name.
    `postprocessing` also receives the outputs of `module`.
    `functions` define the non-standard operators that `module` emits.
    """

    module: nn.Module
    input_names: list[str]
    output_names: list[str]
    postprocessing: onnx.ModelProto | None = None
    functions: Sequence[onnx.FunctionProto] = ()


class ModelExporter[Model: nn.Module](abc.ABC):
    model_class: type[Model]
    prediction_unit: str  # The plural noun for an element of `match_predictions`.
    min_match_fraction: float

    @abc.abstractmethod
    def build_network(self, model: Model, shape: InputShape) -> Network:
        """Return the network for inputs of `shape`. Raise `UserError` for unsupported options."""

    @abc.abstractmethod
    def match_predictions(self, expected: DetDataSample, outputs: list[np.ndarray]) -> np.ndarray:
        """Return whether each prediction in `expected` and `outputs` occurs in both results.

        `outputs` are the ONNX outputs for one image, without a batch axis.
        """

    def remove_score_thresholds(self, model: Model) -> None:  # noqa: B027
        """Configure `model` to return predictions for any image."""
