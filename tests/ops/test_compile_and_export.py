"""`torch.compile`, `torch.export` and `torch.onnx.export`."""

import pytest
import torch
from helpers import randomize_offsets
from torch import nn
from torch.testing import assert_close

from mmdeform.nn import DCNv4, DeformConv, DeformRoIPool, MultiScaleDeformableAttention, PSRoIPool
from mmdeform.ops import deform_attention


class EveryLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = DeformConv(4, 8, (3, 2), stride=(2, 1), padding=(1, 0), groups=2, bias=False)
        self.second = DeformConv(8, 4, 3, padding=2, dilation=2, deform_groups=2, modulated=True)
        self.depthwise, self.aggregating = (
            DeformConv(4, 4, 3, padding=1, groups=4),
            DCNv4(4, group=2),
        )
        torch.nn.init.normal_(self.aggregating.offset_mask.weight, std=0.1)
        self.pool = DeformRoIPool(4, output_size=(2, 3), spatial_scale=0.5, modulated=True)
        self.sensitive = PSRoIPool(4, 6, 3, output_size=2, spatial_scale=0.5, sampling_ratio=2)

    def forward(self, image, rois):
        features = self.depthwise(self.second(self.first(image)))
        features = self.aggregating(features.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return self.pool(features, rois), self.sensitive(features, rois)


def create_inputs(images, height, width, rois):
    corners = torch.rand(rois, 2) * 16 - 4
    boxes = torch.cat(
        [torch.randint(images, (rois, 1)), corners, corners + 1 + 14 * torch.rand(rois, 2)], 1
    )
    return torch.randn(images, 4, height, width), boxes


SIZES = (2, 14, 11, 7), (3, 21, 16, 9)
ANY = torch.export.Dim.DYNAMIC
DYNAMIC = {0: ANY, 2: ANY, 3: ANY}, {0: ANY}


def compute_outputs_and_grads(runner, model, arguments):
    outputs = runner(*arguments)
    return outputs, torch.autograd.grad(
        sum(o.square().sum() for o in outputs), list(model.parameters())
    )


@pytest.mark.parametrize("method", ["compile", "export"])
def test_one_graph_handles_every_size_forward_and_backward(method):
    model = randomize_offsets(EveryLayer(), 0.3)
    if method == "compile":
        runner = owner = torch.compile(
            model,
            fullgraph=True,
            dynamic=True,
            backend="aot_eager",
        )
    else:
        runner = owner = torch.export.export(
            model, create_inputs(*SIZES[0]), dynamic_shapes=DYNAMIC
        ).module()
    for index, size in enumerate(SIZES):
        arguments = create_inputs(*size)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_close(
                compute_outputs_and_grads(runner, owner, arguments),
                compute_outputs_and_grads(model, model, arguments),
                rtol=1e-4,
                atol=1e-4,
            )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_export_uses_standard_operators_and_matches_torch(dynamo, tmp_path):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    model, path, names = (
        randomize_offsets(EveryLayer(), 0.3).eval(),
        tmp_path / "model.onnx",
        ["image", "rois"],
    )
    axes = (
        dict(dynamic_shapes=DYNAMIC)
        if dynamo
        else dict(dynamic_axes=dict(image=[0, 2, 3], rois=[0]))
    )
    torch.onnx.export(
        model, create_inputs(*SIZES[0]), path, input_names=names, dynamo=dynamo, **axes
    )
    graph = onnx.load(path).graph
    assert {node.domain for node in graph.node} == {""}
    assert sum(node.op_type == "DeformConv" for node in graph.node) == 3
    session = onnxruntime.InferenceSession(path)
    for arguments in (create_inputs(*size) for size in SIZES):
        outputs = session.run(
            None, {name: tensor.numpy() for name, tensor in zip(names, arguments)}
        )
        assert_close(
            list(map(torch.from_numpy, outputs)), list(model(*arguments)), rtol=1e-3, atol=1e-3
        )


class Attention(nn.Module):
    def forward(self, value, shapes, locations, weights):
        return deform_attention(value, shapes, locations, weights)


def test_attention_compiles_and_exports_with_spatial_shapes_input(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")

    def create_arguments(*levels):
        value = torch.randn(2, sum(h * w for h, w in levels), 3, 4, requires_grad=True)
        return value, torch.tensor(levels), torch.rand(2, 5, 3, 2, 4, 2), torch.rand(2, 5, 3, 2, 4)

    first, second = create_arguments((4, 6), (2, 3)), create_arguments((3, 8), (3, 2))
    compiled = torch.compile(Attention(), fullgraph=True, backend="aot_eager")
    expected = Attention()(*second)
    grads = [
        torch.autograd.grad(output.sum(), second[0]) for output in (compiled(*second), expected)
    ]
    assert_close(*grads)
    torch.onnx.export(Attention().eval(), first, tmp_path / "attention.onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "attention.onnx")
    feed = {
        graph_input.name: t.detach().numpy() for graph_input, t in zip(session.get_inputs(), second)
    }
    assert_close(torch.tensor(session.run(None, feed)[0]), expected, rtol=1e-4, atol=1e-5)


class AttentionOverFeatureMaps(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = MultiScaleDeformableAttention(4, 2, 2)

    def forward(self, fine, coarse, locations):
        value = (
            torch.cat([fine.flatten(2), coarse.flatten(2)], 2).transpose(1, 2).reshape(1, -1, 2, 2)
        )
        shapes = [tuple(fine.shape[2:]), tuple(coarse.shape[2:])]
        query = deform_attention(value, shapes, locations, locations.sum(5))
        return self.layer(query, locations[:, :, 0, :, 0], value.flatten(2), shapes)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_exported_list_of_spatial_shapes_follows_input_size(dynamo, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")

    def create_arguments(*sizes):
        return *(torch.randn(1, 4, *size) for size in sizes), torch.rand(1, 5, 2, 2, 3, 2)

    model, names = AttentionOverFeatureMaps().eval(), ["fine", "coarse", "locations"]
    axes = dict(dynamic_axes=dict(fine=[2, 3], coarse=[2, 3]))
    if dynamo:
        axes = dict(dynamic_shapes=({2: ANY, 3: ANY}, {2: ANY, 3: ANY}, {}))
    path, arguments = tmp_path / "model.onnx", create_arguments((4, 6), (2, 3))
    torch.onnx.export(model, arguments, path, input_names=names, dynamo=dynamo, **axes)
    arguments = create_arguments((9, 5), (4, 2))
    feed = {name: tensor.numpy() for name, tensor in zip(names, arguments)}
    (actual,) = onnxruntime.InferenceSession(path).run(None, feed)
    assert_close(torch.tensor(actual), model(*arguments), rtol=1e-4, atol=1e-5)
