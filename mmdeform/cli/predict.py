"""Save and visualize a checkpoint's predictions for images, videos and directories."""

import argparse
import functools
import sys
from collections import Counter
from pathlib import Path

from ..errors import UserError
from .options import add_bit_depth_option, add_device_option, add_model_options, get_model_kwargs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        help="a file, a URL, an hf:// name, or mmdet::FAMILY/FILE.py for its published weights",
    )
    parser.add_argument("inputs", nargs="+", type=Path, help="images, videos and directories")
    parser.add_argument(
        "--out", "--out-dir", type=Path, metavar="DIR", help="output directory (predictions)"
    )
    parser.add_argument(
        "--score-thr",
        type=float,
        metavar="SCORE",
        help="minimum score (default: the checkpoint's best-F1 threshold if stored, otherwise 0.3)",
    )
    parser.add_argument("--tile", type=int, metavar="N", help="predict on N×N tiles and merge them")
    parser.add_argument(
        "--overlap", type=float, metavar="FRACTION", help="overlap of adjacent tiles (0.5)"
    )
    parser.add_argument(
        "--batch-size", type=int, default=4, metavar="N", help="images or tiles per batch (4)"
    )
    add_model_options(parser)
    add_bit_depth_option(parser)
    add_device_option(parser)


def run(args: argparse.Namespace) -> int:
    from tqdm import tqdm

    from ..apis import Predictor
    from ..apis.predict import predict_files
    from ..datasets.listing import format_truncated_list
    from ..evaluation.formatting import escape_text
    from ..inference.input_files import find_input_files
    from ..visualization.labels import format_class_legend

    if args.score_thr is not None and not 0 <= args.score_thr <= 1:
        raise UserError(f"--score-thr must be from 0 to 1, got {args.score_thr:g}")
    if args.overlap is not None and args.tile is None:
        raise UserError("--overlap requires --tile")
    log = functools.partial(tqdm.write, file=sys.stderr)
    inputs = find_input_files(args.inputs, include_videos=True)
    if inputs.skipped:
        examples = format_truncated_list(inputs.skipped, 3)
        log(f"skipped {len(inputs.skipped)} unsupported or mmdeform-generated file(s): {examples}")
    names = "device", "bit_depth", "tile", "overlap", "batch_size"
    kwargs = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    predictor = Predictor(args.checkpoint, **kwargs, **get_model_kwargs(args))
    if args.score_thr is not None:
        predictor.score_threshold = args.score_thr
    if legend := format_class_legend(predictor.classes):
        log(legend)
    summary = predict_files(predictor, inputs, args.out, log)
    message = f"{summary.image_count} image(s) done"
    if summary.image_count:
        print(escape_text(_format_class_counts(summary.class_counts, predictor.task.boxes)))
        if predictor.task.boxes:
            is_default = args.score_thr is None and not predictor.has_stored_threshold
            suffix = " (the default, because the checkpoint stores none)" if is_default else ""
            print(f"Score threshold: {predictor.score_threshold}{suffix}")
        message += f", in {summary.output_directory}"
    if summary.error_count:
        message += f"; {summary.error_count} file(s) could not be read or written"
    print(escape_text(message))
    return 1 if summary.error_count else 0


def _format_class_counts(counts: Counter[str], is_detector: bool) -> str:
    if is_detector:
        objects = ", ".join(f"{name} {count:,}" for name, count in counts.most_common())
        return f"Objects: {objects or 'none'}"
    total = counts.total()
    fractions = (f"{name} {count / total:.1%}" for name, count in counts.most_common() if count)
    return f"Pixels: {', '.join(fractions)}"
