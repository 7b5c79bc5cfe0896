import copy

import pytest
import torch
import torchvision
from helpers import randomize_offsets
from mmcv.cnn.bricks import Conv2dAdaptivePadding
from torch import nn
from torch.testing import assert_close

from mmdeform import make_deformable
from mmdeform.nn import DeformConv


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize("modulated", [False, True])
def test_conversion_preserves_output_and_loads_baseline_weights(modulated):
    baseline, image = torchvision.models.resnet18().eval(), torch.randn(1, 3, 40, 56)
    converted = make_deformable(copy.deepcopy(baseline), ["layer3", "layer4.*.conv2"], modulated, 2)
    assert sum(isinstance(layer, DeformConv) for layer in converted.modules()) == 6
    assert_close(converted(image), baseline(image), rtol=1e-4, atol=1e-4)
    assert not torch.allclose(randomize_offsets(converted)(image), baseline(image), atol=1e-3)
    converted.load_state_dict(baseline.state_dict(), strict=True)
    assert_close(converted(image), baseline(image), rtol=1e-4, atol=1e-4)


def test_conversion_preserves_bias_sharing_dtype_and_requires_grad():
    shared = nn.Conv2d(4, 4, (3, 5), padding="same", groups=2).requires_grad_(False)
    network, image = nn.Sequential(shared, nn.ReLU(), shared).double(), torch.randn(1, 4, 6, 6)
    expected, converted = network(image.double()), make_deformable(network, modulated=True)
    assert isinstance(converted[0], DeformConv) and converted[0] is converted[2]
    assert not any(parameter.requires_grad for parameter in converted.parameters())
    assert_close(converted(image.double()), expected)


def test_conversion_errors_name_the_layer():
    with pytest.raises(ValueError, match=r"'layer5' selects no.*block.0"):
        make_deformable(nn.ModuleDict(dict(block=nn.Sequential(nn.Conv2d(1, 1, 3)))), "layer5")
    with pytest.raises(ValueError, match="cannot convert layer '0'"):
        make_deformable(nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Conv2d(1, 1, 3))))


@pytest.mark.parametrize("kernel_size, stride", [(3, 1), (3, 2), (4, 3), (1, 2)])
@pytest.mark.parametrize(
    "type_name",
    ["Conv2dSame", "StdConv2d", "StdConv2dSame", "ScaledStdConv2d", "ScaledStdConv2dSame", "mmcv"],
)
def test_conversion_preserves_output_and_gradients_of_conv2d_subclass(
    type_name, kernel_size, stride
):
    conv_type = Conv2dAdaptivePadding
    if type_name != "mmcv":
        conv_type = getattr(pytest.importorskip("timm.layers"), type_name)
    conv = conv_type(4, 6, kernel_size, stride=stride)
    layer = make_deformable(conv)
    assert isinstance(layer, DeformConv) and conv.state_dict().keys() < layer.state_dict().keys()
    for image in (torch.randn(2, 4, 8, 11), torch.randn(2, 4, 9, 6)):
        actual, expected = (
            (output, torch.autograd.grad(output.square().sum(), list(conv.parameters())))
            for output in (layer(image), conv(image))
        )
        assert_close(actual, expected, rtol=1e-3, atol=1e-2)


def test_deforming_convnext_adds_under_ten_percent_of_parameters():
    with torch.device("meta"):
        network = torchvision.models.convnext_tiny()
    baseline_count = count_parameters(network)
    make_deformable(network, ["features.[4-7]"], modulated=True)
    assert baseline_count < count_parameters(network) < 1.1 * baseline_count


@pytest.mark.parametrize("kind", ["DeformConv", "DCNv4"])
def test_conversion_preserves_hooks_and_their_handles(kind):
    conv, image = nn.Conv2d(4, 4, 3), torch.randn(1, 4, 5, 5)
    expected = conv(image)
    handle = conv.register_forward_hook(lambda module, args, output: 2 * output)
    converted = make_deformable(conv, kind=kind)
    assert_close(converted(image), 2 * expected)
    handle.remove()
    assert_close(converted(image), expected)


def test_conversion_rejects_modules_as_layer_names():
    network = nn.Sequential(nn.Conv2d(4, 4, 3))
    with pytest.raises(TypeError, match="layers must be names.*got Conv2d"):
        make_deformable(network, [network[0]])
