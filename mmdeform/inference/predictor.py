"""Run a checkpoint on images."""

import itertools
import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import overload

import cv2
import numpy as np
import torch
from mmdet.registry import MODELS, TRANSFORMS
from mmdet.structures import DetDataSample
from mmengine.dataset import Compose
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DefaultScope
from PIL import Image
from tqdm import tqdm

from ..analysis import ImageView
from ..analysis.offset_ablation import disable_offsets
from ..checkpoints import Checkpoint
from ..checkpoints.config_sanitizer import create_prediction_config
from ..checkpoints.loading import load_all_weights
from ..checkpoints.lookup import find_pretrained_url
from ..config import Task, read_config, wrap_config_errors
from ..config.image_size import MIN_IMAGE_SIZE, get_prediction_scale
from ..config.loader import ConfigSource
from ..config.options import Options
from ..config.overrides import Overrides
from ..config.traversal import (
    ConfigNode,
    exclude_load_transforms,
    find_config_node,
    find_mmdeform_datasets,
    get_prediction_pipeline,
    get_type_name,
)
from ..constants import DEFAULT_SCORE_THRESHOLD
from ..datasets.base import build_image_loader, is_image_loading_transform
from ..datasets.bit_depth import IntensityRange, get_full_range, validate_intensity_options
from ..datasets.image_io import MAX_TILED_PIXELS, decode_pixels, open_image, to_rgb
from ..engine.builders import prepare_model_config
from ..engine.device import resolve_device
from ..errors import DataError, UserError
from ..resolution.resolver import Stage, resolve_config
from ..utils.validation import require_integer
from ..visualization.predictions import draw_prediction
from .tiling import TileMerger, compute_tiles

type ImageSource = str | os.PathLike[str] | np.ndarray | Image.Image

_MIN_TILE_SCORE = 0.01
_MAX_RELATIVE_DOWNSCALE = 3  # Relative to the downscale factor of the training images.


class UnsupportedImageError(UserError, ValueError):
    """The error raised for an image argument with an unsupported type, dtype or shape."""


