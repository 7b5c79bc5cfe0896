"""Reading weights from URLs and files, and loading them into a backbone."""

import fractions
from unittest import mock

import pytest
import safetensors.torch
import torch
import torchvision
from mmdet.registry import MODELS
from mmengine.runner import CheckpointLoader
from torch.testing import assert_close

import mmdeform
from mmdeform.checkpoints import io
from mmdeform.checkpoints.pretrained import validate_pretrained_depth
from mmdeform.errors import UserError


@pytest.mark.parametrize("read_weights", [io.read_weights, CheckpointLoader.load_checkpoint])
def test_urls_with_same_file_name_are_cached_separately(read_weights, server_url, tmp_path):
    for index in range(2):
        (tmp_path / str(index)).mkdir()
        path = tmp_path / str(index) / "model.safetensors"
        safetensors.torch.save_file(dict(w=torch.tensor(index)), path)
        assert read_weights(f"{server_url}/{index}/model.safetensors?download=true")["w"] == index


def test_read_weights_supports_mmengine_schemes(server_url, tmp_path, monkeypatch):
    torch.save(dict(w=torch.ones(1)), tmp_path / "net.pth")
    monkeypatch.setitem(io._MODEL_ZOOS, "open-mmlab", lambda: dict(net=f"{server_url}/net.pth"))
    monkeypatch.setattr(CheckpointLoader, "_schemes", CheckpointLoader._schemes.copy())
    CheckpointLoader.register_scheme("custom://", lambda name, map_location: dict(w=name))
    assert io.read_weights("open-mmlab://net")["w"] == 1
    assert io.read_weights("custom://net")["w"] == "custom://net"
    with pytest.raises(UserError, match="not in mmengine's index"):
        io.read_weights("torchvision://unknown")


@pytest.mark.parametrize(
    ("suffix", "filename", "kwargs"),
    [
        ("", "model.safetensors", {}),
        ("@v1", "model.safetensors", dict(revision="v1")),
        ("/run/last.pth@refs/pr/1", "run/last.pth", dict(revision="refs/pr/1")),
    ],
)
def test_hugging_face_name_selects_file_and_revision(suffix, filename, kwargs, tmp_path):
    torch.save(dict(w=torch.ones(1)), tmp_path / "cached.pth")
    with mock.patch("huggingface_hub.hf_hub_download") as download:
        download.return_value = str(tmp_path / "cached.pth")
        assert io.read_weights(f"hf://owner/model{suffix}")["w"] == 1
        with pytest.raises(UserError, match="expected hf://OWNER/MODEL"):
            io.read_weights("hf://owner@v1")
    download.assert_called_once_with("owner/model", filename, **kwargs)


def test_legacy_file_is_read_with_safe_loader(tmp_path):
    def save_legacy_file(content):
        torch.save(content, tmp_path / "legacy.pth", _use_new_zipfile_serialization=False)
        return str(tmp_path / "legacy.pth")

    dtypes = "bool uint8 int8 int16 float16 bfloat16 int32 float32 int64 float64".split()
    state = {name: (9 * torch.rand(3, 2)).to(getattr(torch, name)) for name in dtypes}
    state |= {f"layer{index}": torch.rand(index) for index in range(300)}  # Long memo indices.
    state |= dict(view=state["float32"].T[1:], parameter=torch.nn.Parameter(torch.tensor(2.0)))
    meta = dict(CLASSES=("a", None), epoch=3)
    content = io.read_weights(save_legacy_file(dict(meta=meta, state_dict=state)))
    assert content["meta"] == meta
    assert_close(content["state_dict"], state, rtol=0, atol=0)
    (tmp_path / "cut.pth").write_bytes((tmp_path / "legacy.pth").read_bytes()[:-1])
    with pytest.raises(UserError, match="truncated"):
        io.read_weights(str(tmp_path / "cut.pth"))
    with pytest.raises(UserError, match=r"objects other than tensors.*Fraction"):
        io.read_weights(save_legacy_file(dict(lr=fractions.Fraction(1))))


def test_pixel_statistics_in_mmdet_checkpoint_are_ignored(trained_work_dir, tmp_path):
    checkpoint = torch.load(trained_work_dir / "epoch_4.pth", weights_only=True)
    del checkpoint["meta"]["mmdeform"]
    for name in ("mean", "std"):
        checkpoint["state_dict"][f"data_preprocessor.{name}"] = torch.ones(3, 1, 1)
    torch.save(checkpoint, tmp_path / "mmdet.pth")
    assert mmdeform.Predictor(tmp_path / "mmdet.pth", "demo").classes == ["ring", "star", "cross"]


def save_resnet(depth, directory):
    """Return the state dict of torchvision's ResNet, and an `init_cfg` that loads it."""
    state = torchvision.models.get_model(f"resnet{depth}").state_dict()
    safetensors.torch.save_file(state, directory / "resnet.safetensors")
    return state, dict(type="PretrainedBackbone", checkpoint=str(directory / "resnet.safetensors"))


def test_pretrained_weights_load_into_deformable_backbone(tmp_path):
    state, init_cfg = save_resnet(18, tmp_path)
    wrapper = dict(type="Deformable", deform=dict(layers="layer4", modulated=True))
    backbone = MODELS.build(dict(wrapper, base_type="ResNet", depth=18, init_cfg=init_cfg))
    backbone.init_weights()
    layer = backbone.layer4[1].conv2
    assert_close(layer.weight, state["layer4.1.conv2.weight"])
    assert layer.mask_scale == 2 and not layer.conv_offset.weight.any()


def test_pretrained_weights_load_into_mmcv_dcnv2(tmp_path):
    state, init_cfg = save_resnet(50, tmp_path)
    dcn = dict(dcn=dict(type="DCNv2"), stage_with_dcn=(False, False, False, True))
    backbone = MODELS.build(dict(type="ResNet", depth=50, init_cfg=init_cfg, **dcn))
    backbone.init_weights()
    assert not backbone.layer4[1].conv2.conv_offset.weight.any()
    assert_close(backbone.layer4[1].conv2.weight, state["layer4.1.conv2.weight"])


@pytest.mark.parametrize(("file_depth", "model_depth"), [(34, 18), (18, 34), (34, 50)])
def test_pretrained_weights_of_other_depth_are_rejected(file_depth, model_depth, tmp_path):
    _, init_cfg = save_resnet(file_depth, tmp_path)
    backbone = MODELS.build(dict(type="ResNet", depth=model_depth, init_cfg=init_cfg))
    with pytest.raises(UserError, match="does not match ResNet: layer1 has"):
        backbone.init_weights()
    backbone.init_cfg = dict(init_cfg, type="Pretrained")
    with pytest.raises(UserError, match="does not match ResNet: layer1 has"):
        validate_pretrained_depth(backbone)
