"""Simulations of platforms that CI does not have."""

import importlib.util
import os
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from helpers import capture_error, read_json, run_python, run_training

from mmdeform import cli


def test_all_commands_run_with_accelerator_and_no_host_sync(shapes, trained_work_dir, tmp_path):
    script = Path(__file__).with_name("run_on_fake_device.py")
    command = sys.executable, script, shapes, trained_work_dir, tmp_path
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    assert "failed, and the run continues" not in result.stdout
    summary = read_json(tmp_path / "summary.json")
    unavailable = set() if importlib.util.find_spec("onnxruntime") else {"export"}
    assert set(summary["commands"]) == set(cli._COMMANDS) - unavailable
    assert summary["host_syncs"] == []
    assert list(tmp_path.glob("ablation/deformable_seed0/*/vis_data/vis_image/receptive_fields*"))
    cpu_metrics = read_json(trained_work_dir / "metrics.json")
    assert read_json(tmp_path / "test/metrics.json") == pytest.approx(cpu_metrics, abs=0.01)


def test_mac_trains_on_cpu_in_mixed_precision(shapes, tmp_path):
    result = run_python(f"""
import functools, torch
torch.backends.mps.is_available = functools.cache(lambda: True)
import mmdeform
output_types = set()
def record_output_type(module, inputs, output):
    if isinstance(module, torch.nn.Conv2d) and output.requires_grad:
        output_types.add((output.device.type, output.dtype))
torch.nn.modules.module.register_module_forward_hook(record_output_type)
mmdeform.train("demo", data={str(shapes)!r}, work_dir={str(tmp_path)!r}, epochs=1, amp=True)
assert ("cpu", torch.bfloat16) in output_types, output_types
assert {{device for device, dtype in output_types}} == {{"cpu"}}, output_types
""")
    assert result.returncode == 0, result.stderr
    assert "coco/bbox_mAP" in read_json(tmp_path / "metrics.json")


def test_train_rejects_unusable_device(shapes, tmp_path):
    for device in ("cuda:99", "abacus"):
        message = run_training(shapes, tmp_path, flags=["--device", device], via=capture_error)
        assert "device" in message and device in message


def test_training_does_not_require_visual_cpp(shapes, tmp_path, monkeypatch):
    class NoCompiler:
        def initialize(self):
            raise RuntimeError("Microsoft Visual C++ 14.0 or greater is required.")

    monkeypatch.setitem(sysconfig.get_config_vars(), "CC", None)
    monkeypatch.setattr("distutils.ccompiler.new_compiler", NoCompiler)
    run_training(shapes, tmp_path, "train_cfg.max_epochs=1")
    assert "PyTorch:" in next(tmp_path.glob("*/*.log")).read_text()


def test_training_and_voc_metric_work_with_spawned_workers(shapes, tmp_path):
    # A forked worker inherits this module, so only a spawned worker logs another import.
    (tmp_path / "worker_probe.py").write_text("""
import os
from mmdet.registry import TRANSFORMS

with open("imports.txt", "a") as log:
    print(os.getpid(), file=log)

@TRANSFORMS.register_module()
class Probe:
    def __call__(self, sample):
        return sample
""")
    config = tmp_path / "spawned.py"
    config.write_text(f"""
_base_ = "mmdeform::demo.py"
env_cfg = dict(mp_cfg=dict(mp_start_method="spawn"))
custom_hooks = []
custom_imports = dict(imports=["mmdeform", "worker_probe"])
dataset = dict(data_root={str(shapes)!r}, data_prefix=dict(img="train"))
dataset.update(ann_file="annotations/instances_train.json")
dataset.update(metainfo=dict(classes=["ring", "star", "cross"]))
train_dataloader = dict(num_workers=1, dataset=dict(dataset, type="CocoDataset"))
val_dataloader = dict(num_workers=1, dataset=dataset)
train_dataloader["dataset"]["pipeline"] = [dict(type="Probe"), *_base_.train_pipeline]
val_dataloader["dataset"]["pipeline"] = [dict(type="Probe"), *_base_.test_pipeline]
val_evaluator = dict(type="VOCScores")
""")
    command = [sys.executable, "-m", "mmdeform", "train", config, "--epochs", "1"]
    subprocess.run(
        [*command, "--work-dir", tmp_path / "run"], cwd=tmp_path, check=True, timeout=300
    )
    assert len(set((tmp_path / "imports.txt").read_text().split())) == 3
    assert "pascal_voc/mAP" in read_json(tmp_path / "run/metrics.json")


def test_ranks_in_different_working_directories_collect_results(shapes, tmp_path, unused_port):
    processes = []
    for rank in range(2):
        (directory := tmp_path / str(rank)).mkdir()
        environment = dict(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE="2", OMP_NUM_THREADS="1")
        environment.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(unused_port))
        command = [sys.executable, "-m", "mmdeform", "train", "demo", "--data", shapes]
        command += ["--epochs", "1", "--launcher", "pytorch", "--device", "cpu"]
        processes.append(subprocess.Popen(command, cwd=directory, env=os.environ | environment))
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    assert "coco/bbox_mAP" in read_json(tmp_path / "0/work_dirs/demo/metrics.json")


@pytest.fixture
def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
