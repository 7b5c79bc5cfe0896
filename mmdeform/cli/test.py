"""Evaluate a checkpoint on the test split, or on the validation split if there is no test split."""

import argparse

from ..errors import UserError
from .options import CONFIG_HELP, add_run_options, get_run_kwargs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config_or_checkpoint",
        metavar="[CONFIG] CHECKPOINT",
        nargs="+",
        help=f"CONFIG is {CONFIG_HELP}. The default is the config and dataset stored in CHECKPOINT",
    )
    parser.add_argument("--split", choices=["train", "val", "test"], help="the split to evaluate")
    parser.add_argument("--tta", action="store_true", help="use mmdet's test-time augmentation")
    parser.add_argument(
        "--no-offsets",
        nargs="*",
        metavar="LAYER",
        help="disable the offsets of these layers (default: all); put this flag after CHECKPOINT",
    )
    parser.add_argument(
        "--out", metavar="FILE", help="save the predictions: .json as COCO results, .pkl for mmdet"
    )
    parser.add_argument("--show-dir", metavar="DIR", help="write images of the predictions to DIR")
    add_run_options(parser)


def run(args: argparse.Namespace) -> int:
    from ..apis import evaluate

    *config, checkpoint = args.config_or_checkpoint
    if len(config) > 1:
        raise UserError(f"expected [CONFIG] CHECKPOINT, got {len(config) + 1} arguments")
    evaluate(
        checkpoint,
        *config,
        split=args.split,
        tta=args.tta,
        no_offsets=args.no_offsets is not None and (args.no_offsets or True),
        out=args.out,
        show_dir=args.show_dir,
        **get_run_kwargs(args),
    )
    return 0
