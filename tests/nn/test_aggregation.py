import numpy as np
import pytest
import torch
import torchvision
from helpers import randomize_offsets
from operator_helpers import get_reference_path
from torch import nn
from torch.testing import assert_close

from mmdeform.nn import DCNv3, DCNv4


def randomize_parameters(layer):
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.3)
    return layer


def aggregate_with_torchvision(values, offset, mask, stride=1, padding=1):
    """Return the 3×3 aggregation of `values` without the center tap, using torchvision.

    `mask` is [batch, height, width, groups, 8].
    """
    full_offset = offset.new_zeros(*mask.shape[:4], 9, 2)
    full_mask = mask.new_zeros(*mask.shape[:4], 9)
    row_major_taps = [0, 3, 6, 1, 7, 2, 5, 8]
    full_offset[..., row_major_taps, :] = offset.reshape(*mask.shape, 2).flip(5)
    full_mask[..., row_major_taps] = mask
    input, offset, mask = (
        tensor.flatten(3).permute(0, 3, 1, 2) for tensor in (values, full_offset, full_mask)
    )
    weight = torch.ones(input.shape[1], 1, 3, 3)
    output = torchvision.ops.deform_conv2d(input, offset, weight, None, stride, padding, mask=mask)
    return output.permute(0, 2, 3, 1)


def blend_center_feature(layer, output, center, gate_input):
    logits = gate_input @ layer.center_feature_scale_proj_weight.T
    gate = (logits + layer.center_feature_scale_proj_bias).sigmoid()[..., None]
    output, center = (tensor.unflatten(3, (layer.group, -1)) for tensor in (output, center))
    return (output * (1 - gate) + center * gate).flatten(3)


def test_dcnv3_reproduces_authors_output_from_their_weights():
    stored = np.load(get_reference_path("reference/dcnv3.npz"))
    state = {k[len("layer/state/") :]: torch.tensor(stored[k]) for k in stored if "/state/" in k}
    group, offset_scale = int(stored["layer/groups"]), float(stored["layer/offset_scale"])
    layer = DCNv3(16, group=group, offset_scale=offset_scale)
    layer.load_state_dict(state)
    output = layer(torch.tensor(stored["layer/input"]))
    assert_close(output, torch.tensor(stored["layer/output"]), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("stride, pad", [(1, 1), (2, 1), (2, 0)])
def test_dcnv3_options_match_torchvision_reference(stride, pad):
    options = dict(dw_kernel_size=5, center_feature_scale=True, remove_center=True)
    layer = randomize_parameters(DCNv3(8, group=2, stride=stride, pad=pad, **options))
    input = torch.randn(2, 7, 8, 8)
    centers = slice(None), slice(1 - pad, 6 + pad, stride), slice(1 - pad, 7 + pad, stride)
    context, values = layer.dw_conv(input.permute(0, 3, 1, 2))[centers], layer.input_proj(input)
    mask = layer.mask(context).unflatten(3, (2, 8)).softmax(4)
    output = aggregate_with_torchvision(values, layer.offset(context), mask, stride, pad)
    expected = layer.output_proj(blend_center_feature(layer, output, values[centers], context))
    assert_close(layer(input), expected, rtol=1e-4, atol=1e-4)


def test_dcnv4_options_match_torchvision_reference():
    options = dict(dw_kernel_size=3, center_feature_scale=True, remove_center=True)
    layer = randomize_parameters(DCNv4(6, group=3, output_bias=False, **options))
    input = torch.randn(2, 5, 7, 6)
    context = layer.offset_mask_dw(input.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
    offset, mask = layer.offset_mask(context).unflatten(3, (3, 24)).split([16, 8], 4)
    values = layer.value_proj(input)
    output = aggregate_with_torchvision(values, offset, mask)
    expected = blend_center_feature(layer, output, values, output) @ layer.output_proj.weight.T
    assert_close(layer(input), expected, rtol=1e-4, atol=1e-4)
    assert_close(layer(input.flatten(1, 2), (5, 7)), expected.flatten(1, 2), rtol=1e-4, atol=1e-4)


def test_dcnv4_reads_offsets_then_weights_of_each_group():
    layer, input = DCNv4(4, group=2), torch.randn(1, 5, 6, 4)
    assert layer.offset_mask.out_features == 56 and not layer(input).any()
    by_group = layer.offset_mask.bias.data[:54].view(2, 27)
    by_group[0, 18 + 4] = 2  # Group 0: the center tap, with weight 2.
    by_group[1, 18 + 1], by_group[1, 2] = 1, 2  # Group 1: the left tap, with dx=2.
    values = layer.value_proj(input)
    shifted = nn.functional.pad(values[:, :, 1:, 2:], (0, 0, 0, 1))
    assert_close(layer(input), layer.output_proj(torch.cat([2 * values[..., :2], shifted], 3)))


def test_state_dict_keys_follow_options():
    assert set(DCNv4(16, without_pointwise=True).state_dict()) == {
        "offset_mask.weight",
        "offset_mask.bias",
    }
    assert "dw_conv.1.0.running_mean" in DCNv3(16, norm_layer="BN", act_layer="SiLU").state_dict()


def test_dcnv4_rejects_ambiguous_three_dimensional_input():
    with pytest.raises(ValueError, match=r"pass shape=\(height, width\)"):
        DCNv4(8)(torch.randn(2, 16, 8))


@pytest.mark.parametrize("layer_type", [DCNv3, DCNv4])
def test_authors_reset_method_zeroes_offsets_and_biases(layer_type):
    layer = randomize_parameters(layer_type(8, center_feature_scale=True))
    layer._reset_parameters()
    for name, parameter in layer.named_parameters():
        assert parameter.any() == (name.endswith("_proj.weight") or "dw_conv" in name), name


def test_dcnv4_flattened_input_has_optional_batch_axis_and_validates_shape():
    layer, input = randomize_offsets(DCNv4(8, group=2)), torch.randn(1, 6, 8)
    assert_close(layer(input[0], shape=(2, 3)), layer(input, shape=(2, 3))[0])
    with pytest.raises(ValueError, match=r"shape=\(2, 2\), got \[1, 6, 8\]"):
        layer(input, shape=(2, 2))
