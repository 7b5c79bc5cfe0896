"""The `mmdeform` command: one module per subcommand, each with `add_arguments` and `run`.

The modules import torch only inside `run`, so that `--help` and usage errors return immediately.
"""

import argparse
import atexit
import gc
import importlib
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from types import FrameType
from typing import NoReturn

from .. import __version__
from ..errors import UserError
from . import ablate, check, export, inspect, predict, test, train

_COMMANDS = dict(
    train=train,
    test=test,
    predict=predict,
    check=check,
    ablate=ablate,
    inspect=inspect,
    export=export,
)


class _Terminated(KeyboardInterrupt):
    """The exception raised on SIGTERM, so that a command saves its results as it does on Ctrl-C."""


def run_program(*command: str) -> NoReturn:
    """Configure the process, run `command` with `sys.argv[1:]`, and exit with its status."""
    args = _parse_arguments([*command, *sys.argv[1:]])
    sys.exit(_run_command(args, owns_process=True))


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command `argv` without changing process-wide state, and return its exit status."""
    return _run_command(_parse_arguments(argv), owns_process=False)


def _parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="mmdeform", description="Deformable networks for mmdet.")
    parser.add_argument("--version", action="version", version=f"mmdeform {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        description = command.__doc__
        command.add_arguments(commands.add_parser(name, help=description, description=description))
    if not argv or argv[0] not in _COMMANDS:
        return parser.parse_args(argv)
    # `parse_intermixed_args` allows flags between paths, but does not support subparsers.
    namespace = argparse.Namespace(command=argv[0])
    return commands.choices[argv[0]].parse_intermixed_args(argv[1:], namespace)


def _configure_process() -> None:
    from ..utils.memory import pause_garbage_collection, retain_freed_memory

    # Python prints these warnings for mmdet's docstrings when it compiles mmdet to bytecode.
    warnings.filterwarnings("ignore", category=SyntaxWarning, module=r".*\bmmdet\b")
    with pause_garbage_collection():
        importlib.import_module("mmcv")  # Imported first, for a clear OpenCV import error.
        importlib.import_module("mmdeform.apis")
    gc.freeze()  # Otherwise every full collection traverses all imported objects.
    atexit.register(gc.unfreeze)  # nanobind reports frozen objects as leaks at exit.
    retain_freed_memory()
    main_pid = os.getpid()

    def handle_sigterm(signal_number: int, frame: FrameType | None) -> None:
        if os.getpid() != main_pid:  # A forked worker has no results to save.
            os._exit(128 + signal_number)
        raise _Terminated

    signal.signal(signal.SIGTERM, handle_sigterm)


def _run_command(args: argparse.Namespace, owns_process: bool) -> int:
    try:
        if owns_process:
            _configure_process()
        return _COMMANDS[args.command].run(args)
    except (UserError, OSError) as error:
        if os.environ.get("MMDEFORM_TRACEBACK"):
            raise
        # torch prepends the worker's traceback to the message of a DataLoader worker's error.
        message = str(error).split(f"{type(error).__name__}: ")[-1].strip()
        print(f"error: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print("\nInterrupted.", file=sys.stderr)
        if args.command == "train":
            print("--resume continues from the last checkpoint, if one exists.", file=sys.stderr)
        elif args.command == "ablate":
            print("The same command continues from the last checkpoint.", file=sys.stderr)
        return 128 + (signal.SIGTERM if isinstance(interrupt, _Terminated) else signal.SIGINT)
