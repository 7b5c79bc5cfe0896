"""Image decoding to 8-bit RGB, in the orientation that the annotations refer to."""

import contextlib
import io
import os
import re
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from mmcv.transforms import LoadImageFromFile
from PIL import ExifTags, Image, TiffImagePlugin, UnidentifiedImageError

from ..errors import DataError, UserError
from .bit_depth import IntensityRange, convert_to_uint8

MAX_PIXELS = 80_000_000
MAX_TILED_PIXELS = 500_000_000
# A value of `exif`: use the upright orientation, unless only the stored size equals the annotation.
PREFER_UPRIGHT = "prefer_upright"
Size = tuple[int, int]  # (width, height)

_PIXELS_PER_STRIP = 1 << 22
# EXIF orientation: (counterclockwise quarter rotations, whether a horizontal flip follows).
_ROTATIONS = {2: (0, 1), 3: (2, 0), 4: (2, 1), 5: (3, 1), 6: (3, 0), 7: (1, 1), 8: (1, 0)}
_INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # Every other orientation is its own inverse.
_SUPPORTED_BACKENDS = ("imdecode_backend", "pillow"), ("imdecode_backend", "cv2")

_max_pixels: ContextVar[int | None] = ContextVar("max_pixels", default=None)
_check_pillow_limit = Image._decompression_bomb_check


def _check_pixel_limit(size: Size, **kwargs: bool) -> None:
    """Check `size` against the limit that `open_image` set, or by default Pillow's limit."""
    max_pixels = _max_pixels.get()
    if max_pixels is None:
        _check_pillow_limit(size, **kwargs)
    elif size[0] * size[1] > max_pixels:
        hint = f" ({MAX_TILED_PIXELS:,} with `predict --tile`)" * (max_pixels < MAX_TILED_PIXELS)
        raise ValueError(f"{size[0]}×{size[1]} exceeds the limit of {max_pixels:,} pixels{hint}")


# Pillow's only public setting, `MAX_IMAGE_PIXELS`, would change the limit of all threads.
Image._decompression_bomb_check = _check_pixel_limit


@contextlib.contextmanager
def open_image(
    path: str | Path, max_pixels: int | None = None, content: bytes | None = None
) -> Iterator[Image.Image]:
    """Yield the undecoded image at `path`, or in the bytes `content` if `content` is not None.

    A failure inside the block is raised as a `DataError` that names `path`.
    """
    token = _max_pixels.set(max_pixels or MAX_PIXELS)
    try:
        # Given a file name, Pillow memory-maps an uncompressed TIFF, and corrupts it if rotated.
        with open(path, "rb") if content is None else io.BytesIO(content) as file:
            image = Image.open(file)
            image.filename = str(path)
            yield image
    except UnidentifiedImageError:
        raise DataError(f"{path}: cannot read the image: unknown format") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise DataError(f"{path}: cannot read the image: {error}") from None
    finally:
        _max_pixels.reset(token)


def _get_orientation(image: Image.Image) -> int:
    # The PNG override of `getexif` decodes the image, to look for a tag after the pixel data.
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    return orientation if orientation in _ROTATIONS else 1


def _get_stored_size(image: Image.Image) -> Size:
    if isinstance(image, TiffImagePlugin.TiffImageFile):  # Its `size` may be EXIF-transposed.
        return image.tag_v2[TiffImagePlugin.IMAGEWIDTH], image.tag_v2[TiffImagePlugin.IMAGELENGTH]
    return image.size


def _apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    rotation_count, is_flipped = _ROTATIONS.get(orientation, (0, 0))
    pixels = np.rot90(pixels, rotation_count)
    return pixels[:, ::-1] if is_flipped else pixels


def resolve_orientation(
    image: Image.Image, annotated_size: Size | None, exif: str | None
) -> tuple[bool, Size]:
    """Return whether to apply the EXIF orientation of `image`, and the resulting size.

    Some tools annotate the stored pixels, and other tools annotate the upright (EXIF-transposed)
    image. The orientation whose size equals `annotated_size` is selected. If both sizes match,
    `exif` must specify the orientation.
    """
    orientation, stored_size = _get_orientation(image), _get_stored_size(image)
    sizes = {"stored": stored_size}
    if orientation > 1:
        sizes["upright"] = stored_size[::-1] if orientation > 4 else stored_size
        sizes = {exif: sizes[exif]} if exif in sizes else sizes
    matches = [name for name, size in sizes.items() if annotated_size in (None, size)]
    path = getattr(image, "filename", "")
    if annotated_size and not matches:
        actual = " or ".join(f"{size[0]}×{size[1]} {name}" for name, size in sizes.items())
        width, height = annotated_size
        raise DataError(f"{path}: annotated as {width}×{height}, but the image is {actual}")
    if len(matches) > 1 and exif != PREFER_UPRIGHT:
        raise DataError(
            f"{path}: has EXIF orientation {orientation}, and the annotated size matches both the "
            "stored and the upright image. Pass --exif stored or --exif upright"
        )
    return matches[-1] == "upright", sizes[matches[-1]]


def read_image_size(
    path: str | Path, annotated_size: Size | None = None, exif: str | None = "upright"
) -> Size:
    """Return the size of the image that `read_image` returns. Read only the header of `path`."""
    with open_image(path) as image:
        return resolve_orientation(image, annotated_size, exif)[1]


def _is_16_bit_color(image: Image.Image) -> bool:
    """Return whether the undecoded `image` has 16-bit channels, which Pillow truncates to 8."""
    tiles = getattr(image, "tile", None) or []
    return any(re.search(r"(RGB[AaX]?|LA);16[BLN]", str(tile[3])) for tile in tiles)


