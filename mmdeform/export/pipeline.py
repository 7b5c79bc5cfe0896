"""Read the resizing and padding of a test pipeline, and reject all other transforms."""

from typing import NamedTuple

import numpy as np

from ..config.traversal import ConfigNode, exclude_load_transforms, get_type_name
from ..errors import UserError

_SUPPORTED_PIPELINES = ["Resize", "PackDetInputs"], ["Resize", "Pad", "PackDetInputs"]
_SUPPORTED_OPTIONS = dict(
    Resize={"scale", "keep_ratio", "clip_object_border"}, Pad={"size", "size_divisor", "pad_val"}
)
_DEFAULT_VALUES = dict(
    backend="cv2", interpolation="bilinear", padding_mode="constant", pad_to_square=False
)


class ImageGeometry(NamedTuple):
    """The arguments of `Resize` and `Pad`. `scale` and `pad_size` are (width, height)."""

    scale: tuple[int, int]
    keep_ratio: bool = True
    pad_size: tuple[int, int] = (0, 0)
    pad_divisor: int = 1
    pad_color: tuple[float, ...] = (0, 0, 0)  # BGR.

    @property
    def has_constant_size(self) -> bool:
        """Return whether all images have the same size after the pipeline."""
        return not self.keep_ratio or min(self.pad_size) >= max(self.scale)


def parse_pipeline(pipeline: list[ConfigNode]) -> ImageGeometry:
    """Return the geometry of `pipeline`. Raise `UserError` for an unsupported transform."""
    for transform in pipeline:
        if (color_type := transform.get("color_type", "color")) != "color":
            raise UserError(f"ONNX export requires color_type='color', got {color_type!r}")
    transforms = exclude_load_transforms(pipeline)
    if (type_names := list(map(get_type_name, transforms))) not in _SUPPORTED_PIPELINES:
        raise UserError(
            "ONNX export requires a test pipeline of Resize, an optional Pad, and PackDetInputs, "
            f"got {', '.join(type_names)}"
        )
    for type_name, transform in zip(type_names, transforms[:-1]):
        for name in sorted(set(transform) - {"type", "_scope_"} - _SUPPORTED_OPTIONS[type_name]):
            if (value := transform[name]) != _DEFAULT_VALUES.get(name):
                raise UserError(f"ONNX export does not support {type_name}({name}={value!r})")
    resize, pad = transforms[0], transforms[1] if "Pad" in type_names else {}
    pad_value = pad.get("pad_val", 0)
    pad_color = pad_value.get("img", 0) if isinstance(pad_value, dict) else pad_value
    return ImageGeometry(
        tuple(np.broadcast_to(resize["scale"], 2).tolist()),
        resize.get("keep_ratio", False),
        pad.get("size") or (0, 0),
        pad.get("size_divisor") or 1,
        tuple(np.broadcast_to(pad_color, 3).tolist()),
    )
