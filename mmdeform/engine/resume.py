"""Restore the training state from a checkpoint, even if a flag changed the schedule."""

import warnings
from pathlib import Path

from mmengine.runner import EpochBasedTrainLoop, Runner

from ..checkpoints import Checkpoint
from ..config.traversal import flatten_config
from ..errors import UserError
from ..utils.output_files import OutputWriter

# Key prefixes of the runtime info to restore. The runner rewrites all other keys.
_RESTORED_INFO = "best_score", "best_ckpt", "keep_ckpt_ids"


def require_training_state(checkpoint: Checkpoint) -> None:
    """Raise `UserError` if `checkpoint` has only weights."""
    if not all(key in checkpoint.content for key in ("meta", "message_hub", "optimizer")):
        raise UserError(
            f"{checkpoint.name} has no training state to resume. To fine-tune from it, pass "
            f"--pretrained {checkpoint.name}"
        )


def adopt_run_outputs(checkpoint: Checkpoint, directory: Path) -> None:
    """Add the output files of `checkpoint`'s run to the manifest of `directory`.

    The resumed run may then replace these files. Partially written checkpoints are deleted.
    """
    writer, path = OutputWriter("train"), Path(checkpoint.name)
    if path.resolve().parent == directory.resolve():
        for name in (path.name, *checkpoint.unrecorded_outputs):
            writer.adopt_file(directory / name)
        for best_path in directory.glob("best_*.pth"):
            writer.adopt_file(best_path)
    for partial_path in directory.glob(".*.pth.*.part"):  # Left by a process that was killed.
        partial_path.unlink()


def restore_training_state(runner: Runner, checkpoint: Checkpoint) -> None:
    """Restore `runner`'s epoch, iteration, optimizer and schedulers from `checkpoint`."""
    content, randomness = checkpoint.content, runner.cfg.get("randomness", {})
    runtime_info = content["message_hub"]["runtime_info"]
    _restore_loop_position(runner, content["meta"], runtime_info.get("max_epochs"))
    if randomness.get("seed") is None and content["meta"].get("seed"):
        runner.set_randomness(**dict(randomness, seed=content["meta"]["seed"]))
    for key, value in runtime_info.items():
        if key.startswith(_RESTORED_INFO):
            runner.message_hub.update_info(key, value)
    if _has_same_schedule(runner, checkpoint):
        runner.optim_wrapper.load_state_dict(content["optimizer"])
        _load_scheduler_states(runner, content)
    else:
        _load_optimizer_moments(runner, content["optimizer"])
        _replay_schedule(runner, content)
    runner.logger.info(f"resumed epoch: {runner.epoch}, iter: {runner.iter}")


def _restore_loop_position(runner: Runner, meta: dict[str, int], max_epochs: int | None) -> None:
    loop, epoch, iteration = runner.train_loop, meta["epoch"], meta["iter"]
    if isinstance(loop, EpochBasedTrainLoop):  # The batch size may have changed.
        iteration = epoch * len(loop.dataloader)
    if iteration > loop.max_iters:
        raise UserError(
            f"the checkpoint is at epoch {epoch} of {max_epochs} (iteration {meta['iter']}), which "
            f"exceeds the requested length of {loop.max_epochs} epochs"
        )
    loop._epoch, loop._iter = epoch, iteration


def _load_scheduler_states(runner: Runner, content: dict) -> None:
    for scheduler, state in zip(runner.param_schedulers or (), content.get("param_schedulers", ())):
        scheduler.load_state_dict(state)


def _has_same_schedule(runner: Runner, checkpoint: Checkpoint) -> bool:
    content, stored = checkpoint.content, checkpoint.config
    if stored is None or ("param_schedulers" in content) != bool(runner.param_schedulers):
        return False
    for key in ("optim_wrapper", "param_scheduler"):
        if flatten_config(stored.get(key)) != flatten_config(runner.cfg.get(key)):
            return False
    # With auto_scale_lr, the learning rates also depend on the number of processes.
    stored_lrs, lrs = (
        [group.get("initial_lr", group["lr"]) for group in groups]
        for groups in (
            content["optimizer"]["param_groups"],
            runner.optim_wrapper.optimizer.param_groups,
        )
    )
    position = content["meta"]["iter"], content["message_hub"]["runtime_info"].get("max_iters")
    return stored_lrs == lrs and position == (runner.iter, runner.max_iters)


def _load_optimizer_moments(runner: Runner, stored_state: dict) -> None:
    """Load the per-parameter optimizer state from `stored_state`, without the hyperparameters."""
    state = runner.optim_wrapper.state_dict()
    groups, stored_groups = state["param_groups"], stored_state["param_groups"]
    indices = [[i for group in each for i in group["params"]] for each in (groups, stored_groups)]
    moment_keys = [{"betas", "momentum"} & each[0].keys() for each in (groups, stored_groups)]
    if indices[0] != indices[1] or moment_keys[0] != moment_keys[1]:
        runner.logger.info("The optimizer type or its parameters changed, so its state is reset.")
        return
    state["state"] = stored_state["state"]
    if "loss_scaler" in state and stored_state.get("loss_scaler"):
        state["loss_scaler"] = stored_state["loss_scaler"]
    runner.optim_wrapper.load_state_dict(state)


def _replay_schedule(runner: Runner, content: dict) -> None:
    """Step the schedulers to `runner.iter`."""
    schedulers = runner.param_schedulers or []
    if any(getattr(scheduler, "need_val_args", False) for scheduler in schedulers):
        # A plateau scheduler depends on past metrics, so apply the factor that it had reached.
        stored_group = content["optimizer"]["param_groups"][0]
        for group in runner.optim_wrapper.param_groups:
            group["lr"] = group["initial_lr"] * stored_group["lr"] / stored_group["initial_lr"]
        _load_scheduler_states(runner, content)
        return
    epoch_length = len(runner.train_dataloader)
    with warnings.catch_warnings(action="ignore"):  # torch warns that the optimizer did not step.
        for step in range(1, runner.iter + 1):
            for scheduler in schedulers:
                if not scheduler.by_epoch or step % epoch_length == 0:
                    scheduler.step()
