"""Time `receptive_fields`, and the two analysis hooks as a fraction of a training run."""

import argparse
import io
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

from mmdet.registry import MODELS
from mmengine import init_default_scope
from timing import measure_interleaved, report_ratio

from mmdeform import cli
from mmdeform.analysis import receptive_fields
from mmdeform.config import read_config
from mmdeform.engine import OffsetStatsHook, ReceptiveFieldHook, SafeRunner


def wrap_with_timer(method: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    def call_with_timer(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = method(*args, **kwargs)
        seconds.append(time.perf_counter() - start)
        return result

    return call_with_timer


def main() -> None:
    about = f"{__doc__} Other arguments go to `mmdeform train` (default: demo)."
    _, training = argparse.ArgumentParser(description=about).parse_known_args()
    hook_seconds: list[float] = []
    total_seconds: list[float] = []
    for hook, stages in (
        (ReceptiveFieldHook, ["before_train", "after_train_iter", "after_train"]),
        (OffsetStatsHook, ["before_train_iter", "after_train_iter"]),
    ):
        for stage in stages:
            setattr(hook, stage, wrap_with_timer(getattr(hook, stage), hook_seconds))
    SafeRunner.train = wrap_with_timer(SafeRunner.train, total_seconds)
    with tempfile.TemporaryDirectory() as work_dir, redirect_stdout(io.StringIO()):
        if status := cli.main(["train", *(training or ["demo"]), "--work-dir", work_dir]):
            raise SystemExit(status)
    report_ratio(
        "The hooks' fraction of the run, in percent",
        100 * sum(hook_seconds) / sum(total_seconds),
        maximum=2,
    )

    init_default_scope("mmdet")
    model = MODELS.build(read_config("mmdet::faster_rcnn/faster-rcnn_r101_fpn_1x_coco.py").model)
    (seconds,) = measure_interleaved(lambda: receptive_fields(model, (3, 512, 512)), seconds=3)
    report_ratio("Seconds for ResNet-101 with FPN at 512×512", seconds, maximum=1.2)


if __name__ == "__main__":
    main()
