"""Save checkpoints so that a crash or a resumed run cannot delete a checkpoint that is needed."""

from pathlib import PureWindowsPath

from mmdet.registry import HOOKS
from mmengine.fileio import BaseStorageBackend
from mmengine.hooks import CheckpointHook, Hook
from mmengine.runner import Runner

from ...config.formatting import escape_templates
from ...resolution.splits import get_split_name
from .metrics import get_score_threshold


class _DeferredRemovalBackend:
    """A file backend whose `remove` takes effect only in `flush_removals`."""

    def __init__(self, backend: BaseStorageBackend) -> None:
        self.backend = backend
        self.pending_paths: list[str] = []

    def __getattr__(self, name: str) -> object:
        return getattr(self.backend, name)

    def remove(self, path: str) -> None:
        self.pending_paths.append(path)

    def flush_removals(self, retained_paths: set[str | None]) -> None:
        while self.pending_paths:
            if (path := self.pending_paths.pop()) not in retained_paths:
                self.backend.remove(path)


@HOOKS.register_module()
class SafeCheckpointHook(CheckpointHook):
    """A `CheckpointHook` that removes an old checkpoint only after its replacement is saved.

    The hook removes only files in `out_dir`, and selects no best checkpoint on a test split. A
    checkpoint is saved before its validation, and is saved again if the validation changes the
    score threshold.
    """

    save_best: list[str] | None
    file_backend: BaseStorageBackend
    _saved_iter: int | None = None
    _saved_threshold: float | None = None

    def before_train(self, runner: Runner) -> None:
        if self.save_best and runner.val_loop and get_split_name(runner.cfg, "val") == "test":
            runner.logger.info("Validation uses the test split, so no best checkpoint is selected.")
            self.save_best = None
        super().before_train(runner)
        if self.save_best:
            self._locate_best_checkpoints(runner)
        self.file_backend = _DeferredRemovalBackend(self.file_backend)
        # A resumed run may have been interrupted in its last validation.
        self._saved_iter = runner.iter if runner._resume else None
        self._saved_threshold = get_score_threshold(runner)

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float]) -> None:
        super().after_val_epoch(runner, metrics)
        is_outdated = self._saved_threshold != get_score_threshold(runner)
        if self._saved_iter is not None and self._saved_iter == runner.iter and is_outdated:
            step = runner.epoch if self.by_epoch else runner.iter
            self._save_checkpoint_with_step(
                runner, step, dict(epoch=runner.epoch, iter=runner.iter)
            )
            self._remove_replaced_checkpoints()

    def _save_checkpoint_with_step(self, runner: Runner, step: int, meta: dict) -> None:
        super()._save_checkpoint_with_step(runner, step, meta)
        self._saved_iter, self._saved_threshold = meta["iter"], get_score_threshold(runner)

    def _locate_best_checkpoints(self, runner: Runner) -> None:
        """Find the resumed run's best checkpoints in `out_dir`, because the run may have moved."""
        info = runner.message_hub.runtime_info
        for key in [key for key in info if key.startswith("best_ckpt")]:
            info[key] = self.file_backend.join_path(self.out_dir, PureWindowsPath(info[key]).name)
            if not self.file_backend.isfile(info[key]):
                del info[key]
                info.pop(key.replace("best_ckpt", "best_score"), None)
        if len(self.key_indicators) == 1:
            self.best_ckpt_path = info.get("best_ckpt")
        else:
            self.best_ckpt_path_dict = {k: info.get(f"best_ckpt_{k}") for k in self.key_indicators}

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        """Remove the scalar history from `checkpoint`, so that `weights_only=True` can load it."""
        message_hub = checkpoint["message_hub"]
        message_hub["log_scalars"] = {}
        message_hub["resumed_keys"] = dict.fromkeys(message_hub["runtime_info"], True)

    def _save_checkpoint(self, runner: Runner) -> None:
        super()._save_checkpoint(runner)
        self._remove_replaced_checkpoints()

    def _save_best_checkpoint(self, runner: Runner, metrics: dict[str, float]) -> None:
        if isinstance(getattr(self, "file_backend", None), _DeferredRemovalBackend):  # In training.
            super()._save_best_checkpoint(runner, metrics)
            self._remove_replaced_checkpoints()

    def _remove_replaced_checkpoints(self) -> None:
        self.file_backend.flush_removals({self.last_ckpt, getattr(self, "best_ckpt_path", None)})


class RedactPathsHook(Hook):
    """A hook that removes absolute paths from the entries that mmengine adds to a checkpoint."""

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        meta, info = checkpoint["meta"], checkpoint["message_hub"]["runtime_info"]
        meta["cfg"] = escape_templates(meta["mmdeform"]["config"], use_formatter=False).pretty_text
        info.pop("cfg", None)
        for key in info:
            if key.startswith(("best_ckpt", "last_ckpt")):
                info[key] = PureWindowsPath(info[key]).name  # Accepts slashes and backslashes.
