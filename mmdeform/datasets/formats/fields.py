"""Parsers for the annotation fields that several formats share."""

import contextlib
import math
from collections.abc import Iterator, Mapping

from ...errors import DataError
from ..annotations import Annotations
from ..classes import normalize_class_name
from ..image_io import Size
from ..instance_masks import Box
from ..instances import IgnoreMode

# The exceptions that parsing a malformed entry raises.
ENTRY_ERRORS = KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError
_TRUE_VALUES, _FALSE_VALUES = ("1", "1.0", "true"), ("0", "0.0", "false", "", "unspecified")
_IGNORE_FLAGS = {
    **dict.fromkeys(("iscrowd", "is_crowd", "crowd"), IgnoreMode.BOX),
    **dict.fromkeys(("ignore", "ignored", "difficult"), IgnoreMode.BOX_AND_PIXELS),
}


def format_entry_error(error: Exception) -> str:
    """Return the message for `error`, an instance of a type in `ENTRY_ERRORS`."""
    return f"missing {error}" if isinstance(error, KeyError) else str(error)


@contextlib.contextmanager
def record_errors(annotations: Annotations, location: object) -> Iterator[None]:
    """Catch a parsing error in the block, and add it to `annotations` with its `location`."""
    try:
        yield
    except DataError as error:  # The message already contains the file path.
        annotations.add_error(str(error))
    except ENTRY_ERRORS as error:
        annotations.add_error(f"{location}: {format_entry_error(error)}")


def parse_class_name(key: str, value: object) -> str:
    """Return `value` as a normalized class name. Raise `KeyError(key)` if `value` is blank."""
    if isinstance(value, (list, dict)):
        raise TypeError(f"{key} must be a string, got a {type(value).__name__}")
    if value is None or not (name := normalize_class_name(str(value))):
        raise KeyError(key)
    return name


def parse_size(width: str | float | None, height: str | float | None) -> Size | None:
    """Return (`width`, `height`) as integers, or None if either is missing or not positive."""
    size = round(float(width or 0)), round(float(height or 0))
    if max(size) >= 1 << 31:
        raise ValueError(f"image size must be below 2**31, got width={width}, height={height}")
    return size if min(size) > 0 else None


def parse_flag(key: str, value: object) -> bool:
    """Return `value`, the content of the field `key`, as a boolean. None gives False."""
    text = str(value or 0).strip().lower()
    if text not in _TRUE_VALUES + _FALSE_VALUES:
        raise ValueError(f"{key} must be 0 or 1, got {value!r}")
    return text in _TRUE_VALUES


def parse_ignore_mode(attributes: Mapping[str, object]) -> IgnoreMode:
    """Return the `IgnoreMode` for a shape's user-defined `attributes`, such as `difficult`."""
    names = [key.lower() for key, value in attributes.items() if str(value).lower() in _TRUE_VALUES]
    return max(
        (_IGNORE_FLAGS.get(name, IgnoreMode.NONE) for name in names), default=IgnoreMode.NONE
    )


def compute_rotated_bounds(box: Box, degrees: float) -> Box:
    """Return the axis-aligned bounds of `box` after a rotation by `degrees` about its center."""
    if not degrees:
        return box
    x, y, width, height = box
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    new_width, new_height = width * cos + height * sin, width * sin + height * cos
    return x + (width - new_width) / 2, y + (height - new_height) / 2, new_width, new_height
