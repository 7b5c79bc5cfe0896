"""Test that the layers follow the conventions of torch's modules."""

import pickle

import pytest
import torch
from helpers import run_python
from torch.testing import assert_close

from mmdeform import nn

ROIS = torch.tensor([[0.0, 1, 1, 5, 4]])
# Constructor arguments, keyword arguments, and each input's shape (or the input itself).
LAYERS = {
    nn.DeformConv2d: ((4, 4, 3), {}, [(1, 4, 5, 6), (1, 18, 3, 4)]),
    nn.DeformConv: ((4, 4, 3), dict(modulated=True), [(1, 4, 5, 6)]),
    nn.DCNv3: ((8,), dict(center_feature_scale=True), [(1, 5, 6, 8)]),
    nn.DCNv4: ((8,), dict(dw_kernel_size=3), [(1, 5, 6, 8)]),
    nn.DeformRoIPool: ((4, 2, 8, True), dict(output_size=2), [(1, 4, 6, 6), ROIS]),
    nn.PSRoIPool: ((4, 2, 2), dict(output_size=2), [(1, 4, 6, 6), ROIS]),
    nn.MultiScaleDeformableAttention: (
        (8, 1, 2, 2),
        {},
        [(1, 3, 8), (1, 3, 1, 2), (1, 6, 8), torch.tensor([[2, 3]])],
    ),
}


def create_layer_and_inputs(layer_type, **factory):
    args, kwargs, shapes = LAYERS[layer_type]
    inputs = [torch.rand(item, **factory) if isinstance(item, tuple) else item for item in shapes]
    return layer_type(*args, **kwargs, **factory), inputs


@pytest.mark.parametrize("layer_type", LAYERS)
def test_layer_accepts_device_and_dtype(layer_type):
    layer, _ = create_layer_and_inputs(layer_type, device="meta", dtype=torch.float64)
    tensors = layer.state_dict().values()
    assert {(tensor.device.type, tensor.dtype) for tensor in tensors} == {("meta", torch.float64)}
    assert layer.extra_repr() and layer.extra_repr() in repr(layer)


@pytest.mark.parametrize("layer_type", LAYERS)
def test_pickled_layer_gives_same_output(layer_type):
    layer, inputs = create_layer_and_inputs(layer_type)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    assert_close(pickle.loads(pickle.dumps(layer))(*inputs), layer(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize("layer_type", [nn.DeformConv, nn.DCNv3, nn.DCNv4])
def test_layer_accepts_unbatched_input(layer_type):
    layer, (input,) = create_layer_and_inputs(layer_type)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    assert_close(layer(input[0]), layer(input)[0])


def test_layers_import_without_openmmlab_packages():
    result = run_python("""
import sys
sys.modules.update(dict.fromkeys(["mmengine", "mmcv", "mmdet", "cv2", "matplotlib"]))
import mmdeform, torch
print(type(mmdeform.make_deformable(torch.nn.Conv2d(2, 2, 3))) is mmdeform.nn.DeformConv)
print(mmdeform.replace_operators(torch.nn.ReLU()))""")
    assert result.stdout.split() == ["True", "[]"], result.stderr
