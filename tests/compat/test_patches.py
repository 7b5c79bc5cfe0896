"""Tests of the upstream patches. Each test fails without its patch."""

import pickle
import pkgutil
import sys

import mmcv.ops
import pytest
import torch
import torchvision
from helpers import run_python
from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss, sigmoid_focal_loss
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.logging import MessageHub
from mmengine.optim import AmpOptimWrapper
from mmengine.runner import CheckpointLoader
from mmengine.utils.dl_utils import mmcv_full_available
from torch.testing import assert_close

from mmdeform.compat.mmcv_extension import is_compiled

lite_only = pytest.mark.skipif(is_compiled(), reason="a compiled mmcv keeps its own operators")


def test_mmdet_and_mmdeform_base_configs_resolve_from_any_directory(tmp_path):
    bases = {
        "mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py": "FasterRCNN",
        "mmdeform::rfcn_dcn.py": "RFCN",
        "mmdeform::small/fcn8s.py": "FCN",
    }
    for base, model in bases.items():
        (tmp_path / "config.py").write_text(f"_base_ = {base!r}")
        assert Config.fromfile(tmp_path / "config.py").model.type == model


def test_missing_libgl_error_suggests_headless_opencv(tmp_path):
    reason = "libGL.so.1: cannot open shared object file"
    (tmp_path / "cv2.py").write_text(f"raise ImportError({reason!r})")
    result = run_python(
        "from mmdeform.cli import run_program; run_program('inspect', 'demo')", cwd=tmp_path
    )
    assert result.returncode == 1
    assert "opencv-python-headless" in result.stderr and "Traceback" not in result.stderr


def test_extension_detection_works_without_pkgutil_find_loader():
    assert mmcv_full_available() and mmcv.utils.ext_loader.check_ops_exist()
    assert hasattr(pkgutil, "find_loader") == (sys.version_info < (3, 14))


def test_mmengine_checkpoints_load_safely(tmp_path):
    hub = MessageHub("history")
    hub.update_scalar("loss", 3.0)
    torch.save(hub.state_dict(), tmp_path / "hub.pth")
    assert (
        CheckpointLoader.load_checkpoint(str(tmp_path / "hub.pth"))["log_scalars"]["loss"].mean()
        == 3
    )


def test_unpickling_rejects_other_getattr_calls(tmp_path):
    class Probe:
        def __reduce__(self):
            return getattr, ("text", "__class__")

    torch.save(Probe(), tmp_path / "probe.pth")
    with pytest.raises(pickle.UnpicklingError, match="may not look up '__class__'"):
        torch.load(tmp_path / "probe.pth", weights_only=True)


@lite_only
def test_missing_operator_error_names_operator():
    with pytest.raises(NotImplementedError, match="compiled operator 'box_iou_rotated'"):
        mmcv.ops.box_iou_rotated(torch.ones(1, 5), torch.ones(1, 5))


@lite_only
def test_mmcv_layers_run_without_compiled_extension():
    input, layer = torch.randn(33, 4, 5, 5), mmcv.ops.DeformConv2dPack(4, 2, 3, padding=1)
    assert_close(layer(input), torch.nn.functional.conv2d(input, layer.weight, padding=1))
    rois = torch.tensor([[32.0, 1, 1, 4, 3]])
    for aligned in (True, False):
        expected = torchvision.ops.roi_align(input, rois, 2, aligned=aligned)
        assert_close(mmcv.ops.RoIAlign(2, aligned=aligned)(input, rois), expected)


@lite_only
def test_focal_loss_matches_mmdet_python_implementation():
    logits, labels = torch.randn(9, 3), torch.arange(9) % 4
    one_hot_labels = torch.nn.functional.one_hot(labels)[:, :3]
    assert_close(sigmoid_focal_loss(logits, labels), py_sigmoid_focal_loss(logits, one_hot_labels))


def test_nms_suppresses_and_soft_nms_decays_overlapping_box():
    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 5], [20, 20, 30, 30]])
    scores = torch.tensor([0.9, 0.8, 0.5])
    assert mmcv.ops.nms(boxes, scores, 0.4)[1].tolist() == [0, 2]
    for method, decayed in (("linear", 0.8 * 0.5), ("gaussian", 0.8 * torch.e**-0.5)):
        dets, indices = mmcv.ops.soft_nms(boxes, scores, 0.4, sigma=0.5, method=method)
        assert indices.tolist() == [0, 2, 1]
        assert dets[:, 4].tolist() == pytest.approx([0.9, 0.5, decayed])


def test_mixed_precision_runs_on_any_device():
    layer = torch.nn.Linear(2, 2).to("cuda" if torch.cuda.is_available() else "cpu")
    with AmpOptimWrapper(optimizer=torch.optim.SGD(layer.parameters())).optim_context(layer):
        assert layer(layer.weight).element_size() == 2


def test_bfloat16_features_do_not_round_rois():
    layer = dict(type="RoIAlign", output_size=1)
    extractor = MODELS.build(
        dict(type="SingleRoIExtractor", roi_layer=layer, out_channels=1, featmap_strides=[1])
    )
    features = (torch.arange(1024) == 1001).bfloat16().expand(1, 1, 2, 1024)
    assert extractor([features], torch.tensor([[0.0, 1001, 0, 1002, 1]])).item() == 1


def test_float16_features_do_not_change_fpn_level():
    layer = dict(type="RoIAlign", output_size=1)
    kwargs = dict(roi_layer=layer, out_channels=1, featmap_strides=[4, 8, 16, 32])
    extractor = MODELS.build(dict(type="SingleRoIExtractor", **kwargs))
    levels = [torch.full((1, 1, 200 >> n, 200 >> n), n, dtype=torch.float16) for n in range(4)]
    assert extractor(levels, torch.tensor([[0.0, 0, 0, 300, 300]])).item() == 2


@lite_only
def test_weighted_focal_loss_accepts_background_label():
    logits, labels = torch.randn(4, 3), torch.arange(4)
    unweighted = mmcv.ops.sigmoid_focal_loss(logits, labels, reduction="none")
    weighted = mmcv.ops.sigmoid_focal_loss(
        logits, labels, 2.0, 0.25, torch.tensor([2.0, 3, 4]), "none"
    )
    assert_close(weighted, unweighted * torch.tensor([[2.0], [3], [4], [1]]))
