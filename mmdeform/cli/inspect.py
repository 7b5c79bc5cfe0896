"""Print a model's receptive fields, and write an HTML report for the given images."""

import argparse
import contextlib
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import UserError
from . import options

if TYPE_CHECKING:
    from ..apis.inspect import Inspection

_MAX_PIXELS = 4096**2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="CONFIG_OR_CHECKPOINT")
    parser.add_argument("images", nargs="*", type=Path, help="up to 20 images for the report")
    parser.add_argument("--json", action="store_true", help="print every layer as JSON")
    parser.add_argument("--all", action="store_true", help="list every layer in the table")
    parser.add_argument(
        "--shape",
        nargs=2,
        type=int,
        default=[512, 512],
        metavar=("H", "W"),
        help="input size for the table (default: 512 512)",
    )
    parser.add_argument("--out", type=Path, help="path of the report (default: report.html)")
    parser.add_argument(
        "--data",
        type=Path,
        metavar="DIR",
        help="measure the fields by object size, on the val split of this dataset",
    )
    options.add_model_options(parser)
    options.add_device_option(parser)
    options.add_bit_depth_option(options.add_layout_options(parser))


def run(args: argparse.Namespace) -> int:
    height, width = args.shape
    if min(height, width) < 1 or height * width > _MAX_PIXELS:
        raise UserError(
            f"--shape must be positive, with at most {_MAX_PIXELS:,} pixels, got {height} {width}"
        )
    if args.out and not args.images:
        raise UserError("--out is the path of the report, which requires a checkpoint and images")
    if args.out and args.out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out must end in .html, got {args.out}")
    with contextlib.redirect_stdout(sys.stderr):  # Keep log lines out of the JSON output.
        result = _inspect_model(args)
        if result.report:
            print(f"Report: {result.report}")
    if args.json:
        print(json.dumps(result.to_dict(), indent=2))
    else:
        print(result.format_tables(depth=None if args.all else 2))
    return 0


def _inspect_model(args: argparse.Namespace) -> "Inspection":
    from ..apis import Predictor
    from ..apis.data_options import DataOptions
    from ..apis.inspect import inspect_checkpoint, inspect_config
    from ..inference.input_files import find_input_files

    data, path = DataOptions(**options.get_data_kwargs(args)), Path(args.model)
    if path.suffix.lower() not in (".pth", ".pt"):
        flags = [name for name in ("config", "size", "device", "bit_depth") if getattr(args, name)]
        if flags or args.images or data != DataOptions():
            subject = f"--{flags[0].replace('_', '-')}" if flags else "An image or a dataset"
            raise UserError(f"{subject} requires a checkpoint (.pth), got the config {args.model}")
        return inspect_config(args.model, args.shape, options.parse_cfg_options(args))
    images = find_input_files(args.images).images if args.images else []
    predictor = Predictor(
        args.model, device=args.device, bit_depth=args.bit_depth, **options.get_model_kwargs(args)
    )
    return inspect_checkpoint(predictor, path.name, args.shape, images, data, args.out)
