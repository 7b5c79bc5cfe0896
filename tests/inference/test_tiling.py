import logging

import cv2
import numpy as np
import pycocotools.mask
import pytest
import torch
from helpers import capture_error, read_json, run_successfully
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData, PixelData
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from mmdeform import Predictor
from mmdeform.datasets.box_masks import BoxMask
from mmdeform.inference.tiling import TileMerger, compute_tiles
from mmdeform.visualization.predictions import draw_prediction

TILE_SIZE = 128


def create_exact_result(tile, masks, scores):
    """Return a perfect detector's result for `tile`, given a full-image mask per object."""
    crops = np.array([tile.crop_image(mask) for mask in masks])
    is_visible = crops.any((1, 2))
    rectangles = [cv2.boundingRect(crop.astype(np.uint8)) for crop in crops[is_visible]]
    instances = InstanceData(
        bboxes=torch.tensor([[x, y, x + w, y + h] for x, y, w, h in rectangles]).reshape(-1, 4),
        masks=torch.from_numpy(crops[is_visible]),
        scores=torch.from_numpy(scores[is_visible]),
        labels=torch.zeros(len(rectangles), dtype=torch.long),
    )
    return DetDataSample(pred_instances=instances)


def create_masks(boxes, shape):
    masks = np.zeros((len(boxes), *shape), bool)
    for mask, (x1, y1, x2, y2) in zip(masks, boxes):
        mask[y1:y2, x1:x2] = True
    return masks


def merge_exact_detections(masks, overlap, rng):
    merger = TileMerger(*masks.shape[1:], min_score=0)
    for tile in compute_tiles(*masks.shape[1:], TILE_SIZE, overlap):
        merger.add_result(tile, create_exact_result(tile, masks, rng.uniform(0.6, 1, len(masks))))
    return merger.merge_results()


def sample_boxes(rng, count, shape):
    """Return boxes of any size and mutual overlap. Parallel sides are at least 8 pixels apart."""
    ys, xs = (rng.choice(np.arange(0, length + 1, 8), (count, 2), False) for length in shape)
    offset = rng.integers(8)  # Keeps the box sides from aligning with the tile edges.
    boxes = np.stack([xs.min(1), ys.min(1), xs.max(1), ys.max(1)], 1)
    return np.maximum(boxes - offset, 0).tolist()


@pytest.mark.parametrize("overlap", [0, 0.05, 0.25, 0.5, 0.75])
def test_exact_detections_merge_into_ground_truth(overlap):
    rng = np.random.default_rng(0)
    for _ in range(30 if overlap < 0.75 else 6):
        shape = rng.choice([256, 300, 384, 470], 2).tolist()
        expected_boxes = sample_boxes(rng, rng.integers(1, 5), shape)
        masks = create_masks(expected_boxes, shape)
        instances = merge_exact_detections(masks, overlap, rng).pred_instances
        assert sorted(instances.bboxes.tolist()) == sorted(expected_boxes), shape
        for box, mask in zip(instances.bboxes.tolist(), instances.box_masks):
            decoded = pycocotools.mask.decode(mask.to_rle(*shape))
            assert np.array_equal(decoded, masks[expected_boxes.index(box)])


def test_objects_on_opposite_sides_of_tile_edge_stay_separate():
    """Use the tiles x=[0, 128] and x=[128, 256], and a middle tile that contains the gap."""
    expected_boxes = [[90, 40, 127, 80], [129, 40, 170, 80]]
    masks = create_masks(expected_boxes, (128, 256))
    result = merge_exact_detections(masks, 0.5, np.random.default_rng(0))
    assert sorted(result.pred_instances.bboxes.tolist()) == expected_boxes
    image = np.zeros((128, 256, 3), np.uint8)
    assert draw_prediction(image, result, ["object"], tile=TILE_SIZE).width == 512


