"""Flags that several commands share."""

import argparse
from pathlib import Path
from typing import Any

from ..errors import UserError

CONFIG_HELP = "a path, a built-in config's name, or mmdet::FAMILY/FILE.py"
_SPLIT_NAMES = dict(train="training", val="validation", test="test")


def _split_option(text: str) -> tuple[str, str]:
    key, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {text}")
    return key, value


def add_config_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cfg-options",
        nargs="+",
        action="extend",
        type=_split_option,
        metavar="KEY=VALUE",
        help="override settings of the config, as in train_cfg.val_interval=1",
    )


def parse_cfg_options(args: argparse.Namespace) -> dict[str, object]:
    """Return `args.cfg_options` as a dict, with the values parsed as in mmdet's tools."""
    from mmengine.config import DictAction

    try:
        return {key: DictAction._parse_iterable(value) for key, value in args.cfg_options or ()}
    except AssertionError as error:
        raise UserError(f"--cfg-options: {error}") from None


def add_size_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--size", type=int, metavar="N", help="the longer side of a resized image, in pixels"
    )


def add_bit_depth_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--bit-depth",
        type=int,
        metavar="N",
        help="significant bits of 16-bit images (default: the training images' intensity range)",
    )


def add_model_options(parser: argparse.ArgumentParser) -> None:
    """Add `--config`, `--cfg-options` and `--size` to `parser`."""
    parser.add_argument(
        "--config", help="replaces the stored config; required for a checkpoint written by mmdet"
    )
    add_config_options(parser)
    add_size_option(parser)


def get_model_kwargs(args: argparse.Namespace) -> dict[str, Any]:
    return dict(config=args.config, size=args.size, cfg_options=parse_cfg_options(args))


def add_device_option(parser: argparse.ArgumentParser) -> None:
    help_text = "such as cpu or cuda:1 (default: a GPU if available; the CPU on a Mac)"
    parser.add_argument("--device", help=help_text)


def add_layout_options(parser: argparse.ArgumentParser) -> argparse._ActionsContainer:
    group = parser.add_argument_group("non-standard dataset layouts")
    for split, name in _SPLIT_NAMES.items():
        help_text = f"the {name} annotations: a COCO JSON file, an image list or a directory"
        group.add_argument(f"--{split}-ann", type=Path, metavar="PATH", help=help_text)
        group.add_argument(f"--{split}-images", type=Path, metavar="DIR", help=f"the {name} images")
    group.add_argument(
        "--exif",
        choices=["stored", "upright"],
        help="the orientation in which EXIF-rotated images were annotated (default: upright)",
    )
    return group


def get_data_kwargs(args: argparse.Namespace) -> dict[str, Any]:
    names = [f"{split}_{suffix}" for split in _SPLIT_NAMES for suffix in ("ann", "images")]
    return {name: getattr(args, name) for name in ("data", "exif", *names)}


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data", metavar="DIR", help="a dataset directory or YOLO YAML file, or 'demo'"
    )
    parser.add_argument("--work-dir", metavar="DIR", help="the directory for all outputs")
    add_size_option(parser)
    parser.add_argument("--batch-size", type=int, metavar="N", help="images per step and process")
    add_device_option(parser)
    add_config_options(parser)
    parser.add_argument(
        "--launcher",
        choices=["none", "pytorch", "slurm", "mpi"],
        help="the launcher of a distributed run (default: pytorch under torchrun, else none)",
    )
    # torch.distributed.launch passes this, and also sets LOCAL_RANK.
    parser.add_argument("--local_rank", "--local-rank", type=int, help=argparse.SUPPRESS)
    add_bit_depth_option(add_layout_options(parser))


def get_run_kwargs(args: argparse.Namespace) -> dict[str, Any]:
    names = "work_dir", "size", "batch_size", "device", "launcher", "bit_depth"
    kwargs = {name: getattr(args, name) for name in names}
    return dict(kwargs, cfg_options=parse_cfg_options(args), **get_data_kwargs(args))


def add_training_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pretrained",
        nargs="?",
        const=True,
        default=False,
        metavar="CHECKPOINT",
        help="start from a detector: a file, a URL or hf://OWNER/MODEL[/FILE][@REVISION] "
        "(default: the checkpoint that mmdet lists for the config)",
    )
    parser.add_argument(
        "--epochs",
        type=int,
        metavar="N",
        help="the number of epochs; the schedule is rescaled to match",
    )
    parser.add_argument("--lr", type=float, metavar="RATE", help="the learning rate")
    parser.add_argument("--amp", action="store_true", help="train in mixed precision")
    parser.add_argument(
        "--auto-scale-lr",
        action="store_true",
        help="scale the learning rate with the total batch size",
    )
    add_run_options(parser)


def get_training_kwargs(args: argparse.Namespace) -> dict[str, Any]:
    names = "pretrained", "epochs", "lr", "amp", "auto_scale_lr"
    kwargs = {name: getattr(args, name) for name in names}
    return dict(kwargs, **get_run_kwargs(args))
