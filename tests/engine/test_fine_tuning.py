"""Fine-tuning keeps the weights of known classes, and rejects another architecture."""

import copy

import pytest
import torch
from helpers import edit_json, load_weights, read_json, run_training
from mmdet.registry import MODELS
from torch.testing import assert_close

from mmdeform.checkpoints import Checkpoint
from mmdeform.checkpoints.loading import load_fine_tuning_weights
from mmdeform.config import read_config
from mmdeform.config.task import set_class_count
from mmdeform.engine.builders import prepare_model_config
from mmdeform.errors import UserError

OLD_CLASSES, NEW_CLASSES = ["a", "b", "c"], ["c", "new", "A", "other"]
OLD_LABELS, NEW_LABELS = [2, 0], [0, 2]  # The labels of the classes "c" and "a".
ROIS = torch.tensor([[0.0, 4, 4, 50, 40], [0.0, 10, 20, 60, 60]])


def build_with_classes(config, classes, options=None):
    model_config = prepare_model_config(read_config(config, options), pretrained=False)
    set_class_count(model_config, len(classes))
    return MODELS.build(copy.deepcopy(model_config)).eval(), model_config


def create_checkpoint(model, classes):
    meta = dict(dataset_meta=dict(classes=classes))
    return Checkpoint("old.pth", dict(state_dict=model.state_dict(), meta=meta))


def fine_tune_model(config, options=None):
    """Return a model of `OLD_CLASSES`, and a model of `NEW_CLASSES` that loaded its weights."""
    old_model, _ = build_with_classes(config, OLD_CLASSES, options)
    for name, parameter in old_model.named_parameters():
        if "head" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    model, model_config = build_with_classes(config, NEW_CLASSES, options)
    load_fine_tuning_weights(
        model, model_config, NEW_CLASSES, create_checkpoint(old_model, OLD_CLASSES)
    )
    return old_model, model


@torch.no_grad()
def test_rfcn_keeps_scores_and_offsets_of_known_classes():
    features = torch.randn(1, 64, 8, 8)
    expected, actual = (m.roi_head.bbox_head(features, ROIS)[0] for m in fine_tune_model("demo"))
    assert_close(actual[:, [*NEW_LABELS, -1]], expected[:, [*OLD_LABELS, -1]])


@torch.no_grad()
def test_mask_rcnn_keeps_logits_boxes_and_masks_of_known_classes():
    options = {"model.backbone.depth": 18, "model.neck.in_channels": [64, 128, 256, 512]}
    options["model.roi_head.bbox_head.fc_out_channels"] = 16
    models = fine_tune_model("mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py", options)
    features = torch.randn(2, 256, 7, 7)
    (old_logits, old_boxes), (logits, boxes) = (m.roi_head.bbox_head(features) for m in models)
    old_masks, masks = (model.roi_head.mask_head(features) for model in models)
    assert_close(logits[:, [*NEW_LABELS, -1]], old_logits[:, [*OLD_LABELS, -1]])
    assert_close(boxes.view(2, -1, 4)[:, NEW_LABELS], old_boxes.view(2, -1, 4)[:, OLD_LABELS])
    assert_close(masks[:, NEW_LABELS], old_masks[:, OLD_LABELS])


@pytest.mark.parametrize(
    ("config", "box_row_count", "has_background"),
    [
        ("retinanet/retinanet_r18_fpn_1x_coco.py", 0, False),
        ("ssd/ssdlite_mobilenetv2-scratch_8xb24-600e_coco.py", 0, True),
        ("yolo/yolov3_mobilenetv2_8xb24-320-300e_coco.py", 5, False),
        ("rtmdet/rtmdet_tiny_8xb32-300e_coco.py", 0, False),
    ],
)
@torch.no_grad()
def test_dense_head_keeps_logits_of_known_classes_per_anchor(config, box_row_count, has_background):
    image, outputs = torch.randn(1, 3, 64, 64), []
    for model, labels in zip(fine_tune_model(f"mmdet::{config}"), (OLD_LABELS, NEW_LABELS)):
        logits = model.bbox_head(model.extract_feat(image))[0][0]
        rows = [*range(box_row_count), *(box_row_count + label for label in labels)]
        row_count = box_row_count + model.bbox_head.num_classes + has_background
        outputs.append(logits.unflatten(1, (-1, row_count))[:, :, rows + [-1] * has_background])
    assert_close(*outputs)


