"""Run every command with the fake accelerator, in a script because the device is process-wide."""

import importlib.util
import json
import sys
from pathlib import Path

import fake_device
import pytest
import torch

from mmdeform.cli import main
from mmdeform.ops import deform_conv2d, deform_ps_roi_pool, use_backend

data_directory, trained_directory, output_directory = map(Path, sys.argv[1:])
image, checkpoint = trained_directory / "data/val/0001.png", trained_directory / "epoch_4.pth"
executed_commands = []


def run_command(name, *args):
    device_flags = [] if name in ("check", "export") else ["--device", "fake"]
    assert main([name, *map(str, args), *device_flags]) == 0
    executed_commands.append(name)


def create_training_flags(name):
    """Return the flags of a two-iteration run. Further config options may be appended."""
    flags = "--data", data_directory, "--work-dir", output_directory / name, "--epochs", 1
    options = "train_dataloader.dataset.indices=4", "val_dataloader.dataset.indices=1"
    return *flags, "--size", 96, "--batch-size", 2, "--cfg-options", *options


with pytest.raises(RuntimeError, match="both"):
    torch.ones(2, device="fake") + torch.ones(2)

with use_backend("portable"):
    input = torch.ones(1, 4, 5, 5, device="fake", requires_grad=True)
    features = deform_conv2d(input, input.new_zeros(1, 2, 5, 5), input.new_ones(4, 4, 1, 1))
    rois = input.new_tensor([[0, 1, 1, 4, 4]])
    deform_ps_roi_pool(features, rois, input.new_zeros(1, 2, 2, 2), 2).sum().backward()
    assert input.grad.sum().item() == 16

run_command("check", data_directory, "--config", "demo")
run_command("ablate", "demo", "--seeds", 1, *create_training_flags("ablation"))
for config in ("rfcn_dcn_fcn", "faster_rcnn_dcn"):
    flags = *create_training_flags(config), "model.backbone.init_cfg=None"
    run_command("train", f"small/{config}", *flags)
run_command("test", checkpoint, "--work-dir", output_directory / "test")
run_command("predict", checkpoint, image, "--out", output_directory / "predictions")
report_path = output_directory / "report.html"
run_command("inspect", checkpoint, image, "--data", data_directory, "--out", report_path)
if importlib.util.find_spec("onnxruntime"):  # The checkpoint was saved from the accelerator.
    device_checkpoint = output_directory / "ablation/deformable_seed0/epoch_1.pth"
    run_command("export", device_checkpoint, "--out", output_directory / "model.onnx")
summary = dict(commands=executed_commands, host_syncs=sorted(fake_device.host_syncs))
(output_directory / "summary.json").write_text(json.dumps(summary))
