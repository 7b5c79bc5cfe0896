"""Test training and prediction with mmdet's unmodified configs."""

import os
from pathlib import Path

import mmdet
import numpy as np
import pytest
import torch
from helpers import build_model, read_json, resolve_training_config, run_successfully, write_config
from mmdet.apis import DetInferencer, inference_detector, init_detector
from mmdet.models.roi_heads.mask_heads import fcn_mask_head
from mmdet.testing import demo_mm_inputs

from mmdeform.checkpoints.loading import load_matching_weights
from mmdeform.config import walk_config_nodes
from mmdeform.config.image_size import get_prediction_scale

CONFIGS = Path(mmdet.__file__).parent / ".mim" / "configs"
DEFORMABLE = sorted(str(p.relative_to(CONFIGS)) for p in CONFIGS.glob("dcn*/*.py"))
FAMILIES = [
    "dcn/faster-rcnn_r50_fpn_dpool_1x_coco.py",
    "dcn/cascade-mask-rcnn_r50-dconv-c3-c5_fpn_1x_coco.py",
    "dcnv2/faster-rcnn_r50_fpn_mdpool_1x_coco.py",
    "dcnv2/faster-rcnn_r50-mdconv-group4-c3-c5_fpn_1x_coco.py",
    "faster_rcnn/faster-rcnn_r50_fpn_soft-nms_1x_coco.py",
    "retinanet/retinanet_r18_fpn_1x_coco.py",
    "fcos/fcos_r50-dcn-caffe_fpn_gn-head-center-normbbox-centeronreg-giou_1x_coco.py",
    "reppoints/reppoints-moment_r50_fpn_1x_coco.py",
    "vfnet/vfnet_r50_fpn_1x_coco.py",
    "dyhead/atss_r50_fpn_dyhead_1x_coco.py",
    "nas_fcos/nas-fcos_r50-caffe_fpn_nashead-gn-head_4xb4-1x_coco.py",
    "guided_anchoring/ga-retinanet_r50_fpn_1x_coco.py",
    "carafe/faster-rcnn_r50_fpn-carafe_1x_coco.py",
    "pisa/faster-rcnn_r50_fpn_pisa_1x_coco.py",
]
WITH_OFFSET_LAYERS = "dcn", "fcos", "dyhead", "nas_fcos", "guided_anchoring"
if os.environ.get("MMDEFORM_ALL_CONFIGS"):
    FAMILIES = sorted({*FAMILIES, *DEFORMABLE})


@pytest.mark.parametrize("config", FAMILIES)
def test_config_runs_training_step_and_prediction(config):
    limits = {"model.train_cfg.rpn_proposal.max_per_img": 20, "model.test_cfg.rpn.max_per_img": 20}
    model = build_model(
        CONFIGS / config, limits if "rcnn" in config else {"model.test_cfg.score_thr": 0}
    )
    batch = demo_mm_inputs(2, [[3, 64, 96]] * 2, num_items=[2, 3], with_mask=True)
    loss, _ = model.parse_losses(model(**model.data_preprocessor(batch, True), mode="loss"))
    loss.backward()
    assert loss.isfinite()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)
    offsets = [p for name, p in model.named_parameters() if "offset" in name and p.grad is not None]
    assert any(p.grad.any() for p in offsets) == config.startswith(WITH_OFFSET_LAYERS)
    for node in (model.test_cfg.get("rcnn"), model.test_cfg):
        (node or {}).update(score_thr=0)
    getattr(model, "bbox_head", model).loc_filter_thr = 0  # Guided Anchoring's own threshold.
    with torch.no_grad():
        detections = model.eval().test_step(demo_mm_inputs(1, [[3, 64, 96]]))[0].pred_instances
    assert len(detections) and detections.bboxes.isfinite().all()


def test_ssd_head_predicts_without_loss_cls():
    model = build_model(CONFIGS / "ssd/ssdlite_mobilenetv2-scratch_8xb24-600e_coco.py").eval()
    model.bbox_head.test_cfg.update(score_thr=0, nms_pre=10)
    with torch.no_grad():
        assert len(model.test_step(demo_mm_inputs(1, [[3, 320, 320]]))[0].pred_instances)


def test_mask_of_box_outside_image_is_empty():
    box = torch.tensor([[5.0, 40, 9, 50]])
    pasted, _ = fcn_mask_head._do_paste_mask(torch.ones(1, 1, 4, 4), box, 20, 20)
    assert pasted.shape == (1, 20, 20) and not pasted.any()