class Predictor:
    """A callable model that returns a `DetDataSample` for a path, a PIL image or an RGB array.

    Args:
        checkpoint: a path, a URL, or `mmdet::FAMILY/FILE.py` for that config's published weights.
        config: replaces the stored config. Required if mmdeform did not write `checkpoint`.
        size: the longer side of a resized image. The default is the training size.
        bit_depth: the significant bits of 16-bit images. Replaces the stored intensity range.
        tile: the tile size in input pixels. Tiles are predicted separately, and then merged.
        overlap: the minimum overlap of adjacent tiles, as a fraction of `tile`.
        batch_size: the number of images or tiles per forward pass.
    """

    def __init__(
        self,
        checkpoint: str | os.PathLike[str],
        config: ConfigSource | None = None,
        device: str | None = None,
        *,
        size: int | None = None,
        bit_depth: int | None = None,
        tile: int | None = None,
        overlap: float = 0.5,
        batch_size: int = 4,
        cfg_options: Options | None = None,
    ) -> None:
        if not 0 <= overlap <= 0.75:
            raise UserError(f"--overlap must be from 0 to 0.75, got {overlap}")
        validate_intensity_options(bit_depth)
        self.tile = None if tile is None else require_integer("--tile", tile, MIN_IMAGE_SIZE)
        self.overlap, self.batch_size = overlap, require_integer("--batch-size", batch_size)
        self.max_pixels = MAX_TILED_PIXELS if tile else None
        if (name := os.fspath(checkpoint)).startswith("mmdet::"):
            config = name if config is None else config
            _reject_panoptic_model(read_config(config, cfg_options).model)  # Before the download.
            name = find_pretrained_url(read_config(name), Overrides())
        trained = Checkpoint.from_file(name)
        cfg = read_config(
            create_prediction_config(trained) if config is None else config, cfg_options
        )
        _reject_panoptic_model(cfg.model)
        if trained.classes is None:
            raise UserError(f'{trained.name} has no class names in meta["dataset_meta"]')
        self.pipeline = get_prediction_pipeline(cfg)
        if not self.pipeline:
            raise UserError("the config has no test_dataloader.dataset.pipeline")
        if size is not None:
            cfg.override_size = size
        resolved = resolve_config(cfg, Stage.PREDICT, trained, Overrides(cfg_options or {}))
        self.classes, self.task = resolved.classes, Task.from_model_config(cfg.model)
        self.has_stored_threshold = trained.score_threshold is not None
        self.score_threshold = trained.score_threshold or DEFAULT_SCORE_THRESHOLD
        datasets = find_mmdeform_datasets(cfg) or find_mmdeform_datasets(trained.config or {})
        dataset = datasets[-1] if datasets else {}
        self.bit_depth: int | None = bit_depth or dataset.get("bit_depth")
        self.intensity_range: IntensityRange | None = (
            get_full_range(bit_depth) if bit_depth else dataset.get("intensity_range")
        )
        validate_intensity_options(self.bit_depth, self.intensity_range)
        is_assumed = resolved.settings.is_bit_depth_assumed and self.bit_depth == 16
        self.trained_on_16_bits = bool(self.intensity_range or (self.bit_depth and not is_assumed))
        with DefaultScope.overwrite_default_scope("mmdet"), wrap_config_errors(cfg.filename):
            model = MODELS.build(prepare_model_config(cfg, pretrained=False))
            self.model = revert_sync_batchnorm(model)
            loading = next(filter(is_image_loading_transform, self.pipeline), {})
            self._image_loader = build_image_loader(dict(loading, backend_args=None))
            self._pipeline = Compose(list(map(TRANSFORMS.build, self.transforms)))
        load_all_weights(self.model, trained)
        disable_offsets(self.model, cfg.get("no_offsets"))
        self._max_size = max(get_prediction_scale(cfg) or [0])
        self._training_downscale_factor = max(1, resolved.settings.downscale_factor)
        self._has_warned_of_downscaling = self._has_warned_of_intensities = False
        self.model.to(resolve_device(device)).eval()

    @property
    def transforms(self) -> list[ConfigNode]:
        """Return the configs of the test pipeline's transforms, without the `Load*` transforms."""
        return exclude_load_transforms(self.pipeline)

    def read(self, image: ImageSource, min_bit_depth: int = 8) -> np.ndarray:
        """Return `image` as an EXIF-transposed uint8 RGB array of shape [height, width, 3].

        `min_bit_depth` is the minimum bit depth for scaling a 16-bit image. It is ignored if
        `self.intensity_range` is set.
        """
        if isinstance(image, (str, os.PathLike)):
            with open_image(Path(image), self.max_pixels) as opened_image:
                image = decode_pixels(opened_image)
        elif isinstance(image, Image.Image):
            image = decode_pixels(image)
        elif not isinstance(image, np.ndarray):
            raise UnsupportedImageError(
                f"an image must be a path, a PIL image or an array, got {type(image).__name__}"
            )
        elif not _is_image_array(image):
            raise UnsupportedImageError(
                "an image must be uint8 or uint16, with shape [H, W, 3] (RGB) or [H, W]; got "
                f"{image.dtype} {image.shape}"
            )
        if image.dtype != np.uint8:
            self._warn_of_intensities(image)
        return to_rgb(image, max(self.bit_depth or 8, min_bit_depth), self.intensity_range)

    def _warn_of_intensities(self, pixels: np.ndarray) -> None:
        if self._has_warned_of_intensities:
            return
        if not self.trained_on_16_bits:
            message = (
                "The model was trained on 8-bit images, so each 16-bit image or video is scaled by "
                "the number of bits that it uses. To scale all inputs equally, pass --bit-depth."
            )
        else:
            low, high = self.intensity_range or get_full_range(16)
            if low <= (median := np.median(pixels[::4, ::4])) <= high:
                return
            message = (
                f"A 16-bit image has a median of {median:.0f}, outside the intensity range of "
                f"{low} to {high}, so most of its pixels are clipped."
            )
        self._has_warned_of_intensities = True
        logging.getLogger("mmdeform").warning(message)

    def _preprocess_image(self, image: ImageSource) -> dict:
        pixels = self.read(image)
        try:
            return self._pipeline(self._image_loader.convert_rgb(pixels))
        except cv2.error as error:
            height, width = pixels.shape[:2]
            raise DataError(f"a {width}×{height} image is too thin to resize") from error

    @overload
    def __call__(self, image: ImageSource) -> DetDataSample: ...

    @overload
    def __call__(self, image: list[ImageSource]) -> list[DetDataSample]: ...

    def __call__(
        self, image: ImageSource | list[ImageSource]
    ) -> DetDataSample | list[DetDataSample]:
        """Return the predictions for `image`, in pixels of the EXIF-transposed image.

        If `image` is a list, return a list with one result per image.
        """
        if isinstance(image, (list, tuple, Iterator)):
            return list(self.stream(image))
        return next(self.stream([image]))

    def stream(self, images: Iterable[ImageSource]) -> Iterator[DetDataSample]:
        """Yield the predictions for `images` in order, reading `batch_size` images at a time."""
        # An array with fewer than 4 dimensions could be one image, whose rows are not images.
        is_one_array = isinstance(images, np.ndarray) and images.ndim < 4 and images.dtype != object
        if is_one_array or isinstance(images, (str, bytes)) or not isinstance(images, Iterable):
            raise UserError(
                f"stream() requires an iterable of images, got {type(images).__name__}. For one "
                "image, call the predictor; for a stack of grayscale images, pass list(array)"
            )
        if self.tile:
            return (self._predict_tiles(self.read(image)) for image in images)
        return self._predict_batches(images)

    def _predict_batches(self, images: Iterable[ImageSource]) -> Iterator[DetDataSample]:
        for batch in itertools.batched(map(self._preprocess_image, images), self.batch_size):
            indices_by_shape = defaultdict(list)  # Padding to one shape would change the results.
            for index, packed in enumerate(batch):
                indices_by_shape[packed["inputs"].shape].append(index)
                self._warn_of_downscaling(packed["data_samples"].ori_shape)
            results: dict[int, DetDataSample] = {}
            for indices in indices_by_shape.values():
                collated = {key: [batch[index][key] for index in indices] for key in batch[0]}
                with torch.no_grad():
                    results.update(zip(indices, self.model.test_step(collated)))
            yield from (results[index].cpu() for index in range(len(batch)))

    def _predict_tiles(self, image: np.ndarray) -> DetDataSample:
        assert self.tile
        height, width = image.shape[:2]
        tiles = compute_tiles(height, width, self.tile, self.overlap)
        merger = TileMerger(height, width, _MIN_TILE_SCORE)
        results = self._predict_batches(tile.crop_image(image) for tile in tiles)
        for tile in tqdm(tiles, unit="tile", leave=False, delay=2, disable=None):
            merger.add_result(tile, next(results))
        return merger.merge_results()

    def _warn_of_downscaling(self, shape: Sequence[int]) -> None:
        if self._has_warned_of_downscaling or not self._max_size:
            return
        factor = max(shape) / self._max_size
        if factor > _MAX_RELATIVE_DOWNSCALE * self._training_downscale_factor:
            self._has_warned_of_downscaling = True
            tile_size = round(self._max_size * self._training_downscale_factor)
            logging.getLogger("mmdeform").warning(
                f"A {shape[1]}×{shape[0]} image is downscaled by a factor of {factor:.0f}, much "
                "more than the training images, so small objects will be missed. If the image "
                f"shows a wider scene, pass --tile {tile_size}."
            )

    def draw(
        self, image: ImageSource, result: DetDataSample, score_thr: float | None = None
    ) -> Image.Image:
        """Return `image` with the predictions in `result` that score at least `score_thr`.

        `score_thr` defaults to `self.score_threshold`.
        """
        threshold = self.score_threshold if score_thr is None else score_thr
        return draw_prediction(self.read(image), result, self.classes, threshold, self.tile)

    def view(self, image: ImageSource) -> ImageView:
        """Return the receptive fields and sampling points of the model on `image`."""
        return ImageView.from_packed(self.model, self._preprocess_image(image))


def _reject_panoptic_model(model: ConfigNode) -> None:
    """Raise `UserError` if the only output of `model` is `pred_panoptic_seg`."""
    test_cfg = find_config_node(model, "test_cfg")
    if model.get("panoptic_fusion_head") and not test_cfg.get("instance_on"):
        advice = "To predict its objects, pass --cfg-options model.test_cfg.instance_on=True"
        raise UserError(
            f"{get_type_name(model)} predicts only a panoptic segmentation, which is not supported"
            + (f". {advice}" if "instance_on" in test_cfg else "")
        )


def _is_image_array(array: np.ndarray) -> bool:
    has_image_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] == 3)
    return has_image_shape and array.size > 0 and array.dtype.kind == "u" and array.itemsize <= 2
