"""Export FCN: resize its logits to the original image, and take the argmax of each pixel."""

import numpy as np
import onnx
import onnx.parser
from mmdet.structures import DetDataSample

from ...models import FCN
from ..preprocessing import HEADER, InputShape
from .base import ModelExporter, Network


def _build_postprocessing(shape: InputShape) -> onnx.ModelProto:
    return onnx.parser.parse_model(f"""{HEADER}
    compute_mask (float[B, C, H, W] logits, int64[2] image_size, int64[2] original_size)
        => (uint8[{shape.format_dimensions()}] mask)
    <int64[2] origin = {{0, 0}}, int64[2] spatial_axes = {{2, 3}}, int64[1] axis_0 = {{0}}>
    {{
        unpadded = Slice(logits, origin, image_size, spatial_axes)
        resized = Resize<mode = "linear", axes = [2, 3]>(unpadded, , , original_size)
        batch_labels = ArgMax<axis = 1, keepdims = 0>(resized)
        labels = {"Identity(batch_labels)" if shape.batch_size else "Squeeze(batch_labels, axis_0)"}
        mask = Cast<to = 2>(labels)
    }}""")


class FCNExporter(ModelExporter[FCN]):
    model_class = FCN
    prediction_unit = "pixels"
    min_match_fraction = 0.999

    def build_network(self, model: FCN, shape: InputShape) -> Network:
        return Network(model, ["input"], ["logits"], _build_postprocessing(shape))

    def match_predictions(self, expected: DetDataSample, outputs: list[np.ndarray]) -> np.ndarray:
        return expected.pred_sem_seg.sem_seg[0].numpy() == outputs[0]