def test_misclassified_fragment_of_complete_object_is_suppressed():
    masks, merger = create_masks([[100, 40, 150, 80]], (128, 256)), TileMerger(128, 256, 0)
    for tile in compute_tiles(128, 256, TILE_SIZE, 0.5):
        result = create_exact_result(tile, masks, np.array([0.9]))
        result.pred_instances.labels += tile.x.start != 64
        merger.add_result(tile, result)
    instances = merger.merge_results().pred_instances
    assert (instances.bboxes.tolist(), instances.labels.tolist()) == ([[100, 40, 150, 80]], [0])


@given(tile_size=st.integers(32, 260), overlap=st.sampled_from([0, 0.25, 0.5]))
def test_segmentation_tiles_merge_into_full_mask(tile_size, overlap):
    expected = np.random.default_rng(0).integers(5, size=(150, 230), dtype=np.uint8)
    merger = TileMerger(*expected.shape, min_score=0)
    for tile in compute_tiles(*expected.shape, tile_size, overlap):
        labels = PixelData(sem_seg=torch.tensor(tile.crop_image(expected))[None])
        merger.add_result(tile, DetDataSample(pred_sem_seg=labels))
    assert np.array_equal(merger.merge_results().pred_sem_seg.sem_seg[0], expected)


@given(arrays(bool, st.tuples(st.integers(1, 6), st.integers(1, 6))))
def test_box_mask_rle_matches_pycocotools(mask):
    expected = pycocotools.mask.encode(np.asfortranarray(mask))["counts"].decode()
    assert BoxMask.from_mask(mask).to_rle(*mask.shape)["counts"] == expected


def test_unaligned_tiles_preserve_average_precision(
    trained_work_dir, tmp_path, caplog, monkeypatch
):
    ground_truth = COCO(trained_work_dir / "data/annotations/instances_val.json")
    mosaic, annotations = Image.new("RGB", (4 * 128 + 37, 3 * 128 + 50)), []
    for index, entry in enumerate(ground_truth.imgs.values()):
        x, y = 37 + index % 4 * 128, 50 + index // 4 * 128
        mosaic.paste(Image.open(trained_work_dir / "data/val" / entry["file_name"]), (x, y))
        for annotation in ground_truth.imgToAnns[entry["id"]]:
            box = np.add(annotation["bbox"], [x, y, 0, 0]).tolist()
            annotations.append(dict(annotation, image_id=1, bbox=box))
    mosaic.save(image_path := tmp_path / "mosaic.png")
    flags = "--tile", 128, "--score-thr", 0, "--out", tmp_path / "out"
    assert (
        "Objects: "
        in run_successfully("predict", trained_work_dir / "epoch_4.pth", image_path, *flags).out
    )
    ground_truth.dataset.update(images=[dict(id=1)], annotations=annotations)
    ground_truth.createIndex()
    detections = ground_truth.loadRes(read_json(tmp_path / "out/predictions.json")["annotations"])
    evaluation = COCOeval(ground_truth, detections, "bbox")
    evaluation.params.maxDets = [1, 10, 1000]
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    assert (
        evaluation.stats[1]
        > 0.85 * read_json(trained_work_dir / "metrics.json")["coco/bbox_mAP_50"]
    )

    monkeypatch.setattr(logging.getLogger("mmdeform"), "parent", logging.root)
    assert "--tile" not in caplog.text
    Predictor(trained_work_dir / "epoch_4.pth")([image_path, image_path])
    assert caplog.text.count("--tile 128") == 1


def test_tile_flag_raises_pixel_limit(trained_work_dir, tmp_path, monkeypatch):
    monkeypatch.setattr("mmdeform.datasets.image_io.MAX_PIXELS", 1000)
    command = (
        "predict",
        trained_work_dir / "epoch_4.pth",
        trained_work_dir / "data/val/0001.png",
        "--out",
    )
    assert "predict --tile" in capture_error(*command, tmp_path / "untiled")
    run_successfully(*command, tmp_path / "tiled", "--tile", 128)
    assert "at least 32" in capture_error(*command, tmp_path / "invalid", "--tile", 0)
