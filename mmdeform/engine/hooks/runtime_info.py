"""Log the training losses without synchronizing with a CUDA device in every iteration."""

from collections import deque

import torch
from mmengine.hooks import RuntimeInfoHook
from mmengine.runner import Runner


class DeferredRuntimeInfoHook(RuntimeInfoHook):
    """A hook that copies the losses to the host asynchronously, and logs them one iteration later.

    The losses of the first iteration of a run and the last iteration of each epoch are logged
    immediately.
    """

    def __init__(self) -> None:
        self._pending: deque[tuple[torch.cuda.Event, dict]] = deque()

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: object = None, outputs: dict | None = None
    ) -> None:
        host_outputs = {
            name: value.detach().to("cpu", non_blocking=True) if torch.is_tensor(value) else value
            for name, value in (outputs or {}).items()
        }
        copy_finished = torch.cuda.Event()
        copy_finished.record()
        self._pending.append((copy_finished, host_outputs))
        is_first = "train/loss" not in runner.message_hub.log_scalars
        is_last = self.end_of_epoch(runner.train_dataloader, batch_idx) or self.is_last_train_iter(
            runner
        )
        while len(self._pending) > (0 if is_first or is_last else 1):
            copy_finished, host_outputs = self._pending.popleft()
            copy_finished.synchronize()  # The device still has the current iteration to run.
            super().after_train_iter(runner, batch_idx, data_batch, host_outputs)
