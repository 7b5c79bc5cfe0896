"""Show dataset images inside a figure."""

import contextlib
from collections.abc import Iterator, Sequence

from matplotlib.axes import Axes
from PIL import Image

from ...datasets.image_io import read_sample_image
from ...errors import DataError
from ...evaluation.error_analysis import ImageMatches
from ...evaluation.result import EvaluatedMask

_THUMBNAIL_SIZE = 480


def read_images[T: (ImageMatches, EvaluatedMask)](
    entries: Sequence[T],
) -> Iterator[tuple[T, Image.Image]]:
    """Yield (entry, image) for each of `entries`. Skip entries whose image is unreadable.

    In distributed evaluation, an image file may exist only on another node.
    """
    for entry in entries:
        with contextlib.suppress(DataError):
            yield entry, Image.fromarray(read_sample_image(entry.source))


def get_max_aspect_ratio(images: Sequence[Image.Image]) -> float:
    """Return the largest height / width of `images`, capped at 1.5."""
    return min(1.5, max(image.height / image.width for image in images))


def plot_thumbnail(axes: Axes, image: Image.Image, title: str) -> None:
    """Plot a downscaled copy of `image` on `axes`, in the pixel coordinates of `image`."""
    thumbnail = image.copy()
    thumbnail.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    axes.imshow(thumbnail, extent=(0, image.width, image.height, 0))
    axes.autoscale(False)
    axes.set_axis_off()
    axes.set_title(title, size=9)
