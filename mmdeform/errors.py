"""Errors that the user can fix. The commands print them without a traceback."""

from typing import Self

_MAX_LISTED_ERRORS = 40


class UserError(Exception):
    """An error caused by invalid input. The message states the cause and any known fix."""


class InstallError(UserError, ImportError):
    """An error raised if a required package is missing or incorrectly installed."""


class DataError(UserError):
    """An error in a dataset, image or video. The message names the file and the entry."""

    @classmethod
    def from_messages(cls, messages: list[str]) -> Self:
        """Return one error that lists the first 40 validation `messages`."""
        lines = [f"the dataset has {len(messages)} error(s):", *messages[:_MAX_LISTED_ERRORS]]
        if (omitted_count := len(messages) - _MAX_LISTED_ERRORS) > 0:
            lines.append(f"... and {omitted_count} more; `mmdeform check` lists all errors")
        return cls("\n  ".join(lines))