def test_mask2former_class_count_follows_dataset(shapes, tmp_path):
    cfg = resolve_training_config(
        "mmdet::mask2former/mask2former_r50_8xb2-lsj-50e_coco.py", shapes, tmp_path
    )
    assert cfg.model.panoptic_head.num_things_classes == 3
    assert cfg.model.panoptic_fusion_head.num_things_classes == 3
    assert cfg.model.panoptic_head.loss_cls.class_weight == [1, 1, 1, 0.1]


def test_user_config_variables_do_not_override_settings(shapes, tmp_path):
    config = write_config(tmp_path / "config.py", "image_size = (512, 512)\nlearning_rate = 9.0")
    custom, builtin = (
        resolve_training_config(config, shapes, tmp_path),
        resolve_training_config("demo", shapes, tmp_path),
    )
    assert get_prediction_scale(custom) == get_prediction_scale(builtin)
    assert custom.optim_wrapper == builtin.optim_wrapper


def test_poly2mask_is_enabled_for_rle_masks(shapes, tmp_path):
    cfg = resolve_training_config(
        "mmdet::condinst/condinst_r50_fpn_ms-poly-90k_coco_instance.py", shapes, tmp_path
    )
    nodes = walk_config_nodes([cfg.train_dataloader, cfg.val_dataloader])
    assert [node["poly2mask"] for node in nodes if "poly2mask" in node] == [True, True]


def test_duplicate_of_shared_weight_is_not_unexpected_key():
    model = torch.nn.ModuleDict(dict(head=torch.nn.Linear(2, 2)))
    copy, other = model.head.bias.detach().clone(), model.head.weight.detach() + 1
    state = {**model.state_dict(), "decoder.bias": copy, "decoder.weight": other}
    assert load_matching_weights(model, state).unexpected == ["decoder.weight"]


def test_mask_rcnn_runs_train_test_and_predict_commands(shapes, tmp_path):
    options = """model.backbone.init_cfg=None model.backbone.base_channels=8
        model.backbone.stem_channels=8 model.neck.in_channels=[32,64,128,256]
        model.train_cfg.rcnn.sampler.num=8 model.test_cfg.rpn.max_per_img=4
        model.test_cfg.rcnn.max_per_img=4 train_dataloader.num_workers=0
        train_dataloader.persistent_workers=False
        train_dataloader.dataset.pipeline.2.scale=(64,64) train_cfg.max_epochs=1
        val_dataloader.dataset.pipeline.1.scale=(64,64)
        test_dataloader.dataset.pipeline.1.scale=(64,64)""".split()
    config = "mmdet::dcnv2/mask-rcnn_r50-mdconv-c3-c5_fpn_1x_coco.py"
    run_successfully(
        "train", config, "--data", shapes, "--work-dir", tmp_path, "--cfg-options", *options
    )
    checkpoint, metrics = tmp_path / "epoch_1.pth", read_json(tmp_path / "metrics.json")
    assert {"coco/bbox_mAP", "coco/segm_mAP"} <= set(metrics)
    run_successfully(
        "test",
        config,
        checkpoint,
        "--data",
        shapes,
        "--work-dir",
        tmp_path / "t",
        "--cfg-options",
        *options,
    )
    assert read_json(tmp_path / "t/metrics.json") == metrics
    run_successfully(
        "predict", checkpoint, shapes / "val/0001.png", "--out", tmp_path / "p", "--score-thr", "0"
    )
    assert "segmentation" in read_json(tmp_path / "p/predictions.json")["annotations"][0]


def test_mmdet_inference_apis_reproduce_saved_scores(trained_work_dir):
    checkpoint, image = (
        str(trained_work_dir / "epoch_4.pth"),
        str(trained_work_dir / "data/val/0001.png"),
    )
    saved = [
        entry["score"]
        for entry in read_json(trained_work_dir / "predictions.json")
        if entry["image_id"] == 1
    ]
    model = init_detector(str(trained_work_dir / "demo.py"), checkpoint, device="cpu")
    np.testing.assert_allclose(
        inference_detector(model, image).pred_instances.scores, saved, atol=1e-4
    )
    inferred = DetInferencer(weights=checkpoint, device="cpu", show_progress=False)(
        image, return_vis=True
    )
    np.testing.assert_allclose(inferred["predictions"][0]["scores"], saved, atol=1e-4)
    assert inferred["visualization"][0].shape == (128, 128, 3)
