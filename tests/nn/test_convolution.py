import pickle

import mmcv.ops
import pytest
import torch
import torchvision
from helpers import randomize_offsets
from torch import nn
from torch.testing import assert_close

from mmdeform import make_deformable
from mmdeform.nn import DeformConv, DeformConv2d


def test_deform_conv2d_matches_torchvision_initialization_and_output():
    layers = []
    for layer_type in (DeformConv2d, torchvision.ops.DeformConv2d):
        torch.manual_seed(0)
        layers.append(layer_type(4, 6, (3, 2), stride=(2, 1), padding=1, dilation=(1, 2), groups=2))
    assert_close(layers[0].state_dict(), layers[1].state_dict(), rtol=0, atol=0)
    inputs = torch.randn(2, 4, 7, 8), torch.randn(2, 24, 4, 8), torch.rand(2, 12, 4, 8)
    expected = layers[1](*inputs)
    assert_close(layers[0](*inputs), expected)
    assert_close(layers[0](*(tensor[1] for tensor in inputs)), expected[1])


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("pointwise_offsets", [False, True])
@pytest.mark.parametrize(
    "kwargs",
    [
        dict(kernel_size=3, padding="same", dilation=2),
        dict(kernel_size=(4, 3), padding="same"),
        dict(kernel_size=(2, 5), padding="valid", stride=2),
        dict(kernel_size=3, padding=(3, 0), stride=(1, 2)),
        dict(kernel_size=3, padding=(1, 2), padding_mode="reflect"),
        dict(kernel_size=2, padding="same", padding_mode="circular"),
    ],
)
def test_zero_offsets_match_conv2d_for_every_padding(kwargs, pointwise_offsets):
    reference, image = nn.Conv2d(4, 6, **kwargs), torch.randn(2, 4, 9, 10)
    layer = DeformConv(4, 6, **kwargs, pointwise_offsets=pointwise_offsets)
    layer.load_state_dict(reference.state_dict())
    assert_close(layer(image), reference(image))


def test_pointwise_offsets_are_predicted_from_window_center():
    pointwise, dense = (
        DeformConv(4, 4, 5, stride=2, padding=1, dilation=2, groups=4, pointwise_offsets=value)
        for value in (None, False)
    )
    state, image = randomize_offsets(pointwise, 0.5).state_dict(), torch.randn(1, 4, 14, 15)
    assert state["conv_offset.weight"].shape == (50, 4, 1, 1)
    state["conv_offset.weight"] = nn.functional.pad(state["conv_offset.weight"], [2] * 4)
    dense.load_state_dict(state)
    assert_close(pointwise(image), dense(image))


def test_depthwise_layer_loads_full_size_offset_kernel():
    source = randomize_offsets(
        DeformConv(4, 4, 3, padding=1, groups=4, pointwise_offsets=False), 0.2
    )
    layer, image = DeformConv(4, 4, 3, padding=1, groups=4), torch.randn(1, 4, 6, 7)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    layer.load_state_dict(source.state_dict())
    assert_close(layer(image), source(image))
    layer(image).sum().backward()
    optimizer.step()
    assert not layer.conv_offset.weight.equal(source.conv_offset.weight)


@pytest.mark.parametrize("modulated", [False, True])
def test_mmcv_state_dict_gives_same_output(modulated):
    mmcv_type = mmcv.ops.ModulatedDeformConv2dPack if modulated else mmcv.ops.DeformConv2dPack
    reference = randomize_offsets(
        mmcv_type(4, 6, 3, padding=1, deform_groups=2, bias=modulated), 0.2
    )
    layer = make_deformable(nn.Conv2d(4, 6, 3, padding=1, bias=modulated), "*", modulated, 2)
    layer.load_state_dict(reference.state_dict())
    image = torch.randn(1, 4, 8, 8)
    assert_close(layer(image), reference(image))


def test_mask_starts_at_one_half_and_mask_scale_is_saved():
    layer, image = DeformConv(2, 2, 3, bias=False, modulated=True), torch.randn(1, 2, 5, 5)
    assert_close(layer(image), nn.functional.conv2d(image, layer.weight) / 2)
    converted = randomize_offsets(make_deformable(nn.Conv2d(2, 2, 3, bias=False), modulated=True))
    layer.load_state_dict(pickle.loads(pickle.dumps(converted)).state_dict())
    assert_close(layer(image), converted(image))


@pytest.mark.parametrize(
    "kwargs", [dict(groups=3), dict(deform_groups=0), dict(padding="full"), dict(padding_mode="x")]
)
def test_invalid_argument_is_named_in_error(kwargs):
    with pytest.raises(ValueError, match=f"^{next(iter(kwargs))}"):
        DeformConv(4, 4, 3, **kwargs)
