"""Time `train` and `test` against mmdet's own tools on a compiled mmcv, on the same config."""

import re
import statistics
import tempfile
from pathlib import Path

import mmcv
from processes import MMDEFORM, ProcessResult, run_command
from timing import print_table, report_ratio
from upstream import create_upstream_config, get_compiled_python, get_upstream_command

import mmdeform
from mmdeform.datasets.synthetic import write_shapes

# Each config, with the goals for a training step and a test step.
CONFIGS = {
    "Faster R-CNN": ("mmdet::dcn/faster-rcnn_r50-dconv-c3-c5_fpn_1x_coco.py", 3, 1.6),
    "Deformable DETR": ("mmdet::deformable_detr/deformable-detr_r50_16xb2-50e_coco.py", 1.5, 1.5),
}
IMAGES = dict(train=6, val=8)


def write_config(config: str, temporary_directory: Path) -> Path:
    """Write `config` with one 640×480 image per step, every step logged, and no validation."""
    write_shapes(temporary_directory, IMAGES)
    splits = {
        split: (
            temporary_directory / f"annotations/instances_{split}.json",
            temporary_directory / split,
        )
        for split in IMAGES
    }
    cfg = create_upstream_config(config, splits, temporary_directory)
    resize = dict(type="Resize", scale=(640, 480), keep_ratio=False)
    cfg.train_dataloader.dataset.pipeline[2:-1] = [resize]
    cfg.test_dataloader.dataset.pipeline[1] = resize
    cfg.train_dataloader.batch_size = cfg.train_cfg.max_epochs = 1
    cfg.default_hooks.logger.interval = cfg.log_processor.window_size = 1
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    cfg.randomness = dict(seed=0)
    cfg.dump(temporary_directory / "config.py")
    return temporary_directory / "config.py"


def parse_step_seconds(run: ProcessResult) -> float:
    """Return the median step time in mmengine's log, without the first step."""
    logged = re.findall(r"\] .* eta: \S+ +time: ([\d.]+)", run.output)
    return statistics.median(map(float, logged[1:]))


def create_peer_environment_command(temporary_directory: Path) -> list[object]:
    """Return a command that runs mmdeform with mmcv-lite in the compiled-mmcv environment.

    pip's torch for Linux is a CUDA build, which uses about 400 MB more memory after import.
    """
    for package in (mmcv, mmdeform):
        (temporary_directory / package.__name__).symlink_to(Path(package.__file__).parent)
    return ["env", f"PYTHONPATH={temporary_directory}", get_compiled_python(), "-m", "mmdeform"]


def compare_commands(model: str, name: str, train_goal: float, test_goal: float) -> None:
    with tempfile.TemporaryDirectory() as directory:
        temporary_directory = Path(directory)
        contenders = {
            "mmdet's tools": get_upstream_command(),
            "mmdeform": MMDEFORM,
            "mmdeform, on the peer's torch": create_peer_environment_command(temporary_directory),
        }
        config = write_config(name, temporary_directory)
        commands = {
            "train": ["train", config],
            "test": ["test", config, temporary_directory / "train0/epoch_1.pth"],
        }
        runs = {
            command: [
                run_command(
                    *contender, *arguments, "--work-dir", temporary_directory / f"{command}{number}"
                )
                for number, contender in enumerate(contenders.values())
            ]
            for command, arguments in commands.items()
        }
    rows = [
        [command, contender, f"{parse_step_seconds(run):.2f}"]
        + [f"{run.seconds:.1f}", f"{run.megabytes:.0f}"]
        for command in commands
        for contender, run in zip(contenders, runs[command])
    ]
    print_table([model, "Command", "Seconds per step", "Total seconds", "Peak MB"], rows)
    for number, contender in list(enumerate(contenders))[1:]:
        for command, goal in (("train", train_goal), ("test", test_goal)):
            speed_up = parse_step_seconds(runs[command][0]) / parse_step_seconds(
                runs[command][number]
            )
            report_ratio(
                f"{model}, {contender}: a {command} step's speed-up over mmdet",
                speed_up,
                minimum=goal,
            )
        memory = runs["train"][number].megabytes / runs["train"][0].megabytes
        report_ratio(
            f"{model}, {contender}: training's peak memory relative to mmdet", memory, maximum=1
        )


if __name__ == "__main__":
    for model, settings in CONFIGS.items():
        compare_commands(model, *settings)
