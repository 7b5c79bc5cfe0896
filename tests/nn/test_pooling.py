import mmcv.ops
import pytest
import torch
import torchvision
from helpers import randomize_offsets
from operator_helpers import append_gradients
from torch.testing import assert_close

from mmdeform.nn import DeformRoIPool, PSRoIPool

ROIS = torch.tensor([[0.0, 1, 1, 7, 6], [0, 2, 0, 5, 8]])


@pytest.mark.parametrize("modulated", [False, True])
def test_mmcv_state_dict_gives_same_output(modulated):
    mmcv_type = mmcv.ops.ModulatedDeformRoIPoolPack if modulated else mmcv.ops.DeformRoIPoolPack
    reference = randomize_offsets(mmcv_type(3, 4, deform_fc_channels=16), 0.2)
    layer, features = DeformRoIPool(4, 3, 16, modulated, output_size=3), torch.randn(1, 4, 8, 8)
    layer.load_state_dict(reference.state_dict())
    assert_close(layer(features, ROIS), reference(features, ROIS))


@pytest.mark.parametrize("modulated", [False, True])
@pytest.mark.parametrize("offset_layers", [1, 3])
def test_empty_state_dict_gives_roi_align(offset_layers, modulated):
    layer = randomize_offsets(DeformRoIPool(4, offset_layers, 16, modulated, output_size=3))
    layer.load_state_dict({})
    features = torch.randn(1, 4, 8, 8)
    assert_close(layer(features, ROIS), torchvision.ops.roi_align(features, ROIS, 3, aligned=True))
    assert layer(features, ROIS[:0]).shape == (0, 4, 3, 3)


@pytest.mark.parametrize("ratio", [0, 4])
def test_pooling_before_convolution_gives_same_offsets(ratio, monkeypatch):
    layer = PSRoIPool(20, 40, 40, output_size=(2, 3), spatial_scale=0.5, sampling_ratio=ratio)
    features = torch.randn(2, 20, 9, 11, requires_grad=True)
    tensors = features, *randomize_offsets(layer, 1).conv_offset.parameters()
    rois = torch.tensor([[1, 1.3, 2.2, 14.9, 11.4], [0, -9, 5.1, 30, 40]])
    assert layer._should_pool_first(features, rois)
    actual = append_gradients(layer.predict_offsets(features, rois), *tensors)
    monkeypatch.setattr(layer, "_should_pool_first", lambda *args: False)
    expected = append_gradients(layer.predict_offsets(features, rois), *tensors)
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_chunked_position_sensitive_pooling_gives_same_output(monkeypatch):
    layer = randomize_offsets(PSRoIPool(4, 3, 3, output_size=2), std=0.5)
    features, corners = torch.randn(2, 4, 9, 9), 4 * torch.rand(7, 2)
    rois = torch.cat([torch.randint(2, (7, 1)), corners, corners + 4], 1)
    expected = layer(features, rois)
    monkeypatch.setattr("mmdeform.nn.pooling._MAX_OFFSETS_PER_CHUNK", 50)
    assert layer.rois_per_chunk == 2
    with torch.no_grad():
        assert_close(layer(features, rois), expected)


def test_reset_parameters_initializes_mask_scale():
    layer = DeformRoIPool(4, modulated=True, output_size=2, device="meta").to_empty(device="cpu")
    layer.mask_scale.fill_(torch.nan)
    layer.reset_parameters()
    assert layer.mask_scale == 1
