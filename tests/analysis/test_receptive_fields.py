import copy
import random
import subprocess
import sys

import pytest
import torch
import torchvision
from helpers import build_model
from hypothesis import given, settings
from hypothesis import strategies as st
from mmdet.registry import MODELS
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from mmdeform import make_deformable
from mmdeform.analysis import receptive_fields
from mmdeform.nn import DeformConv


class FunctionModule(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleDict(layers)

    def forward(self, x):
        return self.function(x, **self.layers)


def trace_function(function, shape=(2, 32, 32), **layers):
    return receptive_fields(FunctionModule(function, **layers), shape)[""]


def create_conv(kernel=3, **kwargs):
    return nn.Conv2d(2, 2, kernel, **kwargs)


def test_field_sizes_match_published_values():
    vgg = receptive_fields(MODELS.build(dict(type="FCNVGG16")), (3, 224, 224))
    layers = "features.16", "features.23", "features.30", "classifier.0"
    assert [vgg[name].size for name in layers] == [(44, 44), (100, 100), (212, 212), (404, 404)]
    alexnet = receptive_fields(MODELS.build(dict(type="FCNAlexNet")), (3, 224, 224))
    assert [alexnet[name].size[0] for name in ("features.12", "classifier.1")] == [195, 355]
    field = receptive_fields(
        nn.Sequential(create_conv(stride=2), create_conv(stride=2)), (2, 20, 20)
    )[""]
    assert (field.size, field.stride, field.start) == ((7, 7), (4, 4), (3, 3))


def linearize_network(network):
    """Use positive weights and average pooling, so that every path contributes to the gradient."""
    for name, layer in list(network.named_modules()):
        if isinstance(layer, nn.MaxPool2d):
            average = nn.AvgPool2d(layer.kernel_size, layer.stride, layer.padding, layer.ceil_mode)
            network.set_submodule(name, average)
    for parameter in network.parameters():
        nn.init.constant_(parameter, 1 / parameter[0].numel())
    network.double().eval()
    return network


def assert_field_matches_gradient(field, output, image, cells, exact=True):
    """Return the largest gradient support, per axis, of the `cells` whose field has no padding."""
    max_size = [0, 0]
    for cell in cells:
        features = output[0, :, cell[0], cell[1]]
        (gradient,) = torch.autograd.grad(features.sum(), image, retain_graph=True)
        support = gradient[0].sum(0).nonzero()
        extents = [tuple(field.get_extents(axis)[cell[axis]].tolist()) for axis in (0, 1)]
        is_interior = all(a >= 0 and b < size for (a, b), size in zip(extents, image.shape[2:]))
        for axis, (first, last) in enumerate(extents if len(support) else ()):
            expected = support[:, axis].min().item(), support[:, axis].max().item()
            assert first <= expected[0] and expected[1] <= last
            if exact and is_interior:
                assert (first, last) == expected
                max_size[axis] = max(max_size[axis], expected[1] - expected[0] + 1)
    return tuple(max_size)


def create_random_block(rng):
    def choose_pair(*values):
        return rng.choice(values), rng.choice(values)

    def create_same_conv():
        kernel, dilation = choose_pair(1, 3, 5), choose_pair(1, 2)
        padding = [d * (k // 2) for k, d in zip(kernel, dilation)]
        return create_conv(kernel, dilation=dilation, padding=padding)

    def add_upsampled_features(x, down):
        upsampled = functional.interpolate(down(x), scale_factor=2, mode=mode)
        return x + upsampled[..., : x.shape[2], : x.shape[3]]

    mode = rng.choice(["nearest", "nearest-exact", "bilinear", "bicubic"])
    padding = choose_pair(0, 1, 2) + choose_pair(0, 3)
    factories = [
        lambda: create_conv(
            choose_pair(1, 2, 3),
            stride=choose_pair(1, 2),
            dilation=choose_pair(1, 2),
            padding=choose_pair(0, 1),
        ),
        lambda: nn.MaxPool2d(rng.choice([2, 3]), 2, ceil_mode=True),
        lambda: nn.ConvTranspose2d(2, 2, choose_pair(2, 3, 4), 2, choose_pair(0, 1)),
        lambda: FunctionModule(lambda x, a: functional.relu(a(a(x)) + x), a=create_same_conv()),
        lambda: FunctionModule(
            lambda x, a, b: a(x).add_(b(x)),
            a=create_conv(stride=2, padding=1),
            b=create_conv(1, stride=2),
        ),
        lambda: FunctionModule(
            lambda x, a, b, c: c(torch.cat([a(x), b(x)], 1)),
            a=create_same_conv(),
            b=create_same_conv(),
            c=nn.Conv2d(4, 2, 1),
        ),
        lambda: FunctionModule(add_upsampled_features, down=create_conv(stride=2, padding=1)),
        lambda: FunctionModule(
            lambda x: functional.avg_pool2d(functional.pad(x, padding), 2, 1)[..., 1:, 2:-1]
        ),
        lambda: FunctionModule(lambda x: x[..., ::2, 1::2]),
        lambda: nn.Sequential(nn.Conv2d(2, 8, 3), nn.PixelShuffle(2)),
    ]
    return rng.choice(factories)()


@settings(max_examples=80)
@given(seed=st.integers(0, 10_000))
def test_fields_of_random_networks_match_gradient_support(seed):
    rng = random.Random(seed)
    network = nn.Sequential(*(create_random_block(rng) for _ in range(rng.randint(1, 4))))
    shape = 2, rng.randint(150, 170), rng.randint(150, 170)
    field = receptive_fields(network, shape)[""]
    image = torch.ones(1, *shape, dtype=torch.float64, requires_grad=True)
    output = linearize_network(network)(image)
    height, width = output.shape[2:]
    radius = min(8, height // 2, width // 2)
    center_cells = [(height // 2 + i, width // 2 + i) for i in range(-radius, radius)]
    assert assert_field_matches_gradient(field, output, image, center_cells) == field.size
    # A corner's field can include padding of a cropped feature map that lies inside the image.
    corners = (0, 0), (height - 1, width - 1)
    assert_field_matches_gradient(field, output, image, corners, exact=False)


@pytest.mark.parametrize("size", [(704, 704), (690, 715)])
def test_fields_of_resnet_with_fpn_match_gradient_support(size):
    backbone = MODELS.build(dict(type="ResNet", depth=50, base_channels=2, stem_channels=2))
    neck = MODELS.build(dict(type="FPN", in_channels=[8, 16, 32, 64], out_channels=2, num_outs=5))
    network = nn.Sequential(backbone, neck)
    levels = receptive_fields(network, (3, *size))[""].parts
    assert [level.stride for level in levels] == [(stride, stride) for stride in (4, 8, 16, 32, 64)]
    image = torch.ones(1, 3, *size, dtype=torch.float64, requires_grad=True)
    for field, output in zip(levels, linearize_network(network)(image)):
        steps = range(max(1, 32 // field.stride[0]))
        cells = [(output.shape[2] // 2 + i, output.shape[3] // 2 + i) for i in steps]
        assert assert_field_matches_gradient(field, output, image, cells) == field.size


GLOBAL_LAYERS = dict(
    squeeze_excitation=lambda: torchvision.ops.SqueezeExcitation(2, 2),
    group_norm=lambda: nn.GroupNorm(1, 2),
    instance_norm=lambda: nn.InstanceNorm2d(2),
    classifier=lambda: nn.Sequential(nn.Flatten(), nn.LazyLinear(3)),
    attention=lambda: FunctionModule(
        lambda x, block: block(x.flatten(2).mT).mT.reshape(x.shape),
        block=nn.TransformerEncoderLayer(2, 1, 4, batch_first=True),
    ),
)


@pytest.mark.parametrize("name", GLOBAL_LAYERS)
def test_global_operator_gives_field_of_input_size(name):
    network = nn.Sequential(create_conv(stride=2), GLOBAL_LAYERS[name]())
    network(torch.zeros(1, 2, 20, 26))
    fields = receptive_fields(network, (2, 20, 26))
    assert fields["0"].size == (3, 3)
    assert fields[""].size == (20, 26) and fields[""].is_global


def test_pointwise_layers_in_token_layout_keep_field_local():
    def process_tokens(x, first, norm, linear):
        x = first(x)
        return linear(norm(x.flatten(2).mT)).mT.reshape(x.shape)

    field = trace_function(
        process_tokens,
        (2, 21, 33),
        first=create_conv((3, 5), stride=2),
        norm=nn.LayerNorm(2),
        linear=nn.Linear(2, 2),
    )
    assert (field.size, field.stride, field.start) == ((3, 5), (2, 2), (1, 2))
    convnext_stage = torchvision.models.convnext_tiny().features[:2]
    assert receptive_fields(convnext_stage, (3, 64, 64))[""].size == (76, 76)


@pytest.mark.parametrize("factor", [2, 4])
def test_space_to_depth_multiplies_stride(factor):
    network = nn.Sequential(nn.PixelUnshuffle(factor), nn.Conv2d(factor**2, 1, 3, padding=1))
    fields, center = receptive_fields(network, (1, 64, 64)), (factor - 1) / 2
    for name, size in (("0", factor), ("1", 3 * factor)):
        field = fields[name]
        assert (field.size[0], field.stride[0], field.start[0]) == (size, factor, center)


def test_windowed_attention_is_local_and_masked_attention_is_unknown():
    fields = receptive_fields(torchvision.models.swin_t().features[:2], (3, 112, 112))
    assert fields["1.0"].size == (28, 28) and fields["1.0"].stride == (4, 4)
    assert "attention mask" in fields["1.1"].unknown


def assign_to_slice(x):
    result = torch.zeros_like(x)
    result[..., 1:] = x[..., :-1]
    return result


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.cumsum(2),
        lambda x: torch.fft.fft2(x).real,
        assign_to_slice,
        lambda x: x / (x.max().item() + 1),
    ],
)
def test_unsupported_operator_makes_later_fields_unknown(function):
    fields = receptive_fields(
        nn.Sequential(create_conv(), FunctionModule(function), create_conv()), (2, 16, 16)
    )
    assert fields["0"].size == (3, 3)
    assert fields["2"].size is None and fields["2"].unknown


def test_shared_module_has_one_part_per_call():
    fields = receptive_fields(
        FunctionModule(lambda x, a, b: a(a(x)), a=create_conv(stride=2), b=create_conv()),
        (2, 32, 32),
    )
    assert [part.size[0] for part in fields["layers.a"].parts] == [3, 7]
    assert fields["layers.a"].size == (7, 7) and fields["layers.b"].unknown == "did not run"


def test_deformable_layer_has_zero_offset_field():
    baseline = nn.Sequential(create_conv(), create_conv(dilation=2, stride=2), create_conv())
    expected, fields = (
        receptive_fields(baseline, (2, 32, 32)),
        receptive_fields(make_deformable(copy.deepcopy(baseline), "1"), (2, 32, 32)),
    )
    assert all(fields[name].size == field.size for name, field in expected.items())
    assert [fields[name].deformable for name in "012"] == [False, True, True]
    functional_call = trace_function(
        lambda x, a, offsets: torchvision.ops.deform_conv2d(x, offsets(x), a.weight, padding=1),
        a=create_conv(),
        offsets=nn.Conv2d(2, 18, 7, padding=3),
    )
    assert functional_call.size == (3, 3) and functional_call.deformable


def test_tracing_preserves_model_and_rng_state():
    model = build_model("demo").train()
    model.backbone.layer1.eval()
    before = (
        copy.deepcopy(model.state_dict()),
        [m.training for m in model.modules()],
        torch.get_rng_state(),
    )
    assert receptive_fields(model, (3, 64, 64))["rpn_head"].stride == (8, 8)
    assert_close(
        (model.state_dict(), [m.training for m in model.modules()], torch.get_rng_state()), before
    )
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


@pytest.mark.parametrize(("size", "expected_start"), [(32, 1), (33, 0)])
def test_deformable_layer_with_same_padding_has_input_dependent_start(size, expected_start):
    field = receptive_fields(DeformConv(2, 2, 3, stride=2, padding="same"), (2, size, size))[""]
    assert (field.size, field.start, field.deformable) == ((3, 3), (expected_start,) * 2, True)


def test_tracing_imports_no_openmmlab_opencv_or_matplotlib_module():
    source = """
import sys, torch
from mmdeform.tracing import receptive_fields
assert receptive_fields(torch.nn.Conv2d(1, 1, 3), (1, 8, 8))[""].size == (3, 3)
print({"mmdet", "mmcv", "mmengine", "cv2", "matplotlib"} & sys.modules.keys() or "none")
"""
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "none\n"
