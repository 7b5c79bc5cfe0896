import copy
import pickle

import mmcv.ops
import pytest
import torch
import torchvision
from helpers import randomize_offsets
from torch import nn
from torch.profiler import profile
from torch.testing import assert_close

from mmdeform import replace_operators
from mmdeform.nn import DeformConv

TRANSFORMER_SIZES = dict(
    d_model=32,
    encoder_layers=1,
    decoder_layers=2,
    encoder_attention_heads=2,
    decoder_attention_heads=2,
    encoder_ffn_dim=32,
    decoder_ffn_dim=32,
    num_queries=10,
)
RT_DETR_SIZES = dict(
    TRANSFORMER_SIZES,
    encoder_hidden_dim=32,
    encoder_in_channels=[16, 24, 32],
    decoder_in_channels=[32] * 3,
)
TEXT_SIZES = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, vocab_size=1100)
TRANSFORMERS_MODELS = {
    "deformable_detr": ("DeformableDetr", TRANSFORMER_SIZES),
    "rt_detr": ("RTDetr", RT_DETR_SIZES),
    "rt_detr_v2": ("RTDetrV2", RT_DETR_SIZES),
    "rt_detr_v2_discrete": ("RTDetrV2", dict(RT_DETR_SIZES, decoder_method="discrete")),
    "d_fine": ("DFine", dict(RT_DETR_SIZES, decoder_n_points=[3, 6, 3])),
    "grounding_dino": (
        "GroundingDino",
        dict(TRANSFORMER_SIZES, text_config=dict(TEXT_SIZES, model_type="bert")),
    ),
    "mask2former": (
        "Mask2Former",
        dict(
            feature_size=32,
            mask_feature_size=32,
            hidden_dim=32,
            encoder_layers=1,
            decoder_layers=2,
            num_attention_heads=2,
            num_queries=10,
        ),
    ),
}
call_count = 0


class SelfOffsetConv(torchvision.ops.DeformConv2d):
    def forward(self, input):
        return super().forward(input, input[:, :1].expand(-1, 18, -1, -1))


class FunctionalConv(nn.Conv2d):
    @torch.enable_grad()
    def forward(self, input):
        offset = input[:, :1].expand(-1, 18, -1, -1)
        return torchvision.ops.deform_conv2d(input, offset, self.weight, self.bias, padding=1)


class GlobalStateConv(nn.Conv2d):
    def forward(self, input):
        global call_count
        call_count += 1
        offset = input[:, :1].expand(-1, 18, -1, -1)
        return call_count * sum(
            torchvision.ops.deform_conv.deform_conv2d(input, offset, weight, padding=1)
            for weight in self.weight.chunk(2)
        )


def run_with_gradients(model, forward):
    """Return the output, the parameter gradients, and the names of the operators called."""
    model.zero_grad()
    with profile() as profiler:
        output = forward(model)
    (output * torch.linspace(-1, 1, output.numel()).view(output.shape)).sum().backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    events = profiler.profiler.kineto_results.events()
    return output, gradients, " ".join({event.name() for event in events})


@pytest.mark.parametrize("name", TRANSFORMERS_MODELS)
def test_transformers_model_keeps_outputs_and_gradients(name):
    transformers = pytest.importorskip("transformers")
    prefix, sizes = TRANSFORMERS_MODELS[name]
    backbone = transformers.ResNetConfig(
        embedding_size=8,
        hidden_sizes=[8, 16, 24, 32],
        depths=[1] * 4,
        layer_type="basic",
        out_indices=[1, 2, 3, 4] if name == "mask2former" else [2, 3, 4],
    )
    config = getattr(transformers, f"{prefix}Config")(backbone_config=backbone, **sizes)
    model = getattr(transformers, f"{prefix}Model")(config).double().eval()
    for key, parameter in model.named_parameters():
        if "sampling_offsets" in key or "attention_weights" in key:
            parameter.data += 0.1 * torch.randn_like(parameter)
    inputs = dict(pixel_values=torch.randn(2, 3, 96, 128, dtype=torch.float64))
    if name == "grounding_dino":
        inputs["input_ids"] = torch.tensor([[101, 7, 1012, 102]] * 2)
    key = "transformer_decoder_last_hidden_state" if name == "mask2former" else "last_hidden_state"
    replaced = copy.deepcopy(model)
    assert replace_operators(replaced)
    actual, expected = (
        run_with_gradients(variant, lambda model: model(**inputs)[key])
        for variant in (replaced, model)
    )
    assert "grid_sampler" not in actual[2] and "mmdeform::" not in expected[2]
    assert name.endswith("discrete") or "grid_sampler" in expected[2]
    assert_close(actual[:2], expected[:2], rtol=1e-6, atol=1e-6)


