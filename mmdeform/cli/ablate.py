"""Train a deformable config and its non-deformable baseline, and compare their metrics."""

import argparse

from .options import CONFIG_HELP, add_training_options, get_training_kwargs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help=CONFIG_HELP)
    parser.add_argument("--seeds", type=int, default=3, metavar="N", help="runs per model (3)")
    parser.add_argument("--resume", action="store_true", help="no effect: ablate always resumes")
    add_training_options(parser)


def run(args: argparse.Namespace) -> int:
    from ..apis import ablate

    result = ablate(args.config, seeds=args.seeds, **get_training_kwargs(args))
    print(f"{result}\nThe runs and ablation.json are in {result.work_dir}")
    return 0
