"""Convert class and file names to labels that Pillow and matplotlib can render."""

import functools
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.font_manager import get_font

from ..evaluation.formatting import escape_text

FONT_PATH = str(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"))
_MAX_LABEL_LENGTH = 29


def format_label(name: str) -> str:
    """Return `name` escaped, on one line, and shortened to `_MAX_LABEL_LENGTH` characters."""
    label, half = escape_text(" ".join(name.split())), _MAX_LABEL_LENGTH // 2
    label = label if len(label) <= _MAX_LABEL_LENGTH else f"{label[:half]}…{label[-half:]}"
    return f" {label}" if label.startswith("_") else label  # Legends skip labels like "_x".


@functools.lru_cache(maxsize=4096)
def _is_renderable(label: str) -> bool:
    """Return whether all characters of `label` are in the font and are not right-to-left."""
    glyphs = get_font(FONT_PATH).get_charmap()
    return all(ord(c) in glyphs and unicodedata.bidirectional(c) not in ("R", "AL") for c in label)


def format_class_label(name: str, classes: Sequence[str]) -> str:
    """Return the label of class `name`, or "#N" if the font cannot render `name`.

    N is the 1-based index of `name` in `classes`.
    """
    label = format_label(name)
    return label if _is_renderable(label) else f"#{classes.index(name) + 1}"


def format_file_label(path: str) -> str:
    """Return the file name of `path` as a label, in ASCII if the font cannot render the name."""
    label = format_label(Path(path).name)
    return label if _is_renderable(label) else label.encode("ascii", "replace").decode()


def format_class_legend(classes: Sequence[str]) -> str:
    """Return a sentence that maps each "#N" label to its name in `classes`.

    Return "" if the font can render every name.
    """
    entries = [
        f"#{number} is {escape_text(name)}"
        for number, name in enumerate(classes, 1)
        if not _is_renderable(format_label(name))
    ]
    return f"In the images, {', '.join(entries)}." if entries else ""
