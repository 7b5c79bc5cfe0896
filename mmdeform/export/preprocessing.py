"""The ONNX graph that scales, resizes, normalizes and pads an image as the test pipeline does."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import onnx
import onnx.parser
from mmengine.model import ImgDataPreprocessor

from ..datasets.bit_depth import OUTLIER_FRACTION, convert_to_uint8
from .pipeline import ImageGeometry

IR_VERSION, OPSET = 10, 20
HEADER = f'<ir_version: {IR_VERSION}, opset_import: ["" : {OPSET}]>'
# Interpolation often gives x.5, which a bias of 0.5 would round differently in each runtime.
_ROUNDING_BIAS = 0.503


class InputRange(NamedTuple):
    """The intensity range and bit depth of uint16 input. Both are None for uint8 input."""

    intensity_range: tuple[int, int] | None = None
    bit_depth: int | None = None

    def convert_from_uint8(self, image: np.ndarray) -> np.ndarray:
        """Return the uint8 `image` in the dtype and intensity range of the ONNX input."""
        if not any(self):
            return image
        low, high = self.intensity_range or (0, 2 ** (self.bit_depth or 16) - 1)
        return (low + image.astype(int) * (high - low) // 255).astype(np.uint16)


class InputShape(NamedTuple):
    """The shape of the `image` input of an ONNX model.

    `size` is (height, width), or None for a dynamic size. `batch_size` is None if the input has no
    batch axis.
    """

    size: tuple[int, int] | None = None
    batch_size: int | None = None

    def format_dimensions(self, *inner_dimensions: int | str) -> str:
        """Return [batch_size, *inner_dimensions, height, width] in ONNX's text syntax."""
        batch_dimensions = [self.batch_size] if self.batch_size else []
        size = self.size or ("height", "width")
        return _format_values([*batch_dimensions, *inner_dimensions, *size])


def _format_values(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))


def _format_floats(values: Iterable[float]) -> str:
    return _format_values(map(float, values))


def _format_intensity_scaling(input_range: InputRange) -> str:
    """Return the ONNX nodes that convert `batch` to `intensities` as `convert_to_uint8` does."""
    if input_range.intensity_range:
        # OpenVINO's Div multiplies by a rounded reciprocal, whose floor can be off by 1.
        values = np.arange(2**16, dtype=np.uint16)
        table = convert_to_uint8(values, intensity_range=input_range.intensity_range)
        return f"""table = Constant<value = uint8[{len(table)}] {{{_format_values(table)}}}>()
        table_indices = Cast<to = 6>(batch)
        quantized = Gather(table, table_indices)
        intensities = Cast<to = 1>(quantized)"""
    if not input_range.bit_depth:
        return "intensities = Cast<to = 1>(batch)"
    powers = 2.0 ** np.arange(8, 16)
    return f"""raw = Cast<to = 1>(batch)
        powers = Constant<value = float[8, 1] {{{_format_floats(powers)}}}>()
        factors = Constant<value = float[8, 1] {{{_format_floats(128 / powers)}}}>()
        row_shape = Constant<value_ints = [0, 1, -1]>()
        rows = Reshape(raw, row_shape)
        is_above = GreaterOrEqual(rows, powers)
        indicators = Cast<to = 11>(is_above)
        pixel_axis = Constant<value_ints = [2]>()
        fractions = ReduceMean(indicators, pixel_axis)
        outlier_fraction = Constant<value = double {{{OUTLIER_FRACTION}}}>()
        is_bit_used = Greater(fractions, outlier_fraction)
        max_factor = Constant<value_float = {2.0 ** (8 - input_range.bit_depth)}>()
        bit_factors = Where(is_bit_used, factors, max_factor)
        image_factors = ReduceMin(bit_factors, axis_1)
        clamped_factors = Min(image_factors, max_factor)
        pixel_factors = Unsqueeze(clamped_factors, axis_1)
        scaled = Mul(raw, pixel_factors)
        quantized = Floor(scaled)
        max_intensity = Constant<value_float = 255.0>()
        intensities = Min(quantized, max_intensity)"""


def _format_resized_size(geometry: ImageGeometry) -> str:
    """Return the ONNX nodes that compute `resized_size` as `mmcv.rescale_size` does.

    The nodes use integers, because OpenVINO computes doubles as floats, and computes a size from
    `Div(constant, length)` as if the operands were swapped.
    """
    if not geometry.keep_ratio:
        return f"resized_size = Constant<value_ints = {list(geometry.scale[::-1])}>()"
    return f"""limits = Constant<value_ints = {sorted(geometry.scale)}>()
        short_length = ReduceMin(original_size)
        long_length = ReduceMax(original_size)
        lengths = Concat<axis = 0>(short_length, long_length)
        half_lengths = Div(lengths, two)
        size_column = Unsqueeze(original_size, axis_1)
        products = Mul(size_column, limits)
        biased_products = Add(products, half_lengths)
        candidate_sizes = Div(biased_products, lengths)
        min_size = ReduceMin<keepdims = 0>(candidate_sizes, axis_1)
        resized_size = Max(min_size, one)"""


