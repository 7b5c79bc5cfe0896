"""Compare with a compiled mmcv, under the interpreter in MMDEFORM_COMPILED_PYTHON."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import FAST_OPTIONS, read_json
from operator_helpers import ROOT

COMPILED = os.environ.get("MMDEFORM_COMPILED_PYTHON")
pytestmark = pytest.mark.skipif(not COMPILED, reason="set MMDEFORM_COMPILED_PYTHON")


def run_process(*command):
    """Run `command` without the startup hook, so only an explicit import applies patches."""
    environment = os.environ | dict(PYTHONPATH=str(ROOT), MMDEFORM_NO_IMPORT_HOOK="1")
    subprocess.run([str(part) for part in command], check=True, env=environment)


@pytest.mark.parametrize("order", [1, -1], ids=["mmcv to mmdeform", "mmdeform to mmcv"])
def test_checkpoints_give_the_same_detections(order, tmp_path):
    environments = [(COMPILED, "mmcv"), (sys.executable, "mmdeform")][::order]
    for action, (interpreter, mode) in zip(("save", "check"), environments):
        run_process(
            interpreter,
            Path(__file__).with_name("compare_compiled_mmcv.py"),
            action,
            tmp_path,
            mode,
        )


def test_training_leaves_compiled_operators_unpatched(shapes, tmp_path):
    check_unpatched = """
import mmdeform, mmcv, mmcv.ops, mmcv._ext
assert mmcv._ext.__file__.endswith((".so", ".pyd"))
for name in ("deform_conv2d", "modulated_deform_conv2d", "roi_align", "deform_roi_pool"):
    assert getattr(mmcv.ops, name).__self__.__module__.startswith("mmcv."), name
"""
    run_process(COMPILED, "-c", check_unpatched)
    run_process(
        COMPILED,
        "-m",
        "mmdeform",
        "train",
        "demo",
        "--data",
        shapes,
        "--work-dir",
        tmp_path,
        "--cfg-options",
        *FAST_OPTIONS[:2],
    )
    assert "coco/bbox_mAP" in read_json(tmp_path / "metrics.json")
