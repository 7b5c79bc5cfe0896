"""Choose and lock a work directory, so that no run overwrites the checkpoints of another run."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import filelock
from mmengine import dist
from mmengine.config import Config

from ..checkpoints.io import find_latest_checkpoint
from ..config.traversal import find_config_node
from ..errors import UserError
from ..utils.output_files import OutputWriter, create_directory_lock, iterate_numbered_directories

# Identifies the training data and start time of a run, even before it has a checkpoint.
_START_MARKER_NAME = ".started"


def get_checkpoint_directory(cfg: Config) -> Path:
    """Return the directory in which `cfg` saves checkpoints.

    The directory is `cfg.work_dir`, unless the checkpoint hook sets `out_dir`. Then it is the
    subdirectory of `out_dir` that has the same name as `cfg.work_dir`.
    """
    out_dir = find_config_node(cfg, "default_hooks.checkpoint").get("out_dir")
    return Path(out_dir, Path(cfg.work_dir).absolute().name) if out_dir else Path(cfg.work_dir)


def contains_run(directory: Path) -> bool:
    """Return whether `directory` contains a checkpoint of a training run."""
    return find_latest_checkpoint(directory) is not None or any(directory.glob("best_*.pth"))


def get_output_location(work_dir: Path, is_training: bool) -> tuple[OutputWriter, Path]:
    """Return the `OutputWriter` and the output directory for a run in `work_dir`.

    A test writes to `work_dir/test` if `work_dir` contains a training run.
    """
    if is_training:
        return OutputWriter("train"), work_dir
    return OutputWriter("test"), work_dir / "test" if contains_run(work_dir) else work_dir


@contextlib.contextmanager
def lock_work_dir(cfg: Config, resume_path: str | None) -> Iterator[None]:
    """Lock `cfg.work_dir` for the duration of the block.

    Raise `UserError` if another process holds the lock, or if training would overwrite a
    checkpoint. `resume_path` is the checkpoint to resume from, or None for a new run.
    """
    with contextlib.ExitStack() as stack:
        errors: list[str | None] = [None]
        if dist.is_main_process():
            try:
                stack.enter_context(create_directory_lock(Path(cfg.work_dir)))
                errors[0] = _find_overwrite_error(get_checkpoint_directory(cfg), resume_path)
            except filelock.Timeout:
                errors[0] = f"another run is training in {cfg.work_dir}; choose another --work-dir"
        dist.broadcast_object_list(errors)
        if errors[0]:
            raise UserError(errors[0])
        yield


def _find_overwrite_error(directory: Path, resume_path: str | None) -> str | None:
    latest = find_latest_checkpoint(directory)
    if contains_run(directory) and not (resume_path and latest):
        advice = "Continue it with --resume, or choose" if latest else "Choose"
        return (
            f"{directory} contains the checkpoints of an earlier run. {advice} another --work-dir"
        )
    if resume_path and latest and Path(resume_path).resolve() != latest.resolve():
        return (
            f"resuming from {resume_path} would overwrite the run in {directory}, which has "
            f"reached {latest.name}. Choose another --work-dir"
        )
    return None


@contextlib.contextmanager
def choose_default_work_dir(default: Path, resumed: Path | None = None) -> Iterator[Path]:
    """Yield the work directory that rank 0 selects.

    The directory is `resumed` if that argument is set. Otherwise, the first unused directory of
    `default`, `default_2`, ... is locked and yielded.
    """
    with contextlib.ExitStack() as stack:
        directories = [resumed or default]
        if dist.is_main_process() and not resumed:
            for directory in itertools.filterfalse(
                contains_run, iterate_numbered_directories(default)
            ):
                with contextlib.suppress(filelock.Timeout):
                    stack.enter_context(create_directory_lock(directory))
                    directories[0] = directory
                    break
        dist.broadcast_object_list(directories)
        yield directories[0]


def find_last_started_run(default: Path, dataset_id: str | None) -> Path | None:
    """Return the most recently started run directory of `default`, `default_2`, ..., or None.

    If `dataset_id` is not None, runs whose start marker names another dataset are ignored.
    """
    start_times = {}
    for directory in itertools.takewhile(Path.exists, iterate_numbered_directories(default)):
        marker, checkpoint = directory / _START_MARKER_NAME, find_latest_checkpoint(directory)
        if not marker.exists():
            if checkpoint:  # Written by mmdet's tools or by an earlier release.
                start_times[directory] = checkpoint.stat().st_mtime_ns
        elif dataset_id is None or marker.read_bytes() == dataset_id.encode(errors="replace"):
            start_times[directory] = marker.stat().st_mtime_ns
    return max(start_times, key=start_times.__getitem__, default=None)


@contextlib.contextmanager
def mark_run_started(work_dir: Path, dataset_id: str) -> Iterator[None]:
    """Write a start marker with `dataset_id` to `work_dir`.

    The marker is removed if the block raises `UserError` and `work_dir` has no checkpoint.
    """
    marker, writer = work_dir / _START_MARKER_NAME, OutputWriter("train")
    if dist.is_main_process():
        writer.adopt_file(marker)
        writer.write_file(marker, dataset_id.encode(errors="replace"))
    try:
        yield
    except UserError:
        if dist.is_main_process() and not contains_run(work_dir):
            marker.unlink()
        raise
