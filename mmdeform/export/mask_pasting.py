"""The ONNX graph that resizes each detection's mask to its box in the original image."""

import onnx
import onnx.parser

from .preprocessing import HEADER, InputShape

INPUT_NAMES = ["mask_boxes", "mask_probabilities"]


def _format_weights(name: str, axis: int) -> str:
    """Return the ONNX nodes that compute `{name}_weights` [image length, mask size].

    The weights interpolate the mask along `axis` of the box (0 for x, 1 for y). As in mmdet on a
    CPU, pixels more than one pixel outside the box have weight 0, and a box of size 0 samples the
    center of the mask.
    """
    return f"""{name}_start_index = Constant<value_int = {axis}>()
        {name}_end_index = Constant<value_int = {axis + 2}>()
        {name}_start = Gather(box, {name}_start_index)
        {name}_end = Gather(box, {name}_end_index)
        {name}_size = Sub({name}_end, {name}_start)
        {name}_offsets = Sub({name}_centers, {name}_start)
        {name}_quotients = Div({name}_offsets, {name}_size)
        {name}_has_size = Greater({name}_size, zero)
        {name}_fractions = Where({name}_has_size, {name}_quotients, half)
        {name}_samples = Mul({name}_fractions, mask_size)
        {name}_differences = Sub({name}_samples, mask_centers)
        {name}_distances = Abs({name}_differences)
        {name}_linear_weights = Sub(one, {name}_distances)
        {name}_clamped_weights = Relu({name}_linear_weights)
        {name}_first = Floor({name}_start)
        {name}_last = Ceil({name}_end)
        {name}_before = Sub({name}_first, {name}_centers)
        {name}_after = Sub({name}_centers, {name}_last)
        {name}_outside = Max({name}_before, {name}_after)
        {name}_is_inside = Less({name}_outside, one)
        {name}_weights = Where({name}_is_inside, {name}_clamped_weights, zero)"""


def _format_centers(name: str, length: str) -> str:
    """Return the ONNX nodes that compute the pixel centers `{name}_centers` [`length`, 1]."""
    return f"""{name}_range = Range(half, {length}, one)
        {name}_centers = Unsqueeze({name}_range, axis_1)"""


def build_mask_pasting(threshold: float, max_count: int, shape: InputShape) -> onnx.ModelProto:
    """Return the ONNX graph that computes the boolean, image-sized `masks` of the detections.

    The inputs are `mask_boxes` [count, 4], `mask_probabilities` [count, mask size, mask size] and
    `original_size`. A pixel is True if its probability is at least `threshold`. The graph loops
    over the detections, so that only one float mask is in memory at a time.
    """
    dimensions = shape.format_dimensions(max_count if shape.batch_size else "n")
    batch_shape = f"Constant<value_ints = [{shape.batch_size}, {max_count}]>()"
    return onnx.parser.parse_model(f"""{HEADER}
    paste_masks (float[M, 4] mask_boxes, float[M, S, S] mask_probabilities, int64[2] original_size)
        => (bool[{dimensions}] masks)
    {{
        zero = Constant<value_float = 0.0>()
        half = Constant<value_float = 0.5>()
        one = Constant<value_float = 1.0>()
        threshold = Constant<value_float = {threshold:.9f}>()
        is_enabled = Constant<value = bool {{1}}>()
        index_0 = Constant<value_int = 0>()
        index_1 = Constant<value_int = 1>()
        axis_1 = Constant<value_ints = [1]>()
        lengths = Cast<to = 1>(original_size)
        image_height = Gather(lengths, index_0)
        image_width = Gather(lengths, index_1)
        {_format_centers("y", "image_height")}
        {_format_centers("x", "image_width")}
        probability_shape = Shape(mask_probabilities)
        count = Gather(probability_shape, index_0)
        mask_length = Gather(probability_shape, index_1)
        mask_size = Cast<to = 1>(mask_length)
        mask_centers = Range(half, mask_size, one)
        stacked = Loop(count, is_enabled) <body = paste_mask (int64 index, bool condition)
            => (bool next_condition, bool[?, ?] mask)
        {{
            next_condition = Identity(condition)
            box = Gather(mask_boxes, index)
            probabilities = Gather(mask_probabilities, index)
            {_format_weights("x", 0)}
            {_format_weights("y", 1)}
            resized_rows = MatMul(y_weights, probabilities)
            transposed_weights = Transpose<perm = [1, 0]>(x_weights)
            resized = MatMul(resized_rows, transposed_weights)
            mask = GreaterOrEqual(resized, threshold)
        }}>
        leading_shape = {batch_shape if shape.batch_size else "Shape<end = 1>(mask_boxes)"}
        output_shape = Concat<axis = 0>(leading_shape, original_size)
        masks = Reshape<allowzero = 1>(stacked, output_shape)
    }}""")
