"""The `train` and `test` commands, end to end."""

import os
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import (
    FAST_OPTIONS,
    capture_error,
    edit_json,
    load_weights,
    read_json,
    read_logged_scalars,
    run_command,
    run_successfully,
    run_training,
    write_config,
)
from operator_helpers import ROOT
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch.testing import assert_close


def evaluate_demo(checkpoint, data, work_dir, *flags):
    run_successfully("test", "demo", checkpoint, "--data", data, "--work-dir", work_dir, *flags)
    return read_json(work_dir / "metrics.json")


def test_training_detects_objects_and_updates_every_offset_layer(trained_work_dir):
    assert read_json(trained_work_dir / "metrics.json")["coco/bbox_mAP_50"] > 0.2
    offset_weights = {
        k: v
        for k, v in load_weights(trained_work_dir / "epoch_4.pth").items()
        if "conv_offset" in k
    }
    assert {key.split(".")[0] for key in offset_weights} == {"backbone", "roi_head"}
    assert all(value.abs().max() > 1e-3 for value in offset_weights.values())


def test_work_dir_keeps_last_three_and_best_checkpoints(trained_work_dir):
    assert sorted(path.stem for path in trained_work_dir.glob("epoch_*")) == [
        "epoch_2",
        "epoch_3",
        "epoch_4",
    ]
    assert len(list(trained_work_dir.glob("best_*.pth"))) == 1
    assert (trained_work_dir / "last_checkpoint").read_text().endswith("epoch_4.pth")


def test_piped_console_omits_details_and_control_codes(trained_work_dir):
    console, log = (
        (trained_work_dir / "console.txt").read_text(),
        next(trained_work_dir.glob("*/*.log")).read_text(),
    )
    assert "eta:" in console and console.count("| star ") == 1
    assert "\r" not in console and "\x1b" not in console and "-1.000" not in console
    for detail in ("anchor_generator", "System environment", "Hooks will be", "paramwise_options"):
        assert detail in log and detail not in console


def test_console_omits_learning_rates_of_offset_predictors(shapes, tmp_path):
    option = "optim_wrapper.paramwise_cfg.custom_keys.backbone.lr_mult=0.5"
    result = run_training(shapes, tmp_path, option, "train_cfg.max_epochs=1")
    assert "conv_offset.weight:lr" in next(tmp_path.glob("*/*.log")).read_text()
    assert "paramwise_options" not in result.out


def test_metrics_match_training_and_pycocotools(trained_work_dir, tmp_path):
    arguments = trained_work_dir / "epoch_4.pth", trained_work_dir / "data", tmp_path
    flags = "--out", tmp_path / "results.json", "--show-dir", tmp_path / "images"
    metrics = evaluate_demo(*arguments, *flags)
    assert metrics == read_json(trained_work_dir / "metrics.json")
    assert len(list((tmp_path / "images").glob("*.jpg"))) == 11
    ground_truth = COCO(trained_work_dir / "data/annotations/instances_val.json")
    evaluation = COCOeval(
        ground_truth, ground_truth.loadRes(str(tmp_path / "results.json")), "bbox"
    )
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert metrics["coco/bbox_mAP"] == pytest.approx(evaluation.stats[0])
    evaluate_demo(*arguments, "--out", tmp_path / "results.pkl")
    assert len(pickle.loads((tmp_path / "results.pkl").read_bytes())) == 11


def test_category_ids_and_configured_class_count_do_not_change_metrics(trained_work_dir, tmp_path):
    def reverse_category_ids(content):
        for key, entries in (
            ("id", content["categories"]),
            ("category_id", content["annotations"]),
        ):
            for entry in entries:
                entry[key] = 3 - entry[key]

    data = shutil.copytree(trained_work_dir / "data", tmp_path / "data")
    edit_json(data / "annotations/instances_val.json", reverse_category_ids)
    options = "--cfg-options", "model.roi_head.bbox_head.num_classes=2"
    metrics = evaluate_demo(trained_work_dir / "epoch_4.pth", data, tmp_path / "test", *options)
    assert metrics == read_json(trained_work_dir / "metrics.json")


