"""Time the forward pass of `deform_conv2d` against ONNX Runtime and OpenVINO."""

from collections.abc import Callable
from functools import partial
from statistics import geometric_mean

import numpy as np
import onnxruntime
import torch
from inputs import ConvLayer, create_conv_operands
from onnx import TensorProto, helper, numpy_helper
from operators import RESNET, UNTUNED
from timing import measure_interleaved, print_table, report_ratio

from mmdeform.ops import deform_conv2d

import sys  # isort: skip

sys.modules["openvino_telemetry"] = None  # Prevent OpenVINO from sending telemetry on import.
import openvino  # noqa: E402

Arrays = dict[str, np.ndarray]


def create_onnx_runtime_call(
    layer: ConvLayer, inputs: Arrays, weight: np.ndarray
) -> Callable[[], np.ndarray]:
    node = helper.make_node(
        "DeformConv",
        ["input", "weight", "offset", *(["", "mask"] if layer.modulated else [])],
        ["output"],
        strides=[layer.stride] * 2,
        dilations=[layer.dilation] * 2,
        pads=[layer.dilation] * 4,
        offset_group=layer.offset_groups,
    )
    graph = helper.make_graph(
        [node],
        layer.format_name(),
        [helper.make_tensor_value_info(k, TensorProto.FLOAT, v.shape) for k, v in inputs.items()],
        [helper.make_tensor_value_info("output", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(weight, "weight")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(None, inputs)[0]


def create_openvino_call(
    layer: ConvLayer, inputs: Arrays, weight: np.ndarray
) -> Callable[[], np.ndarray]:
    nodes = {name: openvino.opset8.parameter(array.shape) for name, array in inputs.items()}
    output = openvino.opset8.deformable_convolution(
        nodes["input"],
        nodes["offset"],
        weight,
        [layer.stride] * 2,
        *[[layer.dilation] * 2] * 3,
        mask=nodes.get("mask"),
        deformable_group=layer.offset_groups,
        bilinear_interpolation_pad=True,
    )
    settings = dict(INFERENCE_PRECISION_HINT="f32", INFERENCE_NUM_THREADS=torch.get_num_threads())
    model = openvino.Model([output], list(nodes.values()))
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer([*inputs.values()], share_inputs=True, share_outputs=True)[0]


def measure_layer(layer: ConvLayer) -> list[float]:
    input, offset, weight, mask = (
        t if t is None else t.detach() for t in create_conv_operands(layer)
    )
    tensors = dict(input=input, offset=offset) | (dict(mask=mask) if layer.modulated else {})
    steps = dict(stride=layer.stride, padding=layer.dilation, dilation=layer.dilation)
    call = partial(deform_conv2d, weight=weight, **tensors, **steps)
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    peers = [
        build(layer, arrays, weight.numpy())
        for build in (create_onnx_runtime_call, create_openvino_call)
    ]
    for peer in peers:
        np.testing.assert_allclose(peer(), call().numpy(), atol=0.02)
    return measure_interleaved(*peers, call, max_repeats=9, warm_each=True)


def main() -> None:
    torch.manual_seed(0)
    layers = RESNET + UNTUNED
    times = [measure_layer(layer) for layer in layers]
    names = f"ONNX Runtime {onnxruntime.__version__}", f"OpenVINO {openvino.__version__[:8]}"
    rows = [
        [layer.format_name(), *(f"{1e3 * t:.1f}" for t in row)] for layer, row in zip(layers, times)
    ]
    print_table(["Milliseconds", *names, "mmdeform"], rows)
    *peers, seconds = map(geometric_mean, zip(*times))
    for name, peer_seconds in zip(names, peers):
        report_ratio(f"Forward: speed-up over {name}", peer_seconds / seconds, minimum=1)


if __name__ == "__main__":
    main()
