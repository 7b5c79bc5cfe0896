"""Helpers that run commands, and read or edit their inputs and outputs."""

import contextlib
import html
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from mmdet.registry import MODELS

from mmdeform.apis.data_options import DataOptions
from mmdeform.cli import main
from mmdeform.config import read_config, walk_config_nodes
from mmdeform.config.overrides import Overrides
from mmdeform.resolution.resolver import Stage, resolve_config

HTML_INJECTION = "<img src=x onerror=document.title='run'>$title&amp;"
# With these options, an epoch of the demo model takes about a second.
FAST_OPTIONS = ["train_dataloader.batch_size=4", "train_cfg.max_epochs=2", "custom_hooks=[]"]


def run_command(*args):
    """Run `mmdeform ARGS` in this process, and return its `status`, `out` and `err`."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(arg) for arg in args])
    return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue())


def run_successfully(*args):
    """Run `mmdeform ARGS`, assert that the command succeeds, and return its result."""
    result = run_command(*args)
    assert result.status == 0, result.err
    return result


def capture_error(*args):
    """Run `mmdeform ARGS`, assert that the exit status is 1, and return the error message."""
    result = run_command(*args)
    assert result.status == 1, result.out
    return result.err


def run_training(data, work_dir, *options, flags=(), config="demo", via=run_successfully):
    """Run a short `mmdeform train` with the function `via`. `options` are `--cfg-options`."""
    flags = "--data", data, "--work-dir", work_dir, *flags
    return via("train", config, *flags, "--cfg-options", *FAST_OPTIONS, *options)


def run_python(code, **kwargs):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **kwargs)


def read_json(path):
    return json.loads(Path(path).read_text())


def load_weights(path):
    return torch.load(path, weights_only=True)["state_dict"]


def build_model(config, options=None):
    """Build the model of `config`, with random weights instead of downloaded ones."""
    model_config = read_config(config, options).model
    for node in walk_config_nodes(model_config):
        if "checkpoint" in (node.get("init_cfg") or {}):
            node["init_cfg"] = None
    return MODELS.build(model_config)


def randomize_offsets(model, std=0.02):
    for name, parameter in model.named_parameters():
        if "conv_offset" in name or "offset_fc" in name or "mask_fc" in name:
            torch.nn.init.normal_(parameter, std=std)
    return model


def read_logged_scalars(work_dir, key):
    """Return every value of the scalar `key` that the runs in `work_dir` logged."""
    files = sorted(work_dir.glob("*/vis_data/scalars.json"))
    entries = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    values = [entry[key] for entry in entries if key in entry]
    assert values
    return values


def edit_json(file, mutate):
    content = read_json(file)
    mutate(content)
    Path(file).write_text(json.dumps(content))


def write_config(path, text, base="mmdeform::demo.py"):
    path.write_text(f"_base_ = {base!r}\n{text}\n")
    return path


def resolve_training_config(config, data, work_dir, options=None, **settings):
    """Return `config` as a training run on `data` resolves it, without building a model."""
    cfg = read_config(config, options)
    DataOptions(data).apply(cfg, ["train"], options)
    cfg.merge_from_dict(settings)
    resolve_config(cfg, Stage.TRAIN, None, Overrides(options or {}), work_dir)
    return cfg


def evaluate_in_chromium(report, expression):
    """Assert that `report` has no external link, load it, and return the value of `expression`."""
    page, probe_path = report.read_text("utf-8"), report.with_name("probed.html")
    assert not re.search(r"(src|href)=\"(?!data:)|https?://", page)
    probe = f"""<script>addEventListener("load", () => setTimeout(() => {{
      const value = JSON.stringify({expression});
      document.body.appendChild(document.createElement("output")).textContent = value;
    }}, 200));</script>"""
    probe_path.write_text(page + probe, "utf-8")
    flags = """headless disable-gpu disable-quic no-first-run disable-background-networking
        disable-component-update disable-sync dump-dom virtual-time-budget=3000""".split()
    flags.append(f"user-data-dir={report.with_name('profile')}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("no-sandbox")
    command = ["chromium", *(f"--{flag}" for flag in flags), probe_path.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search("<output>(.*)</output>", dom)[1]))