def test_outputs_do_not_overwrite_annotations_or_images(trained_work_dir, shapes_copy, tmp_path):
    command = (
        "test",
        "demo",
        trained_work_dir / "epoch_4.pth",
        "--data",
        shapes_copy,
        "--work-dir",
        tmp_path,
    )
    annotation_path = shapes_copy / "annotations/instances_val.json"
    assert "is not an unchanged output" in capture_error(*command, "--out", annotation_path)
    user_image = shutil.copy(shapes_copy / "val/0001.png", tmp_path / "0001.jpg")
    for _ in range(2):
        run_successfully(*command, "--show-dir", tmp_path)
    assert user_image.read_bytes() == (shapes_copy / "val/0001.png").read_bytes()
    assert len(list(tmp_path.glob("*.jpg"))) == 1 + 5


def test_configured_dataset_sets_class_count(shapes, tmp_path):
    options = [
        f"{split}_dataloader.dataset.ann_file={shapes}/annotations/instances_{split}.json"
        for split in ("train", "val")
    ]
    options += ["val_evaluator.ann_file=unused", "model.roi_head.bbox_head.num_classes=2"]
    result = run_successfully(
        "train", "demo", "--work-dir", tmp_path, "--cfg-options", *FAST_OPTIONS, *options
    )
    assert "8 images" in result.out and not (tmp_path / "data").exists()
    bias = load_weights(tmp_path / "epoch_2.pth")["roi_head.bbox_head.cls_pool.conv.bias"]
    assert len(bias) == (3 + 1) * 9


def test_coco_dataset_with_other_class_order_is_rejected(shapes, tmp_path):
    options = [
        f"{split}_dataloader.dataset.ann_file={shapes}/annotations/instances_val.json"
        for split in ("train", "val")
    ]
    options.append("train_dataloader.dataset.metainfo.classes=[star,ring,cross]")
    config = "mmdet::retinanet/retinanet_r18_fpn_1x_coco.py"
    message = capture_error("train", config, "--work-dir", tmp_path, "--cfg-options", *options)
    assert "would assign wrong labels" in message


def test_diagnostic_hooks_log_without_changing_weights(shapes, tmp_path):
    text = """default_hooks = dict(
    receptive_fields=dict(type="ReceptiveFieldHook", interval=2, images=1),
    offsets=dict(type="OffsetStatsHook", interval=1),
)"""
    expected_run, run_directory = tmp_path / "without_hooks", tmp_path / "with_hooks"
    run_training(shapes, expected_run)
    result = run_training(shapes, run_directory, config=write_config(tmp_path / "user.py", text))
    actual, expected = (
        load_weights(path / "epoch_2.pth") for path in (run_directory, expected_run)
    )
    assert_close(actual, expected, rtol=0, atol=0)
    assert "receptive fields in pixels" in next(run_directory.glob("*/*.log")).read_text()
    assert "out of bounds" in result.out and "receptive fields in pixels" not in result.out
    assert len(list(run_directory.glob("*/vis_data/vis_image/receptive_fields_0_*.png"))) == 2
    assert read_logged_scalars(run_directory, "offsets/backbone.layer4.1.conv1/dilation")[0] == 1
    for layer in ("backbone.layer4.1.conv1", "roi_head.bbox_head.cls_pool"):
        first_size, *_, last_size = read_logged_scalars(run_directory, f"offsets/{layer}/size")
        assert first_size == 0 < last_size


def test_log_reports_out_of_bounds_offsets(trained_work_dir, shapes, tmp_path):
    state = load_weights(trained_work_dir / "epoch_4.pth")
    state["backbone.layer4.1.conv1.conv_offset.bias"] += 100
    torch.save(state, tmp_path / "shifted.pth")
    flags = "--data", shapes, "--work-dir", tmp_path / "run", "--epochs", 1
    options = f"load_from={tmp_path / 'shifted.pth'}", "custom_hooks.0.images=0"
    output = run_successfully("train", "demo", *flags, "--cfg-options", *options).out
    assert "of the samples of backbone.layer4.1.conv1 are out of bounds" in output


