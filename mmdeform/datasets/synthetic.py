"""The demo dataset: deformed shapes on a cluttered background, in COCO format with masks."""

import json
from pathlib import Path

import cv2
import numpy as np
import pycocotools.mask

from ..utils.atomic_write import write_atomically
from ..utils.output_files import iterate_numbered_directories
from .split_names import SPLITS

DEMO = "demo"  # The value of `ann_file` or `--data` that selects this dataset.
CLASSES = ("ring", "star", "cross")
IMAGE_SIZE = 128
_MARKER_NAME = ".generated-shapes"
IMAGE_COUNTS = dict(train=1200, val=100)


def _create_contours(name: str) -> list[np.ndarray]:
    """Return the densely sampled contours of class `name`, each of shape [points, 2]."""
    if name == "ring":
        angle = np.linspace(0, 2 * np.pi, 48, endpoint=False)
        return [radius * np.stack([np.cos(angle), np.sin(angle)], 1) for radius in (1, 0.55)]
    if name == "star":
        corners = np.exp(2j * np.pi * np.arange(10) / 10) * np.tile([1, 0.45], 5)
    else:
        arm = np.array([0.3 - 0.3j, 1 - 0.3j, 1 + 0.3j])
        corners = np.concatenate([arm * 1j**quadrant for quadrant in range(4)])
    edges = np.linspace(corners, np.roll(corners, -1), 6, endpoint=False).T.ravel()
    return [np.stack([edges.real, edges.imag], 1)]


def _create_rotation_matrix(angle: float) -> np.ndarray:
    return np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])


def _generate_mask(name: str, rng: np.random.Generator) -> np.ndarray:
    inner_rotation, outer_rotation = (
        _create_rotation_matrix(angle) for angle in rng.uniform(0, 2 * np.pi, 2)
    )
    radius, stretch = np.exp(rng.uniform(np.log(11), np.log(36))), rng.uniform(1, 1.45)
    bend = rng.uniform(-0.35, 0.35)
    curves = []
    for points in _create_contours(name):
        points = points @ inner_rotation * [stretch, 1 / stretch]
        points[:, 1] += bend * points[:, 0] ** 2
        curves.append(radius * points @ outer_rotation)
    low, high = curves[0].min(0), curves[0].max(0)
    center = rng.uniform(-low, np.maximum(IMAGE_SIZE - 1 - high, -low))
    mask = np.zeros((IMAGE_SIZE, IMAGE_SIZE), np.uint8)
    return cv2.fillPoly(mask, [np.round(curve + center).astype(np.int32) for curve in curves], 1)


def generate_scene(rng: np.random.Generator) -> tuple[np.ndarray, list[tuple[int, np.ndarray]]]:
    """Return an image, and each shape's label and mask. Color is independent of the label."""
    image = cv2.resize(
        rng.uniform(0, 110, (4, 4, 3)), (IMAGE_SIZE, IMAGE_SIZE), interpolation=cv2.INTER_CUBIC
    )
    for start, end in rng.integers(0, IMAGE_SIZE, (4, 2, 2)).tolist():
        cv2.line(image, start, end, rng.uniform(40, 200, 3).tolist())
    shapes: list[tuple[int, np.ndarray]] = []
    occupied = np.zeros((IMAGE_SIZE, IMAGE_SIZE), bool)
    for label in rng.integers(0, len(CLASSES), 7).tolist():
        mask = _generate_mask(CLASSES[label], rng)
        x, y, width, height = cv2.boundingRect(mask)
        if occupied[y : y + height, x : x + width].mean() < 0.1 and not occupied[mask > 0].any():
            occupied[y : y + height, x : x + width] = True
            image[mask > 0] = rng.permutation([rng.uniform(190, 255), *rng.uniform(60, 255, 2)])
            shapes.append((label, mask))
    return (image + rng.normal(0, 6, image.shape)).clip(0, 255).astype(np.uint8), shapes


def write_shapes(root: Path, image_counts: dict[str, int] = IMAGE_COUNTS) -> None:
    """Generate each split in `image_counts` that is missing in `root`, with fixed random seeds."""
    for split, count in image_counts.items():
        file = root / "annotations" / f"instances_{split}.json"
        if file.exists():
            continue
        for directory in (file.parent, root / split):
            directory.mkdir(parents=True, exist_ok=True)
        content: dict = dict(info={}, images=[], annotations=[])
        content["categories"] = [dict(id=i + 1, name=name) for i, name in enumerate(CLASSES)]
        for image_id in range(1, count + 1):
            image, shapes = generate_scene(np.random.default_rng([SPLITS.index(split), image_id]))
            name = f"{image_id:04d}.png"
            (root / split / name).write_bytes(cv2.imencode(".png", image)[1].tobytes())
            content["images"].append(
                dict(id=image_id, file_name=name, width=IMAGE_SIZE, height=IMAGE_SIZE)
            )
            for label, mask in shapes:
                rle = pycocotools.mask.encode(np.asfortranarray(mask))
                content["annotations"].append(
                    dict(
                        id=len(content["annotations"]) + 1,
                        image_id=image_id,
                        category_id=label + 1,
                        bbox=cv2.boundingRect(mask),
                        area=int(mask.sum()),
                        iscrowd=0,
                        segmentation=dict(rle, counts=rle["counts"].decode()),
                    )
                )
        with write_atomically(file) as temporary_path:
            temporary_path.write_text(json.dumps(content))


def prepare_demo_split(parent: Path, split: str) -> dict[str, object]:
    """Write `split` to `parent/data`, and return the dataset config keys that refer to the split.

    If `parent/data` exists without the marker file, use `data_2`, `data_3` and so on.
    """
    candidates = iterate_numbered_directories(parent / "data")
    root = next(path for path in candidates if not path.exists() or (path / _MARKER_NAME).exists())
    root.mkdir(parents=True, exist_ok=True)
    (root / _MARKER_NAME).touch()
    write_shapes(root, {split: IMAGE_COUNTS[split]})
    file = root.absolute() / "annotations" / f"instances_{split}.json"
    return dict(data_root=None, ann_file=str(file), data_prefix=dict(img=""))
