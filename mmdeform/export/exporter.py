"""Export a model to ONNX, and compare the predictions of ONNX Runtime and torch."""

import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import cv2
import numpy as np
import onnx
import onnxruntime
import torch
from mmdet.structures import DetDataSample
from mmengine.model import BaseModel, ImgDataPreprocessor
from onnxruntime.capi import onnxruntime_pybind11_state as runtime_errors
from torch import Tensor

from ..config.traversal import ConfigNode
from ..datasets.synthetic import IMAGE_SIZE, generate_scene
from ..errors import UserError
from .model_types import get_exporter
from .onnx_model import build_onnx_model
from .pipeline import parse_pipeline
from .preprocessing import InputRange, InputShape, build_preprocessing

type PredictFunction = Callable[[np.ndarray], DetDataSample]

_DYNAMIC_EXAMPLE_SHAPE = 1, 3, 256, 320  # torch specializes a feature map whose size is 1.
_RUNTIME_ERRORS = (
    runtime_errors.Fail,
    runtime_errors.InvalidArgument,
    runtime_errors.InvalidGraph,
    runtime_errors.NotImplemented,
    runtime_errors.RuntimeException,
)


class ExportSource(NamedTuple):
    model: BaseModel
    pipeline: list[ConfigNode]
    predict: PredictFunction  # Runs `pipeline` and `model` in torch.
    input_range: InputRange
    metadata: dict[str, object]  # Stored in the ONNX model, with each value as JSON.


def export_verified_model(source: ExportSource, shape: InputShape) -> tuple[onnx.ModelProto, str]:
    """Return the ONNX model of `source` for inputs of `shape`, and a parity check summary.

    Raise `UserError` if too few predictions match between ONNX Runtime and torch. If nothing is
    detected in the test images, the score thresholds of `source.model` are removed in place.
    """
    job = _ExportJob(source, shape)
    exporter, onnx_model = job.exporter, job.build_model()
    matches, conditions = job.match_predictions(onnx_model), f"in {len(job.images)} test images"
    if not matches.size:
        exporter.remove_score_thresholds(source.model)
        matches = job.match_predictions(job.build_model())
        conditions += ", with no score threshold"
    summary = (
        f"ONNX Runtime and torch agree on {matches.sum():,} of {matches.size:,} "
        f"{exporter.prediction_unit} {conditions}"
    )
    if not matches.size or matches.mean() < exporter.min_match_fraction:
        raise UserError(
            f"no file was written: {summary}; expected at least {exporter.min_match_fraction:.1%}"
        )
    metadata = {key: json.dumps(value) for key, value in source.metadata.items()}
    onnx.helper.set_model_props(onnx_model, metadata)
    return onnx_model, summary


class _ExportJob:
    def __init__(self, source: ExportSource, shape: InputShape) -> None:
        self.source, self.shape, self.exporter = source, shape, get_exporter(source.model)
        self.geometry = parse_pipeline(source.pipeline)
        self.preprocessor = source.model.data_preprocessor
        if not isinstance(self.preprocessor, ImgDataPreprocessor):
            raise UserError(
                "ONNX export requires model.data_preprocessor.type='DetDataPreprocessor', got "
                f"{type(self.preprocessor).__name__!r}"
            )
        self.preprocessing = build_preprocessing(
            self.geometry, self.preprocessor, source.input_range, shape
        )

    @functools.cached_property
    def images(self) -> list[np.ndarray]:
        """Return at least two synthetic test images. The count is a multiple of the batch size."""
        min_size, max_size = sorted(self.geometry.scale)
        sizes = [(min_size * 3 // 4 | 1, max_size), (max_size, min_size // 2)]
        if self.shape.size:
            sizes = [self.shape.size] * max(2, self.shape.batch_size or 1)
        rng = np.random.default_rng(0)
        images = (_generate_image(size, max_size, rng) for size in sizes)
        return list(map(self.source.input_range.convert_from_uint8, images))

    def build_model(self) -> onnx.ModelProto:
        network = self.exporter.build_network(self.source.model, self.shape)
        example_inputs = self._preprocess_input(next(self._iterate_inputs()))
        if is_dynamic := not (self.shape.size or self.geometry.has_constant_size):
            example_inputs["input"] = torch.zeros(_DYNAMIC_EXAMPLE_SHAPE)
        return build_onnx_model(network, self.preprocessing, example_inputs, is_dynamic)

    def match_predictions(self, onnx_model: onnx.ModelProto) -> np.ndarray:
        """Return whether `onnx_model` and torch agree, for each pixel or detection in `images`."""
        try:
            session = _create_session(onnx_model)
            outputs = [session.run(None, dict(image=each)) for each in self._iterate_inputs()]
        except _RUNTIME_ERRORS as error:
            raise UserError(f"no file was written: ONNX Runtime failed with {error}") from error
        if self.shape.batch_size:
            outputs = [list(fields) for batch in outputs for fields in zip(*batch)]
        network_inputs = (
            network_input
            for each in self._iterate_inputs()
            for network_input in self._preprocess_input(each)["input"].split(1)
        )
        expected = map(self._predict_in_torch, self.images, network_inputs)
        matches = map(self.exporter.match_predictions, expected, outputs)
        return np.concatenate([image_matches.ravel() for image_matches in matches])

    def _iterate_inputs(self) -> Iterator[np.ndarray]:
        """Return an iterator over `self.images`, batched if the ONNX input has a batch axis."""
        if self.shape.batch_size:
            return map(np.stack, itertools.batched(self.images, self.shape.batch_size))
        return iter(self.images)

    def _preprocess_input(self, image: np.ndarray) -> dict[str, Tensor]:
        session = _create_session(self.preprocessing)
        outputs = zip(session.get_outputs(), session.run(None, dict(image=image)))
        return {output.name: torch.from_numpy(value) for output, value in outputs}

    def _predict_in_torch(self, image: np.ndarray, network_input: Tensor) -> DetDataSample:
        """Return torch's prediction for `image`.

        OpenCV resizes in fixed point, so its intensities may differ from ONNX's by 1, which changes
        the scores. ONNX's `network_input` therefore replaces torch's preprocessed input if the two
        tensors differ only by rounding.
        """
        tolerance = 1.5 / getattr(self.preprocessor, "std", torch.ones(()))

        def replace_input(_module: object, _args: object, data: dict[str, Tensor]) -> None:
            is_same_shape = data["inputs"].shape == network_input.shape
            if is_same_shape and ((data["inputs"] - network_input).abs() < tolerance).all():
                data["inputs"] = network_input

        with self.preprocessor.register_forward_hook(replace_input):
            return self.source.predict(image)


def _create_session(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # Errors only: unused constants are not a defect.
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def _generate_image(size: tuple[int, int], max_size: int, rng: np.random.Generator) -> np.ndarray:
    """Return an image of `size` (height, width) that contains a grid of synthetic scenes.

    The grid is generated with a longer side of `max_size` pixels, and is then resized.
    """
    height, width = (math.ceil(length * max_size / max(size)) for length in size)
    rows = [
        np.hstack([generate_scene(rng)[0] for _ in range(0, width, IMAGE_SIZE)])
        for _ in range(0, height, IMAGE_SIZE)
    ]
    return cv2.resize(np.vstack(rows)[:height, :width], size[::-1])
