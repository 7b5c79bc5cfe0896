"""Count the objects in a dataset, and list its errors."""

import argparse
import contextlib
import json
import sys
from collections.abc import Mapping
from pathlib import Path

from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path, metavar="DIR")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument("--config", help="the config to check the dataset for (default: rfcn_dcn)")
    parser.add_argument("--quick", action="store_true", help="do not decode every image")
    options.add_size_option(parser)
    options.add_config_options(parser)
    options.add_layout_options(parser)


def run(args: argparse.Namespace) -> int:
    from ..apis.data_options import DataOptions
    from ..apis.dataset_check import DEFAULT_CONFIG, check_dataset

    data, cfg_options = (
        DataOptions(**options.get_data_kwargs(args)),
        options.parse_cfg_options(args),
    )
    with contextlib.redirect_stdout(sys.stderr):  # Keep log lines out of the JSON.
        reports = check_dataset(data, args.config, args.size, not args.quick, cfg_options)
    errors = list(
        dict.fromkeys(error for report in reports.values() for error in report["problems"])
    )
    if args.json:
        print(json.dumps(reports, indent=2))
        return int(bool(errors))
    readable = {name: report for name, report in reports.items() if "images" in report}
    _print_counts(readable)
    for name, report in readable.items():
        if coverage := report.get("anchors"):
            box_sizes = ", ".join(f"{size:.0f}" for size in coverage["box_sizes"].values())
            print(
                f"{name}: resized for {args.config or DEFAULT_CONFIG}, boxes are {box_sizes} px "
                f"(5th, 50th, 95th percentile) and anchors {coverage['anchor_sizes'][0]:.0f} to "
                f"{coverage['anchor_sizes'][-1]:.0f} px; {coverage['poorly_covered']:.0%} of "
                "boxes match no anchor"
            )
    for warning in reports["train"].get("warnings", ()) if "train" in reports else ():
        print(f"warning: {warning}")
    print("\n  ".join([f"{len(errors)} error(s):", *errors]) if errors else "No errors.")
    return int(bool(errors))


def _print_counts(reports: Mapping[str, Mapping]) -> None:
    from terminaltables import AsciiTable

    for name, report in reports.items():
        print(f"{name}: {report['source']}{'' if report.get('labelled', True) else ' (no labels)'}")
    rows = [["", *reports], ["images", *(report["images"] for report in reports.values())]]
    if any("empty_images" in report for report in reports.values()):
        rows.append(["  with no objects", *(r.get("empty_images", "") for r in reports.values())])
    for key, label in (("boxes", "{}"), ("pixels", "{} (pixels)"), ("dropped", "dropped: {}")):
        columns = [report.get(key, {}) for report in reports.values()]
        for name in dict.fromkeys(name for column in columns for name in column):
            rows.append([label.format(name), *(column.get(name, 0) for column in columns)])
    print(AsciiTable(rows).table)
