"""Soft-NMS as an ONNX function with a loop, because ONNX has no such operator."""

import onnx
import onnx.parser

from ..config.traversal import ConfigNode
from .preprocessing import OPSET

DOMAIN, OPERATOR = "mmdeform", "SoftNMS"
METHODS = "linear", "gaussian", "naive"
DEFAULT_OPTIONS = dict(method="linear", iou_threshold=0.3, sigma=0.5, min_score=1e-3)  # As in mmcv.


def _format_decay(method: str, threshold: float, sigma: float) -> str:
    """Return the ONNX nodes that compute each box's score decay `factor` for `method`.

    The input `iou` is the IoU of each box with the selected box.
    """
    if method == "gaussian":
        return f"""negated_sigma = Constant<value_float = {-sigma:.9f}>()
            squared_iou = Mul(iou, iou)
            exponent = Div(squared_iou, negated_sigma)
            factor = Exp(exponent)"""
    return f"""threshold = Constant<value_float = {threshold:.9f}>()
        one = Constant<value_float = 1.0>()
        is_overlapping = GreaterOrEqual(iou, threshold)
        overlap_factor = {dict(linear="Sub(one, iou)", naive="Identity(zero)")[method]}
        factor = Where(is_overlapping, overlap_factor, one)"""


def build_soft_nms(nms: ConfigNode, count: int) -> onnx.FunctionProto:
    """Return an ONNX function that selects `count` detections by soft-NMS with options `nms`.

    The inputs are `boxes` [batch size, box count, 4], `scores` and `group_ids`. The outputs are the
    indices and decayed scores, both [batch size, `count`]. A negative score marks an ignored box in
    the input, and padding in the output.
    """
    options: ConfigNode = DEFAULT_OPTIONS | dict(nms)
    threshold, sigma = float(options["iou_threshold"]), float(options["sigma"])
    return onnx.parser.parse_function(f"""<domain: "{DOMAIN}", opset_import: ["" : {OPSET}]>
    {OPERATOR} (boxes, scores, group_ids) => (kept_indices, kept_scores)
    {{
        count = Constant<value_int = {int(count)}>()
        is_enabled = Constant<value = bool {{1}}>()
        min_score = Constant<value_float = {float(options["min_score"]):.12f}>()
        zero = Constant<value_float = 0.0>()
        epsilon = Constant<value_float = 1.0e-30>()
        removed_score = Constant<value_float = -1.0>()
        last_axis = Constant<value_ints = [2]>()
        starts, ends = Split<axis = 2, num_outputs = 2>(boxes)
        sizes = Sub(ends, starts)
        areas = ReduceProd<keepdims = 0>(sizes, last_axis)
        final_scores, index_rows, score_rows = Loop(count, is_enabled, scores)
        <body = select_box (
            int64 iteration, bool condition, float[B, N] current_scores
        ) => (bool next_condition, float[B, N] next_scores, int64[B, 1] index, float[B, 1] score)
        {{
            next_condition = Identity(condition)
            index = ArgMax<axis = 1>(current_scores)
            score = GatherElements<axis = 1>(current_scores, index)
            selected_area = GatherElements<axis = 1>(areas, index)
            selected_group = GatherElements<axis = 1>(group_ids, index)
            row_index = Unsqueeze(index, last_axis)
            selected_start = GatherND<batch_dims = 1>(starts, row_index)
            selected_end = GatherND<batch_dims = 1>(ends, row_index)
            inner_starts = Max(starts, selected_start)
            inner_ends = Min(ends, selected_end)
            inner_sizes = Sub(inner_ends, inner_starts)
            clamped_sizes = Relu(inner_sizes)
            inner_area = ReduceProd<keepdims = 0>(clamped_sizes, last_axis)
            is_same_group = Equal(group_ids, selected_group)
            intersection = Where(is_same_group, inner_area, zero)
            area_sum = Add(areas, selected_area)
            union = Sub(area_sum, intersection)
            divisor = Max(union, epsilon)
            iou = Div(intersection, divisor)
            {_format_decay(options["method"], threshold, sigma)}
            decayed = Mul(current_scores, factor)
            was_removed = Less(current_scores, zero)
            is_below_minimum = Less(decayed, min_score)
            is_removed = Or(was_removed, is_below_minimum)
            remaining_scores = Where(is_removed, removed_score, decayed)
            selected_mark = Min(score, removed_score)
            next_scores = ScatterElements<axis = 1>(remaining_scores, index, selected_mark)
        }}>
        index_columns = Squeeze(index_rows, last_axis)
        score_columns = Squeeze(score_rows, last_axis)
        kept_indices = Transpose<perm = [1, 0]>(index_columns)
        kept_scores = Transpose<perm = [1, 0]>(score_columns)
    }}""")
