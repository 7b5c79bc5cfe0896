"""Settings that the resolver derives from the dataset, and the flags that override them."""

import json

import numpy as np
import pytest
from helpers import (
    build_model,
    capture_error,
    edit_json,
    read_json,
    resolve_training_config,
    run_successfully,
    run_training,
    write_config,
)
from mmdet.structures.bbox import HorizontalBoxes
from mmengine.optim import build_optim_wrapper
from mmengine.runner import Runner
from PIL import Image

import mmdeform
from mmdeform import Predictor
from mmdeform.apis.data_options import DataOptions
from mmdeform.config import read_config
from mmdeform.config.image_size import set_image_size
from mmdeform.config.traversal import get_dataset_configs, walk_config_nodes
from mmdeform.datasets import SideBySide
from mmdeform.resolution.auto_config import _PUBLISHED_ANNOTATIONS, compute_repeat_count


def write_square_dataset(root, image_size, box_size, object_count=1):
    """Write two images per split, each with `object_count` square boxes."""
    for split in ("train", "val"):
        (root / split).mkdir(parents=True)
        content = dict(images=[], annotations=[], categories=[dict(id=1, name="cell")])
        for image_id in (1, 2):
            Image.new("RGB", image_size).save(root / split / f"{image_id}.png")
            content["images"].append(dict(id=image_id, file_name=f"{image_id}.png"))
            content["annotations"] += [
                dict(
                    image_id=image_id,
                    category_id=1,
                    bbox=[1 + i % 20, 1 + i // 20, box_size, box_size],
                )
                for i in range(object_count)
            ]
        (root / split / "labels.json").write_text(json.dumps(content))
    return root


def get_resize_scales(cfg):
    datasets = [get_dataset_configs(cfg, loader) for loader in ("train", "val", "test")]
    return {tuple(node["scale"]) for node in walk_config_nodes(datasets) if "scale" in node}


@pytest.mark.parametrize(
    ("image_size", "box_size", "expected"),
    [((640, 480), 42, 384), ((900, 700), 400, 256), ((200, 200), 60, 224), ((4000, 3000), 9, 640)],
)
def test_image_size_depends_on_object_size(image_size, box_size, expected, tmp_path):
    cfg = resolve_training_config(
        "small/rfcn_dcn", write_square_dataset(tmp_path, image_size, box_size), tmp_path
    )
    assert get_resize_scales(cfg) == {(expected, expected)} and "fit_to_data" not in cfg


def test_explicit_size_and_epoch_count_disable_their_rules(tmp_path):
    data = write_square_dataset(tmp_path, (900, 700), 400)
    assert resolve_training_config("small/rfcn", data, tmp_path).train_dataloader.dataset.times == 4
    cfg = resolve_training_config(
        "small/rfcn", data, tmp_path, {"train_cfg.max_epochs": 9}, override_size=384
    )
    assert get_resize_scales(cfg) == {(384, 384)}
    assert cfg.train_dataloader.dataset.type == "DetectionDataset"


def test_set_image_size_scales_all_pipeline_sizes():
    cfg = read_config("mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py")
    set_image_size(cfg, 320)
    nodes = list(walk_config_nodes([cfg.train_dataloader, cfg.test_dataloader, cfg.custom_hooks]))
    sizes = {node.get(key) for node in nodes for key in ("scale", "size", "crop_size", "img_scale")}
    assert sizes == {None, (320, 320), (640, 640)}  # A mosaic has twice the size.
    cfg = read_config("rfcn_dcn")
    set_image_size(cfg, 384)
    assert get_resize_scales(cfg) == {(384, 384)}


@pytest.fixture(scope="module")
def size_96_result(shapes, tmp_path_factory):
    options = {"custom_hooks": [], "default_hooks.report": None}
    work_dir = tmp_path_factory.mktemp("size_96")
    return mmdeform.train(
        "demo", data=shapes, epochs=1, size=96, work_dir=work_dir, cfg_options=options
    )


def test_testing_and_prediction_use_training_size(size_96_result, shapes, tmp_path):
    checkpoint, image = size_96_result.checkpoint, np.zeros((50, 100, 3), np.uint8)
    run_successfully("test", "demo", checkpoint, "--data", shapes, "--work-dir", tmp_path)
    expected = read_json(size_96_result.work_dir / "predictions.json")
    assert read_json(tmp_path / "predictions.json") == expected
    assert Predictor(checkpoint)(image).img_shape == (48, 96)
    assert Predictor(checkpoint, "demo")(image).img_shape == (48, 96)
    assert Predictor(checkpoint, size=64)(image).img_shape == (32, 64)
    assert "from 32 to 8192" in capture_error("predict", checkpoint, shapes / "val", "--size", 0)


@pytest.mark.parametrize("resume", [True, False])
def test_runner_from_cfg_reproduces_training_metrics(resume, size_96_result, shapes, tmp_path):
    options = dict(resume=resume, load_from=size_96_result.checkpoint, work_dir=tmp_path)
    cfg = read_config("demo", options)
    DataOptions(shapes).apply(cfg, ["train"])
    runner = Runner.from_cfg(cfg)
    if not resume:
        assert runner.model.roi_head.bbox_head.num_classes == 3
    assert runner.test() == size_96_result.metrics


@pytest.mark.parametrize("config", ["rfcn_dcn", "rfcn_voc", "faster_rcnn_dcn"])
def test_small_dataset_selects_adamw_recipe(config, shapes, tmp_path):
    cfg = resolve_training_config(config, shapes, tmp_path)
    assert (cfg.optim_wrapper.optimizer.type, cfg.optim_wrapper.optimizer.lr) == ("AdamW", 5e-5)
    assert cfg.param_scheduler[1].type == "CosineAnnealingLR"
    assert cfg.optim_wrapper.paramwise_cfg.custom_keys.offset_fc.lr_mult == 0.04
    assert cfg.model.roi_head.bbox_head.loss_bbox.beta == 0.1


def test_adamw_recipe_keeps_user_settings(shapes, tmp_path, monkeypatch):
    def resolve_optimizer(options=None, **settings):
        return resolve_training_config(
            "rfcn_dcn", shapes, tmp_path, options, **settings
        ).optim_wrapper.optimizer

    assert resolve_optimizer({"train_dataloader.batch_size": 4}).lr == pytest.approx(2 * 5e-5)
    assert resolve_optimizer(override_lr=1e-3) == dict(resolve_optimizer(), lr=1e-3)
    assert resolve_optimizer({"optim_wrapper.optimizer.lr": 1e-3}).type == "SGD"
    assert resolve_optimizer({"fit_to_data.optimizer": None}).type == "SGD"
    assert resolve_optimizer({"fit_to_data": None}).type == "SGD"
    options = {
        "model.roi_head.bbox_head.loss_bbox.beta": 0.5,
        "param_scheduler.1.milestones": [0.9],
    }
    cfg = resolve_training_config("rfcn_dcn", shapes, tmp_path, options)
    assert cfg.model.roi_head.bbox_head.loss_bbox.beta == 0.5
    assert cfg.param_scheduler[1].milestones == [0.9]
    monkeypatch.setattr("mmdeform.resolution.auto_config.SMALL_DATASET_IMAGES", 8)
    assert resolve_optimizer() == dict(type="SGD", lr=5e-4, momentum=0.9, weight_decay=6.25e-5)


@pytest.fixture
def many_classes(shapes_copy):
    categories = [dict(id=index, name=f"class_{index}") for index in range(10, 27)]
    for path in shapes_copy.glob("annotations/*.json"):
        edit_json(path, lambda content: content["categories"].extend(categories))
    return shapes_copy


def test_many_classes_reduce_only_the_backbone_lr(many_classes, shapes, tmp_path):
    def get_learning_rates(data):
        cfg = resolve_training_config("small/rfcn_dcn", data, tmp_path)
        model = build_model("small/rfcn_dcn")
        groups = build_optim_wrapper(model, cfg.optim_wrapper).optimizer.param_groups
        rates = {group["params"][0]: group["lr"] for group in groups}
        return {name: rates[p] for name, p in model.named_parameters() if p.requires_grad}

    expected = {
        name: lr / 4 if name.startswith("backbone.") and "conv_offset" not in name else lr
        for name, lr in get_learning_rates(shapes).items()
    }
    assert get_learning_rates(many_classes) == pytest.approx(expected)


def test_backbone_lr_rule_keeps_user_settings(many_classes, tmp_path):
    def resolve_paramwise(options=None, config="small/rfcn_dcn", **settings):
        cfg = resolve_training_config(config, many_classes, tmp_path, options, **settings)
        return cfg.optim_wrapper.paramwise_cfg

    default = read_config("small/rfcn_dcn").optim_wrapper.paramwise_cfg
    reduced = resolve_paramwise()
    assert reduced != default
    assert resolve_paramwise(override_lr=1e-4) == reduced
    assert resolve_paramwise({"optim_wrapper.optimizer.lr": 1e-4}) == reduced
    assert resolve_paramwise({"fit_to_data.backbone_lr": None}) == default
    assert resolve_paramwise({"model.backbone.init_cfg": None}) == default
    options = {"optim_wrapper.paramwise_cfg.custom_keys.backbone": dict(lr_mult=0.5)}
    assert resolve_paramwise(options).custom_keys.backbone.lr_mult == 0.5
    assert "backbone" not in resolve_paramwise(config="small/faster_rcnn_dcn").custom_keys
    text = "model = dict(neck=dict(type='Deformable', base_type='FPN', deform={}))"
    config = write_config(tmp_path / "user.py", text, "mmdeform::small/rfcn_dcn.py")
    assert resolve_paramwise(config=config).dcn_offset_lr_mult == 1


def test_detection_limits_cover_densest_image_unless_overridden(tmp_path):
    data = write_square_dataset(tmp_path, (64, 64), 9, object_count=150)
    limits = resolve_training_config("demo", data, tmp_path).model.test_cfg
    assert limits.rcnn.max_per_img >= 150 and limits.rpn.nms_pre > limits.rpn.max_per_img >= 150
    overridden = resolve_training_config(
        "demo", data, tmp_path, {"model.test_cfg.rcnn.max_per_img": 20}
    )
    assert overridden.model.test_cfg.rcnn.max_per_img == 20
    retinanet = resolve_training_config(
        "mmdet::retinanet/retinanet_r18_fpn_1x_coco.py", data, tmp_path
    )
    assert retinanet.model.test_cfg.max_per_img >= 150


@pytest.mark.parametrize(
    ("box_size", "size", "expected"),
    [(30, None, [4, 8, 16, 32]), (31, 500, [2, 4, 8, 16, 32]), (2, None, [1, 2, 4, 8, 16, 32])],
)
def test_anchor_scales_cover_small_objects(box_size, size, expected, tmp_path):
    data = write_square_dataset(tmp_path, (500, 300), box_size)
    cfg = resolve_training_config("rfcn_dcn", data, tmp_path, override_size=size)
    assert cfg.model.rpn_head.anchor_generator.scales == expected


@pytest.mark.parametrize("config", ["rfcn_dcn", "rfcn_voc"])
def test_large_dataset_gets_anchor_scales_and_side_by_side(config, tmp_path, monkeypatch):
    monkeypatch.setattr("mmdeform.resolution.auto_config.SMALL_DATASET_IMAGES", 2)
    cfg = resolve_training_config(config, write_square_dataset(tmp_path, (500, 300), 2), tmp_path)
    assert cfg.model.rpn_head.anchor_generator.scales == [1, 2, 4, 8, 16, 32]
    assert dict(type="SideBySide") in cfg.train_dataloader.dataset.pipeline
    assert cfg.optim_wrapper.optimizer.type == "SGD"


def test_published_recipe_keeps_anchor_scales(tmp_path, monkeypatch):
    def resolve_scales(data):
        cfg = resolve_training_config("rfcn_dcn", data, tmp_path)
        return cfg.model.rpn_head.anchor_generator.scales

    root = write_square_dataset(tmp_path / "data/coco", (500, 300), 2)
    (root / "annotations").mkdir()
    for split in ("train", "val"):
        (root / split / "labels.json").rename(root / f"annotations/instances_{split}2017.json")
        (root / split).rename(root / f"{split}2017")
    monkeypatch.chdir(tmp_path)
    assert resolve_scales(None) == [1, 2, 4, 8, 16, 32]  # Two images are not COCO.
    monkeypatch.setattr("mmdeform.resolution.auto_config.SMALL_DATASET_IMAGES", 2)
    assert resolve_scales(None) == [4, 8, 16, 32]
    assert resolve_scales("data/coco") == [1, 2, 4, 8, 16, 32]


def test_published_annotations_match_builtin_configs():
    configs = map(read_config, ("rfcn", "rfcn_voc"))
    assert tuple(c.train_dataloader.dataset.ann_file for c in configs) == _PUBLISHED_ANNOTATIONS


def test_checkpoint_carries_resolved_anchor_scales(shapes, tmp_path):
    model = "dict(rpn_head=dict(anchor_generator=dict(scales=[8, 16, 32])))"
    config = write_config(
        tmp_path / "user.py", f"fit_to_data = dict(anchors=True)\nmodel = {model}"
    )
    assert "scales are [4, 8, 16, 32]" in run_training(shapes, tmp_path / "run", config=config).out
    checkpoint = tmp_path / "run/epoch_2.pth"
    run_successfully("test", config, checkpoint, "--data", shapes, "--work-dir", tmp_path)
    assert read_json(tmp_path / "metrics.json") == read_json(tmp_path / "run/metrics.json")
    assert Predictor(checkpoint, config).model.rpn_head.num_base_priors == 4
    run_training(shapes, tmp_path / "fine_tuned", f"load_from={checkpoint}", config=config)


def test_single_object_dataset_adds_side_by_side(shapes_copy, tmp_path):
    def resolve_transform_types():
        cfg = resolve_training_config("small/rfcn", shapes_copy, tmp_path)
        return [transform["type"] for transform in get_dataset_configs(cfg, "train")[0].pipeline]

    def keep_one_box_per_image(content):
        content["annotations"] = list({a["image_id"]: a for a in content["annotations"]}.values())

    assert "SideBySide" not in resolve_transform_types()
    edit_json(shapes_copy / "annotations/instances_train.json", keep_one_box_per_image)
    assert resolve_transform_types()[2:4] == ["Resize", "SideBySide"]


def test_side_by_side_boxes_match_objects():
    for seed in range(20):
        np.random.seed(seed)
        image = np.zeros((60, 90, 3), np.uint8)
        image[10:40, 20:70] = 255
        sample = dict(img=image, gt_bboxes=HorizontalBoxes([[20.0, 10, 70, 40]]))
        sample.update(gt_bboxes_labels=np.array([1]), gt_ignore_flags=np.array([False]))
        result = SideBySide(prob=1)(sample)
        box_mask = np.zeros(result["img"].shape[:2], bool)
        for x1, y1, x2, y2 in result["gt_bboxes"].tensor.round().int().tolist():
            box_mask[y1:y2, x1:x2] = True
        assert result["gt_bboxes_labels"].tolist() == [1, 1] and max(box_mask.shape) <= 90
        assert (box_mask != (result["img"][..., 0] > 127)).mean() < 0.03


def test_ignore_regions_set_ignore_threshold_of_assigners(shapes_copy, tmp_path):
    def resolve_thresholds(options=None):
        train_cfg = resolve_training_config("demo", shapes_copy, tmp_path, options).model.train_cfg
        return [train_cfg[stage].assigner.get("ignore_iof_thr", -1) for stage in ("rpn", "rcnn")]

    def add_ignore_region(content):
        content["categories"].append(dict(id=9, name="__ignore__"))
        content["annotations"].append(dict(id=999, image_id=1, category_id=9, bbox=[0, 0, 40, 40]))

    assert resolve_thresholds() == [-1, -1]
    edit_json(shapes_copy / "annotations/instances_train.json", add_ignore_region)
    assert resolve_thresholds() == [0.5, 0.5]
    assert "ignore_iof_thr=0.5" in run_training(shapes_copy, tmp_path, "train_cfg.max_epochs=1").out
    assert resolve_thresholds({"model.train_cfg.rpn.assigner.ignore_iof_thr": -1}) == [-1, -1]


@pytest.mark.parametrize(
    ("image_count", "expected"), [(1, 4), (139, 4), (160, 3), (292, 2), (419, 2), (420, 1)]
)
def test_repeat_count_gives_at_least_420_images_in_at_most_4_passes(image_count, expected):
    assert compute_repeat_count(read_config("small/rfcn"), image_count) == expected