@torch.no_grad()
def test_deformable_detr_keeps_known_classes_and_encoder_objectness():
    config = "mmdet::deformable_detr/deformable-detr-refine-twostage_r50_16xb2-50e_coco.py"
    options = {"model.backbone.depth": 18, "model.neck.in_channels": [128, 256, 512]}
    options |= {"model.encoder.num_layers": 1, "model.decoder.num_layers": 1}
    queries = torch.randn(5, 256)
    (old_decoder, old_encoder), (decoder, encoder) = (
        [branch(queries) for branch in model.bbox_head.cls_branches]
        for model in fine_tune_model(config, options)
    )
    assert_close(decoder[:, NEW_LABELS], old_decoder[:, OLD_LABELS])
    assert_close(encoder[:, 0], old_encoder[:, 0])


@pytest.mark.parametrize(("config", "offset"), [("small/fcn8s", 0), ("small/rfcn_dcn_fcn", 1)])
@torch.no_grad()
def test_fcn_head_keeps_logits_of_known_classes(config, offset):
    image = torch.randn(1, 3, 64, 64)
    expected, actual = (m.seg_head(m.backbone(image), (64, 64)) for m in fine_tune_model(config))
    old_rows, rows = (
        [0] * offset + [offset + i for i in each] for each in (OLD_LABELS, NEW_LABELS)
    )
    assert_close(actual[:, rows], expected[:, old_rows])


def test_checkpoint_of_deeper_backbone_is_rejected():
    deeper_model, _ = build_with_classes("demo", OLD_CLASSES, {"model.backbone.depth": 34})
    model, model_config = build_with_classes("demo", OLD_CLASSES)
    checkpoint = create_checkpoint(deeper_model, OLD_CLASSES)
    with pytest.raises(UserError, match=r"not in the model \(backbone.layer1.2"):
        load_fine_tuning_weights(model, model_config, OLD_CLASSES, checkpoint)


def fine_tune_with_names(names, trained_work_dir, data, work_dir):
    """Fine-tune at a learning rate of 0 on renamed classes. Return the log and changed layers."""

    def rename_classes(content):
        for category, name in zip(content["categories"], names):
            category["name"] = name

    for path in data.glob("annotations/*.json"):
        edit_json(path, rename_classes)
    options = f"load_from={trained_work_dir / 'epoch_4.pth'}", "train_cfg.max_epochs=1"
    output = run_training(data, work_dir, *options, flags=["--lr", 0]).out
    before, after = (
        load_weights(trained_work_dir / "epoch_4.pth"),
        load_weights(work_dir / "epoch_1.pth"),
    )
    keys = [k for k in before if k.endswith("weight") and not torch.equal(before[k], after[k])]
    return output, {key.rpartition(".")[0] for key in keys}


def test_reordered_classes_keep_all_weights(trained_work_dir, shapes_copy, tmp_path):
    names = "cross", "ring", "star"
    assert fine_tune_with_names(names, trained_work_dir, shapes_copy, tmp_path)[1] == set()


def test_unknown_classes_reinitialize_only_class_layers(trained_work_dir, shapes_copy, tmp_path):
    output, layers = fine_tune_with_names("abc", trained_work_dir, shapes_copy, tmp_path)
    assert layers == {f"roi_head.bbox_head.cls_pool.{name}" for name in ("conv", "conv_offset")}
    assert "Reinitialized class layers" in output


def test_replaced_class_keeps_precision_of_known_classes(trained_work_dir, shapes_copy, tmp_path):
    output, _ = fine_tune_with_names(
        ("ring", "star", "new"), trained_work_dir, shapes_copy, tmp_path
    )
    assert "2 of 3 classes are in the checkpoint. New classes: new." in output
    metrics = read_json(tmp_path / "metrics.json")
    assert metrics["coco/bbox_AP/ring"] + metrics["coco/bbox_AP/star"] > 0.1
