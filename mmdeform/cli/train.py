"""Train a config, and evaluate the result."""

import argparse

from .options import CONFIG_HELP, add_training_options, get_training_kwargs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help=CONFIG_HELP)
    parser.add_argument(
        "--resume",
        nargs="?",
        const="auto",
        metavar="CHECKPOINT",
        help="continue from the latest checkpoint, or from CHECKPOINT, with its stored settings",
    )
    add_training_options(parser)


def run(args: argparse.Namespace) -> int:
    from ..apis import train

    resume = True if args.resume == "auto" else args.resume
    train(args.config, resume=resume, **get_training_kwargs(args))
    return 0
