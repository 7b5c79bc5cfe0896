"""Trace a network, and join it with its preprocessing and postprocessing into one ONNX model."""

import copy

import onnx
import onnx.compose
import onnxscript.optimizer
import torch
from torch import Tensor

from ..errors import UserError
from .model_types.base import Network
from .preprocessing import IR_VERSION, OPSET


def build_onnx_model(
    network: Network,
    preprocessing: onnx.ModelProto,
    example_inputs: dict[str, Tensor],
    is_dynamic: bool,
) -> onnx.ModelProto:
    """Return one ONNX model that runs `preprocessing` and then `network`.

    `example_inputs` are outputs of `preprocessing`, and are used for tracing. If `is_dynamic` is
    True, the height and width of the network's `input` may vary.
    """
    model = _add_internal_prefix(_trace_network(network, example_inputs, is_dynamic), "network/")
    if network.postprocessing:
        model = _connect_models(model, network.postprocessing)
    unused_outputs = set(example_inputs) - {value.name for value in model.graph.input}
    model = _connect_models(_add_internal_prefix(copy.copy(preprocessing), "preprocessing/"), model)
    for output in [output for output in model.graph.output if output.name in unused_outputs]:
        model.graph.output.remove(output)
    model.functions.extend(network.functions)
    return onnxscript.optimizer.optimize(model)  # Inlines the functions, and folds static sizes.


def _trace_network(
    network: Network, example_inputs: dict[str, Tensor], is_dynamic: bool
) -> onnx.ModelProto:
    dynamic_size = dict.fromkeys((2, 3) if is_dynamic else (), torch.export.Dim.DYNAMIC)
    try:
        program = torch.onnx.export(
            network.module.eval(),
            tuple(example_inputs[name] for name in network.input_names),
            input_names=network.input_names,
            output_names=network.output_names,
            dynamic_shapes=[dynamic_size if n == "input" else {} for n in network.input_names],
            opset_version=OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        hint = " If a layer requires static sizes, pass --input-size." if is_dynamic else ""
        raise UserError(
            f"torch cannot export the model to ONNX opset {OPSET}: {cause.rstrip('.')}.{hint}"
        ) from error
    assert program is not None
    model = program.model_proto
    model.ir_version = IR_VERSION
    for node in model.graph.node:
        del node.metadata_props[:]  # These stack traces contain the user's absolute paths.
    return model


def _add_internal_prefix(model: onnx.ModelProto, prefix: str) -> onnx.ModelProto:
    """Add `prefix` to all names in `model` except the input and output names, in place.

    `model` must have no subgraphs: `add_prefix` does not rename their uses of outer initializers.
    """
    del model.graph.value_info[:]  # An entry for an output would rename that output too.
    return onnx.compose.add_prefix(
        model, prefix, rename_inputs=False, rename_outputs=False, inplace=True
    )


def _connect_models(first: onnx.ModelProto, second: onnx.ModelProto) -> onnx.ModelProto:
    """Connect each output of `first` to the input of `second` that has the same name, if any."""
    input_names = {value.name for value in second.graph.input}
    io_map = [(value.name, value.name) for value in first.graph.output if value.name in input_names]
    return onnx.compose.merge_models(first, second, io_map, name="mmdeform", doc_string="")