def _format_padding(name: str, size: str, min_size: Iterable[int], divisor: int) -> str:
    """Return the ONNX nodes that compute `{name}_size` and `{name}_pads`.

    `{name}_size` is `size`, padded to at least `min_size` and to a multiple of `divisor`.
    """
    return f"""{name}_min_size = Constant<value_ints = {list(min_size)}>()
        {name}_divisor = Constant<value_int = {divisor}>()
        {name}_bias = Constant<value_int = {divisor - 1}>()
        {name}_clamped_size = Max({size}, {name}_min_size)
        {name}_biased_size = Add({name}_clamped_size, {name}_bias)
        {name}_quotient = Div({name}_biased_size, {name}_divisor)
        {name}_size = Mul({name}_quotient, {name}_divisor)
        {name}_trailing_pads = Sub({name}_size, {size})
        {name}_pads = Concat<axis = 0>(leading_pads, {name}_trailing_pads)"""


def build_preprocessing(
    geometry: ImageGeometry,
    preprocessor: ImgDataPreprocessor,
    input_range: InputRange,
    input_shape: InputShape,
) -> onnx.ModelProto:
    """Return the ONNX graph that converts `image` to the network's inputs.

    `input` is the backbone's input. `image_size` and `original_size` are mmdet's `img_shape` and
    `ori_shape`. `box_scale` converts (x1, y1, x2, y2) from `input` to `image`.
    """
    channel_order = [0, 1, 2] if preprocessor._channel_conversion else [2, 1, 0]
    pad_color = np.array(geometry.pad_color[::-1])[channel_order]
    mean, std = np.zeros(3), np.ones(3)
    if preprocessor._enable_normalize:
        mean, std = (np.resize(each.numpy(), 3) for each in (preprocessor.mean, preprocessor.std))
    dtype = "uint16" if any(input_range) else "uint8"
    return onnx.parser.parse_model(f"""{HEADER}
    preprocess ({dtype}[{input_shape.format_dimensions()}, 3] image) => (
        float[{input_shape.batch_size or 1}, 3, H, W] input, int64[2] image_size,
        int64[2] original_size, float[4] box_scale
    ) <int64 one = {{1}}, int64 two = {{2}}, float rounding_bias = {{{_ROUNDING_BIAS}}},
       int64[1] axis_0 = {{0}}, int64[1] axis_1 = {{1}}, int64[4] box_axes = {{1, 0, 1, 0}},
       int64[3] channel_order = {{{_format_values(channel_order)}}},
       float[3, 1, 1] pad_color = {{{_format_floats(pad_color)}}},
       float[3, 1, 1] relative_mean = {{{_format_floats(mean - pad_color)}}},
       float[3, 1, 1] std = {{{_format_floats(std)}}},
       int64[6] leading_pads = {{0, 0, 0, 0, 0, 0}},
       float pad_value = {{{float(preprocessor.pad_value)}}}>
    {{
        batch = {"Identity(image)" if input_shape.batch_size else "Unsqueeze(image, axis_0)"}
        original_size = Shape<start = 1, end = 3>(batch)
        {_format_resized_size(geometry)}
        {_format_padding("image", "resized_size", geometry.pad_size[::-1], geometry.pad_divisor)}
        {_format_padding("input", "image_size", (0, 0), preprocessor.pad_size_divisor)}
        original_lengths = Cast<to = 1>(original_size)
        resized_lengths = Cast<to = 1>(resized_size)
        axis_scales = Div(original_lengths, resized_lengths)
        box_scale = Gather(axis_scales, box_axes)
        {_format_intensity_scaling(input_range)}
        channels_first = Transpose<perm = [0, 3, 1, 2]>(intensities)
        reordered = Gather<axis = 1>(channels_first, channel_order)
        resized = Resize<mode = "linear", axes = [2, 3]>(reordered, , , resized_size)
        biased = Add(resized, rounding_bias)
        rounded = Floor(biased)
        relative = Sub(rounded, pad_color)
        padded = Pad(relative, image_pads)
        centered = Sub(padded, relative_mean)
        normalized = Div(centered, std)
        input = Pad(normalized, input_pads, pad_value)
    }}""")
