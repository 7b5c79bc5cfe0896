"""Create and render matplotlib figures in one style, without pyplot."""

import contextlib
import io
import math
import warnings
from collections.abc import Iterator

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image


@contextlib.contextmanager
def use_plot_style() -> Iterator[None]:
    """Apply the project's matplotlib rcParams, as a context manager or as a decorator."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rc("font", size=9)
        matplotlib.rc("axes", titlesize=10)
        matplotlib.rc("axes.spines", top=False, right=False)
        matplotlib.rc("legend", frameon=False)
        matplotlib.rc("text", parse_math=False, usetex=False)  # Names may contain dollar signs.
        matplotlib.rc("svg", fonttype="none", hashsalt="mmdeform")  # Browsers have more fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing|.*currently does not support")
        yield


def create_subplots(
    count: int, column_count: int, width: float, height: float
) -> tuple[Figure, list[Axes]]:
    """Return a figure with `count` axes in row-major order, each `width` by `height` inches."""
    row_count = math.ceil(count / column_count)
    figure = Figure((column_count * width, row_count * height), dpi=130, layout="constrained")
    grid = figure.add_gridspec(row_count, column_count)
    return figure, [figure.add_subplot(grid[index]) for index in range(count)]


@use_plot_style()
def encode_svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata=dict(Date=None))
    return buffer.getvalue()


@use_plot_style()
def rasterize_figure(figure: Figure) -> Image.Image:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
