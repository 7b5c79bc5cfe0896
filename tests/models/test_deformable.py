"""Deformable layers in mmdet models: initialization, learning rates and timm backbones."""

import copy

import mmcv.ops
import pytest
import torch
from helpers import build_model
from mmdet.registry import MODELS
from mmengine.model import BaseModule
from mmengine.optim import build_optim_wrapper
from torch import nn
from torch.testing import assert_close

from mmdeform.checkpoints.loading import load_matching_weights
from mmdeform.config import read_config
from mmdeform.errors import UserError
from mmdeform.models import DCNv3, DCNv4, DeformConv, DeformRoIPool, PSRoIPool


def get_learning_rates(model, optim_wrapper):
    groups = build_optim_wrapper(model, optim_wrapper).optimizer.param_groups
    names = {parameter: name for name, parameter in model.named_parameters()}
    return {names[group["params"][0]]: group["lr"] for group in groups}


def test_parent_init_cfg_initializes_filters_but_not_offsets():
    parent = BaseModule(dict(type="Constant", layer=["Conv2d", "Linear"], val=1, bias=1))
    parent.layers = nn.Sequential(DeformConv(2, 2, 3), DeformRoIPool(2))
    parent.init_weights()
    for name, parameter in parent.named_parameters():
        assert (parameter == (0 if "offset" in name else 1)).all(), name


def test_custom_init_weights_leaves_offsets_at_zero():
    class OnesInitialized(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Conv2d(2, 2, 3))

        def init_weights(self):
            for parameter in self.parameters():
                nn.init.ones_(parameter)

    module = MODELS.build(dict(type="Deformable", base_type=OnesInitialized, deform={}))
    clone = copy.deepcopy(module)
    clone.init_weights()
    assert clone[0].weight.eq(1).all() and not clone[0].conv_offset.weight.any()
    assert not module[0].weight.eq(1).all()


def test_builtin_config_sets_offset_learning_rates():
    options = {"optim_wrapper.paramwise_cfg.dcn_offset_lr_mult": 0.25}
    optim_wrapper = read_config("faster_rcnn_dcn", options).optim_wrapper
    rates = get_learning_rates(build_model("faster_rcnn_dcn"), optim_wrapper)
    expected = {
        "backbone.layer4.0.conv2.weight": 1,
        "backbone.layer4.0.conv2.conv_offset.weight": 0.25,
        "backbone.layer4.0.conv2.conv_offset.bias": 0.25,
        "roi_head.bbox_roi_extractor.roi_layers.0.offset_fc.0.weight": 0.01,
    }
    assert {name: rates[name] / 5e-4 for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    "custom_keys, base_lr, offset_lr",
    [
        ({}, 1, 0.25),
        ({"backbone": dict(lr_mult=0.1)}, 0.1, 0.025),
        ({"backbone": dict(decay_mult=0)}, 1, 0.25),
    ],
)
def test_dcn_offset_lr_mult_scales_every_offset_predictor(custom_keys, base_lr, offset_lr):
    layers = DeformConv(4, 4, 3), mmcv.ops.DeformConv2dPack(4, 4, 3), DCNv3(4), DCNv4(4)
    model = nn.ModuleDict(dict(backbone=nn.Sequential(*layers, PSRoIPool(4, 1, 1))))
    paramwise = dict(dcn_offset_lr_mult=0.25, custom_keys=custom_keys)
    optimizer = dict(type="SGD", lr=1, weight_decay=0.1)
    rates = get_learning_rates(model, dict(optimizer=optimizer, paramwise_cfg=paramwise))
    predictors = "0.conv_offset", "1.conv_offset", "2.offset", "2.mask", "3.offset_mask"
    for name, lr in rates.items():
        is_predictor = name.removeprefix("backbone.").startswith(predictors)
        assert lr == pytest.approx(offset_lr if is_predictor else base_lr), name


def test_custom_key_for_offsets_overrides_dcn_offset_lr_mult():
    paramwise = dict(dcn_offset_lr_mult=0.25, custom_keys=dict(conv_offset=dict(lr_mult=3)))
    optim_wrapper = dict(optimizer=dict(type="SGD", lr=1), paramwise_cfg=paramwise)
    assert get_learning_rates(DeformConv(4, 4, 3), optim_wrapper)["conv_offset.weight"] == 3


@torch.no_grad()
def test_deformable_timm_backbone_loads_timm_weights():
    reference = pytest.importorskip("timm").create_model("convnext_atto").eval()
    cfg = dict(base_type="TimmBackbone", model_name="convnext_atto", out_indices=(1, 3))
    backbone = MODELS.build(dict(type="Deformable", deform=dict(layers="model.stages.3"), **cfg))
    assert not load_matching_weights(backbone, reference.state_dict()).missing
    image = torch.randn(1, 3, 64, 96)
    expected = reference.forward_intermediates(image, indices=[1, 3], intermediates_only=True)
    assert_close(backbone.eval()(image), tuple(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("model_name", ["convnext_unknown", "local-dir:resnet18"])
def test_timm_backbone_rejects_unknown_model_name(model_name):
    pytest.importorskip("timm")
    with pytest.raises(UserError, match=model_name):
        MODELS.build(dict(type="TimmBackbone", model_name=model_name))


def test_checkpoint_loader_accepts_full_size_offset_kernel_of_depthwise_layer():
    source, model = (
        nn.Sequential(DeformConv(4, 4, 3, groups=4, pointwise_offsets=value))
        for value in (False, None)
    )
    nn.init.normal_(source[0].conv_offset.weight)
    assert not any(load_matching_weights(model, source.state_dict()))
    assert_close(model.state_dict(), source.state_dict())