def test_torchvision_layers_keep_outputs_and_gradients():
    model = nn.Sequential(
        SelfOffsetConv(4, 4, 3, padding=1), DeformConv(4, 4, 3), FunctionalConv(4, 4, 3, padding=1)
    )
    image = torch.randn(2, 4, 7, 8)
    expected = run_with_gradients(model, lambda model: model(image))
    assert replace_operators(model) == replace_operators(model) == ["0", "2"]
    for variant in (model, copy.deepcopy(model)):
        actual = run_with_gradients(variant, lambda model: model(image))
        assert "torchvision::" in expected[2] and "torchvision::" not in actual[2]
        assert_close(actual[:2], expected[:2], rtol=1e-4, atol=1e-4)


def test_nested_operator_is_replaced_and_shares_module_globals(monkeypatch):
    layer, image = GlobalStateConv(4, 4, 3, bias=False), torch.randn(1, 4, 5, 5)
    monkeypatch.setitem(globals(), "call_count", 0)
    expected = layer(image)
    assert replace_operators(layer) == [""]
    monkeypatch.setitem(globals(), "call_count", 2)
    output, _, operator_names = run_with_gradients(layer, lambda layer: layer(image))
    assert call_count == 3 and "torchvision::" not in operator_names
    assert_close(output, 3 * expected, rtol=1e-4, atol=1e-4)


def test_replaced_layer_supports_pickling_and_compilation():
    layer = torchvision.ops.DeformConv2d(2, 2, 3)
    inputs = torch.randn(1, 2, 5, 5), torch.randn(1, 18, 3, 3)
    expected, graphs = layer(*inputs), []
    assert replace_operators(layer) == [""]
    restored = pickle.loads(pickle.dumps(layer))
    compiled = torch.compile(restored, backend=lambda graph, _: graphs.append(graph) or graph)
    assert isinstance(restored, torchvision.ops.DeformConv2d)
    assert_close(compiled(*inputs), expected)
    assert "mmdeform" in graphs[0].code


def test_mmcv_layers_stop_calling_compiled_extension(monkeypatch):
    model = nn.ModuleList(
        [
            mmcv.ops.DeformConv2dPack(4, 4, 3),
            mmcv.ops.ModulatedDeformConv2dPack(4, 4, 3),
            mmcv.ops.DeformRoIPoolPack(2, 4, 8),
            mmcv.ops.MultiScaleDeformableAttention(4, 2, 1, dropout=0),
        ]
    )
    image, rois = torch.randn(1, 4, 6, 6), torch.tensor([[0.0, 1, 1, 4, 5]])
    attention = dict(
        reference_points=torch.rand(1, 36, 1, 2), spatial_shapes=torch.tensor([[6, 6]])
    )

    def run_layers():
        attended = model[3](image.flatten(2).permute(2, 0, 1), **attention)
        return model[0](image), model[1](image), model[2](image, rois), attended

    randomize_offsets(model, 0.2)
    expected = run_layers()
    # Restore the bindings of a compiled mmcv. Under mmcv-lite, calling them raises an error.
    for layer, name, function_name in (
        (model[0], "deform_conv2d", "DeformConv2dFunction"),
        (model[1], "modulated_deform_conv2d", "ModulatedDeformConv2dFunction"),
        (model[2], "deform_roi_pool", "DeformRoIPoolFunction"),
    ):
        namespace = layer.forward.__globals__
        monkeypatch.setitem(namespace, name, namespace[function_name].apply)
    assert replace_operators(model) == ["0", "1", "2", "3"]
    assert_close(run_layers(), expected)
