from types import SimpleNamespace

import pytest
import torch
from mmengine.logging import MessageHub, MMLogger
from torch.utils._python_dispatch import TorchDispatchMode

from mmdeform.engine.hooks import HistoryHook, OffsetStatsHook, ProgressHook, ReceptiveFieldHook
from mmdeform.engine.hooks.common import log_hook_errors
from mmdeform.nn import DeformConv


class OperatorCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += 1
        return op(*args, **kwargs or {})


@pytest.fixture
def runner(request):
    message_hub = MessageHub.get_instance(request.node.name)
    message_hub.update_scalars({"train/loss": 1.0, "train/lr": 0.1})
    return SimpleNamespace(
        model=DeformConv(2, 2, 3),
        message_hub=message_hub,
        logger=MMLogger.get_current_instance(),
        visualizer=SimpleNamespace(add_scalars=lambda scalars, step: None),
        write_errors=[],
        max_iters=30_000,
        rank=0,
        epoch=0,
    )


def count_step_operators(runner, hooks, iteration):
    runner.iter, batch = iteration, dict(inputs=torch.zeros(1, 2, 5, 5))
    with OperatorCounter() as counter:
        for hook in hooks:
            hook.before_train_iter(runner, iteration, batch)
        outputs = dict(loss=runner.model(batch["inputs"]).sum())
        for hook in hooks:
            hook.after_train_iter(runner, iteration, batch, outputs)
    return counter.count


def test_hooks_run_no_tensor_operator_between_recordings(runner):
    """Without a tensor operator, a hook cannot synchronize with a GPU."""
    hooks = [HistoryHook(), OffsetStatsHook(1000), ProgressHook(), ReceptiveFieldHook()]
    count_step_operators(runner, [], 0)  # Fills the operator's caches.
    expected = count_step_operators(runner, [], 0)
    assert count_step_operators(runner, hooks, 999) > expected
    for iteration in (1000, 1199):  # Iteration 1199 adds a point to the loss curve.
        assert count_step_operators(runner, hooks, iteration) == expected


def test_hook_write_error_is_kept_for_exit_status(runner):
    for error in (RuntimeError("cannot render"), OSError("disk full")):
        with log_hook_errors(ProgressHook(), runner):
            raise error
    assert runner.write_errors == [error]
