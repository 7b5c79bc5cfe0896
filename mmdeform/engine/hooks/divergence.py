"""Stop training when it diverges."""

import math

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner

from .common import create_divergence_error


@HOOKS.register_module()
class StopOnNaNHook(Hook):
    """A hook that raises `UserError` on a non-finite loss, before the next checkpoint is saved."""

    priority = "HIGH"  # After `RuntimeInfoHook` has copied the loss from the device.

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: object = None, outputs: object = None
    ) -> None:
        losses = runner.message_hub.log_scalars.get("train/loss")
        # `DeferredRuntimeInfoHook` may log two losses in one iteration.
        for loss in losses.data[0][-2:] if losses is not None else ():
            if not math.isfinite(loss):
                raise create_divergence_error(runner, f"the loss is {loss}")