def is_16_bit(image: Image.Image) -> bool:
    """Return whether the undecoded `image` has more than 8 bits per channel."""
    return image.mode.startswith("I") or _is_16_bit_color(image)


def decode_pixels(image: Image.Image, upright: bool = True) -> np.ndarray:
    """Return the pixels of `image` as [H, W, 3] RGB. If `upright`, apply the EXIF orientation.

    A 16-bit image keeps its 16-bit values, and has the shape [H, W] if it is grayscale.
    """
    orientation, file = _get_orientation(image), getattr(image, "fp", None)
    was_decoded = not getattr(image, "tile", None)
    if image.mode == "F":
        raise ValueError("floating-point pixels are not supported; expected 8 or 16 bits")
    if file and _is_16_bit_color(image):
        file.seek(0)
        flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
        bgr_pixels = cv2.imdecode(np.frombuffer(file.read(), np.uint8), flags)
        if bgr_pixels is None:
            raise ValueError("the file is corrupt")
        pixels = bgr_pixels[..., ::-1]
    else:
        pixels = np.asarray(image) if image.mode.startswith("I") else _convert_in_strips(image)
    if image.format == "TIFF":  # Both decoders have already applied the orientation.
        orientation = 1 if upright else _INVERSE_ORIENTATIONS.get(orientation, orientation)
    elif not upright:
        orientation = 1
    pixels = _apply_orientation(pixels, orientation)
    return _restore_low_bytes(image, pixels) if was_decoded else pixels


def _restore_low_bytes(image: Image.Image, pixels: np.ndarray) -> np.ndarray:
    """Return the 16-bit pixels of the file of `image` if Pillow truncated them to `pixels`.

    Otherwise, return `pixels` unchanged.
    """
    path = getattr(image, "filename", "")
    if image.format not in ("PNG", "TIFF") or not os.path.isfile(path):
        return pixels
    with contextlib.suppress(DataError), open_image(path, MAX_TILED_PIXELS) as original:
        if _is_16_bit_color(original):
            original_pixels = decode_pixels(original)
            return original_pixels if np.array_equal(original_pixels >> 8, pixels) else pixels
    return pixels


def _convert_in_strips(image: Image.Image) -> np.ndarray:
    """Return `image` as [H, W, 3] uint8 RGB. Convert it in chunks of rows to limit memory use."""
    image.load()  # This may swap the width and the height of a TIFF.
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    row_count = max(1, _PIXELS_PER_STRIP // image.width)
    for top in range(0, image.height, row_count):
        strip = image.crop((0, top, image.width, min(top + row_count, image.height)))
        pixels[top : top + row_count] = np.asarray(strip.convert("RGB"))
    return pixels


def to_rgb(
    pixels: np.ndarray, bit_depth: int | None = None, intensity_range: IntensityRange | None = None
) -> np.ndarray:
    """Return `pixels` as [H, W, 3] uint8. See `convert_to_uint8` for the other parameters."""
    if pixels.dtype != np.uint8:
        pixels = convert_to_uint8(pixels, bit_depth, intensity_range)
    return np.ascontiguousarray(pixels) if pixels.ndim == 3 else np.dstack([pixels] * 3)


def read_image(
    path: str | Path,
    annotated_size: Size | None = None,
    exif: str | None = "upright",
    bit_depth: int | None = None,
    intensity_range: IntensityRange | None = None,
    max_pixels: int | None = None,
) -> np.ndarray:
    """Return the image at `path` as [H, W, 3] uint8 RGB, oriented by `resolve_orientation`."""
    with open_image(path, max_pixels) as image:
        upright = resolve_orientation(image, annotated_size, exif)[0]
        return to_rgb(decode_pixels(image, upright), bit_depth, intensity_range)


def get_image_source(sample: Mapping[str, Any]) -> dict[str, Any]:
    """Return the items of `sample` that `read_sample_image` requires."""
    keys = "img_path", "stated_size", "exif", "bit_depth", "intensity_range"
    return {key: sample[key] for key in keys if key in sample}


def read_sample_image(sample: Mapping[str, Any]) -> np.ndarray:
    """Return the RGB image of `sample`, a dataset's data info or a data sample's metainfo."""
    return read_image(
        sample["img_path"],
        sample.get("stated_size"),
        sample.get("exif", "upright"),
        sample.get("bit_depth"),
        sample.get("intensity_range"),
    )


class LoadCheckedImage(LoadImageFromFile):
    """An image loading transform that rejects truncated files and rescales 16-bit images."""

    def __init__(
        self, to_float32: bool = False, color_type: str = "color", **kwargs: object
    ) -> None:
        if color_type not in ("color", "grayscale"):
            raise UserError(
                f"LoadImageFromFile: color_type={color_type!r} is not supported. Expected 'color' "
                "or 'grayscale'; the dataset's `exif` option sets the orientation"
            )
        for name, value in kwargs.items():
            if value and name != "_scope_" and (name, value) not in _SUPPORTED_BACKENDS:
                raise UserError(
                    f"LoadImageFromFile: {name}={value!r} is not supported. mmdeform's datasets "
                    "read local files with Pillow"
                )
        super().__init__(to_float32, color_type)

    def transform(self, results: dict) -> dict:
        return results | self.convert_rgb(read_sample_image(results))

    def convert_rgb(self, image: np.ndarray) -> dict[str, object]:
        """Return the pipeline keys (`img`, `img_shape`, ...) of the RGB `image`."""
        conversion = cv2.COLOR_RGB2BGR if self.color_type == "color" else cv2.COLOR_RGB2GRAY
        pixels, shape = cv2.cvtColor(image, conversion), image.shape[:2]
        if self.to_float32:
            pixels = pixels.astype(np.float32)
        return dict(img=pixels, img_shape=shape, ori_shape=shape, height=shape[0], width=shape[1])
