"""Learning rate schedules scale with the training length."""

import pytest
import torch
from helpers import read_logged_scalars, run_successfully
from mmdet.registry import PARAM_SCHEDULERS

from mmdeform.config import read_config
from mmdeform.config.epochs import set_epochs

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")


def compute_lr_factors(cfg, epoch_length):
    """Return each step's learning rate as a fraction of the base learning rate."""
    step_count = cfg.train_cfg.max_epochs * epoch_length
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    defaults = dict(optimizer=optimizer, epoch_length=epoch_length, end=step_count)
    schedulers = [PARAM_SCHEDULERS.build(s, default_args=defaults) for s in cfg.param_scheduler]
    factors = []
    for _ in range(step_count):
        factors.append(optimizer.param_groups[0]["lr"])
        for scheduler in schedulers:
            scheduler.step()
    return factors


@pytest.mark.parametrize(("epochs", "epoch_length"), [(1, 40), (3, 160), (16, 1500)])
def test_paper_schedule_has_warmup_and_decay_at_any_length(epochs, epoch_length):
    cfg, step_count = (
        read_config("rfcn_dcn", {"train_cfg.max_epochs": epochs}),
        epochs * epoch_length,
    )
    warmup_end, decay_start = min(round(step_count / 20), 1000) - 1, round(step_count * 2 / 3)
    expected = [1 if warmup_end <= step < decay_start else 0.1 for step in range(step_count)]
    assert compute_lr_factors(cfg, epoch_length) == pytest.approx(expected)


def test_set_epochs_rescales_step_schedule():
    cfg = read_config("mmdet::retinanet/retinanet_r18_fpn_1x_coco.py")
    set_epochs(cfg, 3)
    factors = compute_lr_factors(cfg, 40)
    assert factors[0] == pytest.approx(0.001) and factors[11:80] == pytest.approx([1] * 69)
    assert factors[80:] == pytest.approx([0.1] * 30 + [0.01] * 10)


def test_set_epochs_rescales_cosine_schedule_and_pipeline_switch():
    cfg = read_config("mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py")
    set_epochs(cfg, 30)
    factors = compute_lr_factors(cfg, 4)
    assert factors[11:60] == pytest.approx([1] * 49) and factors[-1] < 0.01
    assert cfg.custom_hooks[1].switch_epoch == 28


def test_set_epochs_converts_iteration_based_loop():
    cfg = read_config("mmdet::retinanet/retinanet_r50_fpn_90k_coco.py")
    set_epochs(cfg, 9)
    assert cfg.train_dataloader.sampler.type == "DefaultSampler"
    assert compute_lr_factors(cfg, 10)[59:61] == pytest.approx([1, 0.1])


def test_flags_set_epochs_batch_size_and_learning_rate(shapes, tmp_path):
    flags = "--data", shapes, "--work-dir", tmp_path, "--epochs", 5, "--batch-size", 8, "--lr", 0.02
    options = "default_hooks.logger.interval=1", "custom_hooks=[]", "train_cfg.val_interval=5"
    run_successfully("train", "demo", *flags, "--cfg-options", *options)
    lrs = read_logged_scalars(tmp_path, "base_lr")
    assert len(lrs) == 5 and 0.015 < max(lrs) <= 0.02
