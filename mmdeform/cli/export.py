"""Export a checkpoint's model to ONNX, and verify it in ONNX Runtime."""

import argparse
from pathlib import Path

from ..errors import UserError
from .options import add_model_options, get_model_kwargs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint")
    parser.add_argument("--out", type=Path, metavar="FILE", help="output file (CHECKPOINT.onnx)")
    parser.add_argument(
        "--input-size",
        type=int,
        nargs=2,
        metavar=("HEIGHT", "WIDTH"),
        help="the static size of the input image, before resizing (default: any size)",
    )
    parser.add_argument(
        "--batch-size",
        type=int,
        metavar="N",
        help="add a batch axis, and pad the outputs to static shapes; requires --input-size",
    )
    add_model_options(parser)


def get_default_output_path(checkpoint: str) -> Path:
    """Return the path of `checkpoint` with the suffix `.onnx`.

    For a remote `checkpoint`, the path is in the current directory.
    """
    path = Path(checkpoint.removeprefix("mmdet::")).with_suffix(".onnx")
    return Path(path.name) if checkpoint.startswith("mmdet::") or "://" in checkpoint else path


def run(args: argparse.Namespace) -> int:
    from ..apis import Predictor
    from ..apis.export import export_model, require_export_packages
    from ..utils.output_files import OutputWriter

    require_export_packages()
    if args.out and args.out.suffix.lower() != ".onnx":
        raise UserError(f"--out must end in .onnx, got {args.out}")
    predictor = Predictor(args.checkpoint, device="cpu", **get_model_kwargs(args))
    default_path = get_default_output_path(args.checkpoint)
    output_path = args.out or OutputWriter("export").find_writable_path(default_path)
    input_size = args.input_size and tuple(args.input_size)
    summary = export_model(predictor, output_path, input_size, args.batch_size)
    print(f"{summary}.\nModel: {output_path}")
    return 0
