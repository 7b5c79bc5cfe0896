"""Select the log records that the console shows. The log file receives every record."""

import contextlib
import inspect
import io
import logging
import sys
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from mmengine.logging import MMLogger
from tqdm import tqdm

from ..datasets.text_files import escape_surrogates

# Values for the `extra` argument of a logging call.
LOG_FILE_ONLY = {"log_file_only": True}
PROGRESS = {"is_progress": True}  # On a terminal, the progress bar replaces these records.

# Upstream code passes no `extra`, so its records are selected by the function that logs them.
_LOG_FILE_ONLY_CALLERS = (
    "mmcv.ops.",
    "mmdeform.compat.mmengine_training.add_params",
    "mmengine.fileio.",
    "mmengine.hooks.checkpoint_hook._save_best_checkpoint",
    "mmengine.hooks.logger_hook.after_test_epoch",
    "mmengine.hooks.logger_hook.after_val_epoch",
    "mmengine.optim.optimizer.default_constructor.",
    "mmengine.runner.runner.__init__",
    "mmengine.runner.runner._log_env",
    "mmengine.runner.runner.wrap_model",
)
_PROGRESS_CALLERS = "mmengine.hooks.logger_hook.", "mmengine.hooks.checkpoint_hook.after_"
_UPSTREAM_PACKAGES = {"mmcv", "mmdet", "mmengine", "torch", "torchvision", "pycocotools", "numba"}


class _ProgressBarStream(io.TextIOBase):
    """A text stream that writes to `stream` above the progress bar."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        tqdm.write(text, self.stream, end="")
        return len(text)

    def flush(self) -> None:
        self.stream.flush()


def _get_console_handlers(logger: MMLogger) -> list:
    return [handler for handler in logger.handlers if not isinstance(handler, logging.FileHandler)]


def _get_logging_caller() -> str:
    """Return the caller of the current logging call, as "module.function".

    The stack is inspected because a log record names only mmengine's `print_log`.
    """
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    names = (f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}" for frame in frames)
    return next(n for n in names if not n.startswith(("logging.", "mmengine.logging.", __name__)))


def _escape_message(record: logging.LogRecord) -> bool:
    """Escape the lone surrogates in `record.msg`, which log streams cannot encode."""
    record.msg = escape_surrogates(str(record.msg))
    return True


def configure_console(logger: MMLogger) -> None:
    """Add filters to the console handlers of `logger`, and format them for a terminal or pipe."""
    is_terminal = sys.stdout.isatty()

    def should_show_record(record: logging.LogRecord) -> bool:
        caller = _get_logging_caller()
        if hasattr(record, "log_file_only") or caller.startswith(_LOG_FILE_ONLY_CALLERS):
            return False
        is_progress = hasattr(record, "is_progress") or caller.startswith(_PROGRESS_CALLERS)
        return not (is_terminal and is_progress and record.levelno <= logging.INFO)

    logger.addFilter(_escape_message)
    for handler in _get_console_handlers(logger):
        handler.addFilter(should_show_record)
        handler.handleError = lambda record: None  # A reader such as `head` may close the pipe.
        if is_terminal:
            handler.setStream(_ProgressBarStream(handler.stream))
        else:  # mmengine writes color codes to any stream.
            handler.setFormatter(type(handler.formatter)(color=False, datefmt="%m/%d %H:%M:%S"))


@contextlib.contextmanager
def redirect_to_log_file(logger: MMLogger) -> Iterator[None]:
    """Within the block, send standard output and records below WARNING only to the log file."""

    def is_warning(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING

    with contextlib.ExitStack() as stack:
        for handler in _get_console_handlers(logger):
            handler.addFilter(is_warning)
            stack.callback(handler.removeFilter, is_warning)
        with contextlib.redirect_stdout(io.StringIO()) as output:
            yield
        if output.getvalue():
            logger.info(output.getvalue())


@contextlib.contextmanager
def log_upstream_warnings(logger: MMLogger) -> Iterator[None]:
    """Within the block, write each warning from a dependency once to `logger`'s log file only."""
    show_warning, logged_locations = warnings.showwarning, set()

    def log_warning(message: Warning, category: type, file: str, line: int, *args: Any) -> None:
        if _UPSTREAM_PACKAGES.isdisjoint(Path(file).parts):
            show_warning(message, category, file, line, *args)
        elif (file, line) not in logged_locations:
            logged_locations.add((file, line))
            logger.info(f"{file}:{line}: {category.__name__}: {message}", extra=LOG_FILE_ONLY)

    warnings.showwarning = log_warning  # type: ignore[assignment]
    try:
        yield
    finally:
        warnings.showwarning = show_warning
