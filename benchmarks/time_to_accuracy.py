"""Measure the minutes to AP 0.55 on BCCD, for the best small config and for upstream mmdet."""

import argparse
import json
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from processes import MMDEFORM, require_environment_variable, run_command, start_process
from timing import print_table, report_ratio
from upstream import PEER_DIRECTORY, create_upstream_config, get_upstream_command

TARGET = 0.55
MMDEFORM_ARGUMENTS = "small/faster_rcnn_dcn", "--epochs", "3"


def iterate_upstream_epochs(
    train: list[object], data: Path, temporary_directory: Path
) -> Iterator[tuple[float, float]]:
    """Yield each epoch's cumulative training seconds, without validation, and its AP."""
    splits = {
        split: (data / f"coco/{name}.json", data / "JPEGImages")
        for split, name in dict(train="trainval", val="test").items()
    }
    create_upstream_config(str(PEER_DIRECTORY / "bccd.py"), splits, temporary_directory).dump(
        temporary_directory / "upstream.py"
    )
    seconds, since = 0.0, time.perf_counter()
    with start_process(
        *train, temporary_directory / "upstream.py", "--work-dir", temporary_directory / "upstream"
    ) as process:
        try:
            for line in process.stdout:
                if "Saving checkpoint" in line:
                    seconds += time.perf_counter() - since
                elif peer_ap := re.search(r"coco/bbox_mAP: ([\d.]+)", line):
                    since = time.perf_counter()
                    yield seconds, float(peer_ap[1])
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--full-schedule",
        action="store_true",
        help="do not stop upstream mmdet at twice mmdeform's time",
    )
    full_schedule, train = parser.parse_args().full_schedule, [*get_upstream_command(), "train"]
    data = Path(
        require_environment_variable("MMDEFORM_REFERENCE_DATA", "a directory with data/bccd"),
        "data/bccd",
    )
    with tempfile.TemporaryDirectory() as directory:
        work_dir = Path(directory, "seconds")
        seconds = run_command(
            *MMDEFORM, "train", *MMDEFORM_ARGUMENTS, "--data", data, "--work-dir", work_dir
        ).seconds
        final_ap = json.loads((work_dir / "metrics.json").read_bytes())["coco/bbox_mAP"]
        rows = [[" ".join(MMDEFORM_ARGUMENTS), f"{seconds / 60:.1f}", f"{final_ap:.3f}"]]
        for epoch, (peer_seconds, peer_ap) in enumerate(
            iterate_upstream_epochs(train, data.absolute(), Path(directory))
        ):
            rows.append(
                [f"Upstream mmdet, epoch {epoch + 1}", f"{peer_seconds / 60:.1f}", f"{peer_ap:.3f}"]
            )
            if peer_ap >= TARGET or (peer_seconds > 2 * seconds and not full_schedule):
                break
    print_table(["Recipe", "Minutes", "AP"], rows)
    report_ratio("BCCD: AP of mmdeform's short run", final_ap, minimum=TARGET)
    bound = "" if peer_ap >= TARGET else " (upper bound)"
    report_ratio(
        f"BCCD: time to AP {TARGET} relative to upstream mmdet{bound}",
        seconds / peer_seconds,
        maximum=0.5,
    )


if __name__ == "__main__":
    main()