def test_amp_and_auto_scale_lr_flags_take_effect(shapes, tmp_path):
    flags = "--amp", "--auto-scale-lr", "--batch-size", 2, "--epochs", 1
    run_training(shapes, tmp_path, "train_dataloader.dataset.indices=2", flags=flags)
    assert read_logged_scalars(tmp_path, "lr") == pytest.approx([3e-3 * 0.05 * 2 / 8])
    assert "AmpOptimWrapper" in (tmp_path / "demo.py").read_text()


EQUAL_WEIGHTS_HOOK = """
import torch
from mmengine.dist import all_gather_object
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

@HOOKS.register_module()
class EqualWeightsHook(Hook):
    def after_train_epoch(self, runner):
        first, second = all_gather_object([p.detach() for p in runner.model.parameters()])
        assert all(map(torch.equal, first, second))
        runner.logger.info("equal weights")
"""


def run_two_processes(import_directory, *args):
    launcher = """-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d
        --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"""
    python_path = os.pathsep.join([str(import_directory), str(ROOT)])
    environment = os.environ | dict(PYTHONPATH=python_path, CUDA_VISIBLE_DEVICES="")
    command = [sys.executable, *launcher.split(), *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_distributed_run_resumes_and_matches_single_process_metrics(
    trained_work_dir, tmp_path, monkeypatch
):
    (tmp_path / "equal_weights.py").write_text(EQUAL_WEIGHTS_HOOK)
    text = f"""
custom_imports = dict(imports=["equal_weights"])
custom_hooks = [*_base_.custom_hooks, dict(type="EqualWeightsHook")]
model = dict(type="DetectorWithFCN", seg_head=dict(type="FCNSegHead", num_classes=4))
_base_.train_dataloader.dataset.pipeline.insert(2, dict(type="LoadSegMap"))
train_dataloader = dict(batch_size=2, dataset=dict(indices=8))
load_from = {str(trained_work_dir / "epoch_4.pth")!r}"""
    config, work_dir = write_config(tmp_path / "user.py", text), tmp_path / "run"
    command = (
        ROOT / "tools/train.py",
        config,
        "--data",
        trained_work_dir / "data",
        "--work-dir",
        work_dir,
    )
    output = run_two_processes(tmp_path, *command, "--launcher", "pytorch", "--epochs", 1)
    assert "equal weights" in output
    output = run_two_processes(tmp_path, *command, "--resume", "--epochs", 2)
    assert "resumed epoch: 1" in output and "equal weights" in output
    monkeypatch.syspath_prepend(tmp_path)
    flags = (
        "--data",
        trained_work_dir / "data",
        "--work-dir",
        tmp_path,
        "--cfg-options",
        "custom_hooks=[]",
    )
    run_successfully("test", config, work_dir / "epoch_2.pth", *flags)
    metrics = read_json(work_dir / "metrics.json")  # With 11 images, one process had a duplicate.
    assert metrics["coco/bbox_mAP"] > 0 and "seg/mean_iu" in metrics
    assert read_json(tmp_path / "metrics.json") == pytest.approx(metrics, abs=1e-4)


def test_common_input_errors_have_short_messages(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "Did you mean rfcn_dcn?" in capture_error("train", "rfcn_dnc")
    message = capture_error("train", ROOT / "configs/rfcn_dcn.py")
    assert "--data DIR" in message and len(message.splitlines()) <= 4
    assert "layout" in capture_error("train", "demo", "--data", tmp_path)
    assert "UnknownNeck" in run_training(
        shapes, "run", "model.neck.type=UnknownNeck", via=capture_error
    )
    assert "no such checkpoint" in capture_error("test", "demo", "missing.pth")
    with pytest.raises(SystemExit, match="2"):
        run_command("train", "demo", "--epoks", "3")


def test_failed_download_suggests_local_file(shapes, tmp_path, monkeypatch):
    def raise_connection_error(*args, **kwargs):
        raise ConnectionError("no route to host")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_connection_error)
    message = run_training(shapes, tmp_path, config="small/rfcn", via=capture_error)
    assert "cannot download hf://timm/resnet18.tv_in1k: no route" in message
    assert "checkpoint=FILE" in message
