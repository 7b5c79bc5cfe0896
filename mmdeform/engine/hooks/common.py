"""Functions that several hooks share."""

import contextlib
import traceback
from collections.abc import Iterator

from mmengine.hooks import Hook
from mmengine.model import BaseTTAModel, is_model_wrapper
from mmengine.runner import Runner
from torch import nn

from ...errors import UserError


def unwrap_model(runner: Runner) -> nn.Module:
    """Return `runner.model` without its distributed and test-time augmentation wrappers."""
    model = runner.model
    while is_model_wrapper(model) or isinstance(model, BaseTTAModel):
        model = model.module
    return model


def create_divergence_error(runner: Runner, reason: str) -> UserError:
    return UserError(
        f"training diverged: {reason} at iteration {runner.iter + 1}. The saved checkpoints are "
        "intact. Set a lower learning rate with --lr"
    )


@contextlib.contextmanager
def log_hook_errors(hook: Hook, runner: Runner) -> Iterator[None]:
    """Log an exception of `hook` as a warning, so that it does not abort the run.

    An `OSError` is also added to `runner.write_errors`, which the runner raises after the run.
    """
    try:
        yield
    except Exception as error:
        runner.logger.warning(
            f"{type(hook).__name__} failed, and the run continues: {type(error).__name__}: {error}"
        )
        runner.logger.debug(traceback.format_exc())
        if isinstance(error, OSError):
            getattr(runner, "write_errors", []).append(error)
