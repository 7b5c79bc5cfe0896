"""Random training augmentations that do not increase the image size."""

import math

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.datasets.transforms import RandomCrop, Resize
from mmdet.registry import TRANSFORMS


def _sample_factor(max_factor: float) -> float:
    """Return a log-uniform random factor from `1 / max_factor` to `max_factor`."""
    return max_factor ** np.random.uniform(-1, 1)


@TRANSFORMS.register_module()
class ScaleJitter(BaseTransform):
    """A transform that randomly resizes an image, and crops the result to the input size.

    `zoom` is the maximum scale factor. `stretch` is the maximum factor by which the width is
    multiplied and the height is divided. Insert the transform after `Resize`.
    """

    def __init__(self, zoom: float = 1.25, stretch: float = 1.15) -> None:
        self.zoom, self.stretch = zoom, stretch

    def transform(self, results: dict) -> dict:
        height, width = results["img"].shape[:2]
        zoom = _sample_factor(self.zoom)
        stretch = _sample_factor(self.stretch)
        size = max(1, round(width * zoom * stretch)), max(1, round(height * zoom / stretch))
        results = Resize(scale=size)(results)
        return RandomCrop((width, height), allow_negative_crop=True)(results)


@TRANSFORMS.register_module()
class BrightnessJitter(BaseTransform):
    """A transform that randomly changes the contrast and the brightness of an image.

    `contrast` is the maximum contrast factor, and `brightness` is the maximum shift in gray levels.
    Hue is unchanged, because hue distinguishes the classes of some datasets.
    """

    def __init__(self, contrast: float = 1.2, brightness: float = 16) -> None:
        self.contrast, self.brightness = contrast, brightness

    def transform(self, results: dict) -> dict:
        contrast = _sample_factor(self.contrast)
        shift = 128 * (1 - contrast) + np.random.uniform(-1, 1) * self.brightness
        image = results["img"]
        return dict(results, img=cv2.addWeighted(image, contrast, image, 0, shift))


@TRANSFORMS.register_module()
class SideBySide(BaseTransform):
    """A transform that duplicates the object of a single-object image, with probability `prob`.

    A detector trained only on single-object images predicts one box for two adjacent objects. The
    copy is downscaled by a factor of up to `shrink`, randomly flipped, and pasted to the right of
    the object. Insert the transform after `Resize`.
    """

    def __init__(self, prob: float = 0.3, shrink: float = 1.6) -> None:
        self.prob, self.shrink = prob, shrink

    def transform(self, results: dict) -> dict:
        has_masks = "gt_masks" in results or "gt_seg_map" in results
        if has_masks or len(results["gt_bboxes"]) != 1 or np.random.rand() >= self.prob:
            return results
        image, box = results["img"], results["gt_bboxes"]
        height, width = image.shape[:2]
        x1, y1, x2, y2 = box.tensor[0].tolist()
        seam_x = min(max(1, math.ceil(x2)), width)
        source = image
        if np.random.rand() < 0.5:
            source, x1, x2 = cv2.flip(image, 1), width - x2, width - x1
        scale = self.shrink ** -np.random.rand()
        top = np.random.rand() * (1 - scale) * height
        affine_matrix = np.array([[scale, 0, -scale * x1], [0, scale, top]])
        size = max(1, round(scale * (width - x1))), height
        copied_image = cv2.warpAffine(source, affine_matrix, size, borderMode=cv2.BORDER_REPLICATE)
        copied_box = [seam_x, top + scale * y1, seam_x + scale * (x2 - x1), top + scale * y2]
        results["img"] = np.hstack([image[:, :seam_x], copied_image])
        results["img_shape"] = results["img"].shape[:2]
        results["gt_bboxes"] = box.cat([box, type(box)([copied_box], dtype=box.dtype)])
        for key in ("gt_bboxes_labels", "gt_ignore_flags"):
            results[key] = results[key].repeat(2)
        max_size = max(height, width)
        if results["img"].shape[1] <= max_size:
            return results
        return Resize(scale=(max_size, max_size), keep_ratio=True)(results)
