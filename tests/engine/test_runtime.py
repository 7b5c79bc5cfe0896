"""Dataloader workers, CUDA defaults and console output."""

import logging
import multiprocessing
from types import SimpleNamespace

import pytest
import torch
from helpers import run_training
from mmengine.logging import MessageHub, MMLogger

from mmdeform.config import read_config
from mmdeform.engine import StopOnNaNHook, builders, console
from mmdeform.engine.hooks.runtime_info import DeferredRuntimeInfoHook
from mmdeform.errors import UserError


def test_training_stops_its_persistent_workers(shapes, tmp_path):
    existing_children = set(multiprocessing.active_children())
    options = "train_dataloader.num_workers=1", "train_dataloader.persistent_workers=True"
    run_training(shapes, tmp_path, *options, "train_cfg.max_epochs=1")
    assert set(multiprocessing.active_children()) <= existing_children


def test_cuda_defaults_apply_only_to_unset_options(monkeypatch):
    cfg = read_config(
        "small/rfcn", {"val_dataloader.num_workers": 0, "val_dataloader.pin_memory": False}
    )
    monkeypatch.setattr(builders, "get_device", lambda: "cpu")
    assert builders.prepare_dataloader_config(cfg, "train") == cfg.train_dataloader
    monkeypatch.setattr(builders, "get_device", lambda: "cuda")
    train_loader, val_loader = (
        builders.prepare_dataloader_config(cfg, n) for n in ("train", "val")
    )
    assert train_loader.pin_memory and train_loader.persistent_workers and train_loader.num_workers
    assert not (val_loader.pin_memory or val_loader.persistent_workers or val_loader.num_workers)
    assert builders.prepare_model_config(cfg, pretrained=False).data_preprocessor.non_blocking
    default_hooks, _ = builders.add_required_hooks(cfg.default_hooks, None, distributed=False)
    assert isinstance(default_hooks["runtime_info"], DeferredRuntimeInfoHook)


def test_deferred_hook_logs_every_loss_and_waits_only_for_earlier_iterations(monkeypatch):
    runner = SimpleNamespace(message_hub=MessageHub("deferred"), train_dataloader=range(4))
    runner.max_iters, waits = 8, []

    class FakeEvent:
        def record(self):
            self.iteration = runner.iter

        def synchronize(self):
            waits.append((runner.iter, self.iteration))

    monkeypatch.setattr(torch.cuda, "Event", FakeEvent)
    hook = DeferredRuntimeInfoHook()
    for runner.iter, loss in enumerate([1, 2, torch.inf, 4]):
        hook.after_train_iter(runner, runner.iter, None, dict(loss=torch.tensor(float(loss))))
    assert runner.message_hub.get_scalar("train/loss").data[0].tolist() == [1, 2, torch.inf, 4]
    assert waits == [(0, 0), (2, 1), (3, 2), (3, 3)]
    with pytest.raises(UserError, match="the loss is inf"):
        StopOnNaNHook().after_train_iter(runner, 3)


@pytest.mark.parametrize(
    ("is_terminal", "expected"), [(False, ["a", "c", "d"]), (True, ["a", "d"])]
)
def test_console_selects_records_by_extra_and_level(is_terminal, expected, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: is_terminal)
    logger = MMLogger("console")
    console.configure_console(logger)
    logger.info("a")
    logger.info("b", extra=console.LOG_FILE_ONLY)
    logger.info("c", extra=console.PROGRESS)
    logger.log(logging.WARNING, "d", extra=console.PROGRESS)
    assert [line[-1] for line in capsys.readouterr().out.splitlines()] == expected
