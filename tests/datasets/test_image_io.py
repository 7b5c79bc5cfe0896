"""Image decoding: pixel formats, EXIF orientations, 16-bit scaling and the pixel limit."""

import io
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from mmdeform.datasets.bit_depth import (
    compute_intensity_range,
    convert_to_uint8,
    get_full_range,
    validate_intensity_options,
)
from mmdeform.datasets.image_io import (
    MAX_PIXELS,
    MAX_TILED_PIXELS,
    decode_pixels,
    open_image,
    read_image,
    to_rgb,
)
from mmdeform.errors import DataError, UserError

GRAY = (np.arange(24, dtype=np.uint8) * 10).reshape(4, 6)
RAMP = np.linspace(0, 255, 6000).astype(np.uint8).reshape(40, 50, 3)


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA", "P", "I;16"])
def test_pixel_format_is_converted_to_8_bit_rgb(mode, tmp_path):
    is_16_bit = mode == "I;16"
    image = (
        Image.fromarray(GRAY * np.uint16(257)) if is_16_bit else Image.fromarray(GRAY).convert(mode)
    )
    image.save(tmp_path / "image.png")
    np.testing.assert_array_equal(read_image(tmp_path / "image.png"), np.dstack([GRAY] * 3))


def write_oriented_image(path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(GRAY).save(path, exif=exif, lossless=True)
    return path


def test_annotated_size_selects_orientation(tmp_path):
    path = write_oriented_image(tmp_path / "photo.png", 6)
    np.testing.assert_array_equal(read_image(path, (6, 4), None)[..., 0], GRAY)
    np.testing.assert_array_equal(read_image(path, (4, 6), None)[..., 0], np.rot90(GRAY, -1))
    with pytest.raises(DataError, match=r"photo\.png: annotated as 5×5, but .* 6×4 stored"):
        read_image(path, (5, 5), None)


def test_ambiguous_orientation_requires_exif_option(tmp_path):
    path = write_oriented_image(tmp_path / "photo.png", 3)
    with pytest.raises(DataError, match=r"photo\.png.*--exif stored or --exif upright"):
        read_image(path, (6, 4), None)


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("suffix", [".png", ".tif", ".webp"])
def test_orientation_matches_pillow(orientation, suffix, tmp_path):
    path = write_oriented_image(tmp_path / f"photo{suffix}", orientation)
    reference_image = Image.open(write_oriented_image(tmp_path / "reference.png", orientation))
    np.testing.assert_array_equal(read_image(path, (6, 4), "stored")[..., 0], GRAY)
    np.testing.assert_array_equal(
        read_image(path)[..., 0], ImageOps.exif_transpose(reference_image)
    )


def test_truncated_jpeg_error_names_file(tmp_path):
    path = tmp_path / "truncated.jpg"
    Image.effect_noise((64, 64), 50).save(path)
    path.write_bytes(path.read_bytes()[:-400])
    with pytest.raises(DataError, match=r"truncated\.jpg: cannot read the image"):
        read_image(path)


def test_pixel_limit_is_checked_from_header(tmp_path):
    (tmp_path / "large.pgm").write_bytes(b"P5 9000 9000 255\n")
    with pytest.raises(
        DataError, match=f"large.pgm: .* exceeds the limit of {MAX_PIXELS:,} pixels"
    ):
        read_image(tmp_path / "large.pgm")


def test_raised_pixel_limit_does_not_affect_other_threads(tmp_path):
    (path := tmp_path / "large.pgm").write_bytes(b"P5 20000 20000 255\n")
    with ThreadPoolExecutor(1) as executor:
        executor.submit(int).result()  # Starts the thread, which may otherwise inherit the context.
        with open_image(path, MAX_TILED_PIXELS) as image:
            assert image.size == (20000, 20000)
            error = executor.submit(Image.open, path).exception()
    assert isinstance(error, Image.DecompressionBombError)


@pytest.mark.parametrize("bit_depth", [8, 10, 11, 12, 14, 16])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("is_color", [False, True])
def test_image_without_range_is_scaled_by_its_bit_depth(bit_depth, suffix, is_color, tmp_path):
    expected = RAMP.copy() if is_color else RAMP[..., :1].repeat(3, 2)
    pixels = expected.astype(np.uint16) << (bit_depth - 8)
    pixels[0, 0], expected[0, 0] = 65535, 255  # A hot pixel.
    path = tmp_path / f"image{suffix}"
    cv2.imwrite(str(path), pixels[..., ::-1] if is_color else pixels[..., 0])
    np.testing.assert_array_equal(read_image(path), expected)


def test_stored_bit_depth_is_lower_bound():
    np.testing.assert_array_equal(convert_to_uint8(GRAY * np.uint16(4), 12), GRAY // 4)
    np.testing.assert_array_equal(convert_to_uint8(GRAY * np.uint16(256), 12), GRAY)


@pytest.mark.parametrize("intensity_range", [(7700, 7827), (3, 65534), get_full_range(12)])
def test_scaling_matches_integer_arithmetic(intensity_range):
    (low, high), values = intensity_range, np.arange(65536)
    expected = ((values - low) * 256 // (high - low + 1)).clip(0, 255)
    actual = convert_to_uint8(values.astype(np.uint16), intensity_range=intensity_range)
    np.testing.assert_array_equal(actual, expected)


def test_intensity_range_covers_all_images_and_excludes_outliers():
    cold, warm = (offset + RAMP.astype(np.uint16) // 2 for offset in (7700, 7900))
    cold[0, 0], warm[0, 0] = 65535, 0
    assert compute_intensity_range([cold, np.zeros_like(cold), warm]) == (7700, 8027)
    assert compute_intensity_range([]) is None


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("is_color", [False, True])
def test_path_pil_image_and_array_are_scaled_identically(suffix, is_color, tmp_path):
    pixels = 7700 + (RAMP if is_color else RAMP[..., 0]).astype(np.uint16)
    cv2.imwrite(
        str(path := tmp_path / f"thermal{suffix}"), pixels[..., ::-1] if is_color else pixels
    )
    scaling = dict(intensity_range=(7700, 7955))
    expected = RAMP if is_color else RAMP[..., :1].repeat(3, 2)
    np.testing.assert_array_equal(read_image(path, **scaling), expected)
    np.testing.assert_array_equal(to_rgb(pixels, **scaling), expected)
    for image in (Image.open(path), Image.open(io.BytesIO(path.read_bytes()))):
        np.testing.assert_array_equal(to_rgb(decode_pixels(image), **scaling), expected)
    (loaded_image := Image.open(path)).load()
    np.testing.assert_array_equal(to_rgb(decode_pixels(loaded_image), **scaling), expected)


@pytest.mark.parametrize(
    ("bit_depth", "intensity_range"), [(17, None), (None, (9, 9)), (None, "ab")]
)
def test_invalid_intensity_option_is_rejected(bit_depth, intensity_range):
    with pytest.raises(UserError, match="must be"):
        validate_intensity_options(bit_depth, intensity_range)
