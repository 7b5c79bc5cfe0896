"""The parts of an exported model, each in ONNX Runtime and in OpenVINO."""

import numpy as np
import pytest
import torch
from export_helpers import load_runtimes
from helpers import randomize_offsets
from mmcv.transforms import Compose
from mmdet.models import DetDataPreprocessor
from mmdet.models.roi_heads.mask_heads.fcn_mask_head import _do_paste_mask
from onnx.inliner import inline_local_functions
from onnx.parser import parse_model
from torch import nn
from torchvision.ops import box_iou

from mmdeform.datasets.bit_depth import convert_to_uint8
from mmdeform.errors import UserError
from mmdeform.export.mask_pasting import build_mask_pasting
from mmdeform.export.pipeline import ImageGeometry, parse_pipeline
from mmdeform.export.preprocessing import HEADER, InputRange, InputShape, build_preprocessing
from mmdeform.export.selection import apply_nms, select_top_k
from mmdeform.export.soft_nms import build_soft_nms
from mmdeform.nn import DeformConv, DeformRoIPool

pytestmark = pytest.mark.filterwarnings("ignore")
RESIZE, PACK = dict(type="Resize", scale=(200, 120), keep_ratio=True), dict(type="PackDetInputs")


@pytest.mark.parametrize(
    "transforms",
    [
        [RESIZE],
        [dict(RESIZE, keep_ratio=False)],
        [RESIZE, dict(type="Pad", size=(210, 130), pad_val=dict(img=(10, 114, 200)))],
        [RESIZE, dict(type="Pad", size_divisor=50, pad_val=7)],
    ],
)
def test_preprocessing_matches_pipeline(transforms):
    pipeline = [*transforms, PACK]
    preprocessor = DetDataPreprocessor([9, 99, 199], [2, 2, 2], 32, 3, bgr_to_rgb=True)
    graph = build_preprocessing(parse_pipeline(pipeline), preprocessor, InputRange(), InputShape())
    runtimes, rng = load_runtimes(graph), np.random.default_rng(0)
    for size in [(480, 640), (427, 400), (3, 400), (33, 17), *rng.integers(20, 500, (8, 2))]:
        image = rng.integers(256, size=(*size, 3), dtype=np.uint8)
        packed = Compose(pipeline)(dict(img=image[..., ::-1].copy(), ori_shape=size))
        expected = preprocessor({key: [value] for key, value in packed.items()})["inputs"]
        sample = packed["data_samples"]
        for preprocess in runtimes.values():
            network_input, image_size, _, box_scale = preprocess(image)
            np.testing.assert_allclose(network_input, expected, atol=0.51)
            assert tuple(image_size) == sample.img_shape
            np.testing.assert_allclose(1 / box_scale, sample.scale_factor * 2, rtol=1e-6)


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        ([RESIZE, dict(type="RandomFlip")], "got Resize, RandomFlip, PackDetInputs"),
        ([dict(RESIZE, interpolation="bicubic")], "Resize(interpolation='bicubic')"),
        ([RESIZE, dict(type="Pad", pad_to_square=True)], "Pad(pad_to_square=True)"),
        ([dict(type="LoadImageFromFile", color_type="grayscale"), RESIZE], "got 'grayscale'"),
    ],
)
def test_error_names_unsupported_transform(transforms, message):
    with pytest.raises(UserError) as error:
        parse_pipeline([*transforms, PACK])
    assert message in str(error.value)


@pytest.mark.parametrize("options", [dict(bit_depth=12), dict(intensity_range=(130, 2977))])
def test_16_bit_input_is_scaled_as_in_training(options):
    max_values = np.array([300, 4000, 9000, 60000])[:, None, None, None]
    images = np.random.default_rng(0).integers(max_values, size=(4, 40, 50, 3), dtype=np.uint16)
    images[:, 0, 0] = 65535
    preprocessor, shape = DetDataPreprocessor(bgr_to_rgb=True), InputShape((40, 50), 4)
    graph = build_preprocessing(ImageGeometry((50, 50)), preprocessor, InputRange(**options), shape)
    expected = [convert_to_uint8(image, **options) for image in images]
    for preprocess in load_runtimes(graph).values():
        np.testing.assert_array_equal(preprocess(images)[0].transpose(0, 2, 3, 1), expected)


class Selection(nn.Module):
    def forward(self, scores, boxes, box_scores):
        cfg = dict(nms=dict(iou_threshold=0.5), max_per_img=4)
        group_ids = torch.zeros_like(box_scores, dtype=torch.long)
        return select_top_k(scores, 50)[1], *apply_nms(boxes, box_scores, group_ids, cfg)


def test_selection_resolves_ties_as_torch_does():
    """Check that equal scores keep their order, and that an IoU at the threshold is kept."""
    scores = torch.randint(4, (2, 300)) / 4
    boxes = torch.tensor([[[0.0, 0, 2, 2], [0, 0, 2, 1], [0, 0, 2, 1.9]]])
    inputs = scores, boxes, torch.tensor([[0.75, 0.5, 0.25]])
    model = torch.onnx.export(Selection().eval(), inputs, verbose=False).model_proto
    expected_indices = scores.argsort(descending=True, stable=True)[:, :50].sort().values
    for select in load_runtimes(model).values():
        top_indices, kept_indices, kept_scores = select(*inputs)
        np.testing.assert_array_equal(np.sort(top_indices), expected_indices)
        assert kept_indices.tolist() == [[0, 1, 0, 0]]
        assert kept_scores.tolist() == [[0.75, 0.5, -1, -1]]


def test_pooling_returns_zeros_for_empty_roi():
    layer = randomize_offsets(DeformRoIPool(2, output_size=2)).eval()
    inputs = torch.randn(1, 2, 9, 9), torch.tensor([[0.0, 2, 2, 2, 5], [0, 1, 1, 6, 7]])
    expected = layer(*inputs).detach()
    assert not expected[0].any()
    for pool in load_runtimes(torch.onnx.export(layer, inputs, verbose=False).model_proto).values():
        np.testing.assert_allclose(pool(*inputs)[0], expected, atol=1e-5)


def test_default_exporter_rejects_opset_without_deform_conv():
    with pytest.raises(torch.onnx.OnnxExporterError, match="opset_version 19 or newer, got 18"):
        torch.onnx.export(DeformConv(2, 2, 3).eval(), (torch.randn(1, 2, 5, 5),), opset_version=18)


@pytest.mark.parametrize("count", [0, 1, 12])
def test_mask_pasting_matches_mmdet(count):
    corners, probabilities = 40 * torch.rand(count, 2), torch.rand(count, 7, 7)
    boxes = torch.cat([corners, corners + 20 * torch.rand(count, 2)], 1)
    boxes[3:5, 2] = boxes[3:5, 0]
    expected = torch.zeros(count, 50, 61, dtype=torch.bool)
    for mask, box, values in zip(expected, boxes, probabilities):
        pasted, region = _do_paste_mask(values[None, None], box[None], 50, 61)
        mask[region] = pasted[0] >= 0.3
    for paste_masks in load_runtimes(build_mask_pasting(0.3, 20, InputShape())).values():
        (masks,) = paste_masks(boxes, probabilities, [50, 61])
        np.testing.assert_array_equal(masks, expected.numpy(), strict=True)


def run_soft_nms(boxes, scores, labels, count, **options):
    """Yield, for each runtime, the indices and scores that the function keeps in each image."""
    model = parse_model(f"""{HEADER}
    run (float[B, N, 4] boxes, float[B, N] scores, int64[B, N] labels)
        => (int64[B, K] indices, float[B, K] decayed)
    {{ indices, decayed = mmdeform.SoftNMS(boxes, scores, labels) }}""")
    model.opset_import.add(domain="mmdeform", version=1)
    model.functions.append(build_soft_nms(options, count))
    for run_model in load_runtimes(inline_local_functions(model)).values():
        rows = zip(*run_model(boxes, scores, labels))
        yield [(indices[decayed >= 0], decayed[decayed >= 0]) for indices, decayed in rows]


@pytest.mark.parametrize(
    ("method", "expected_indices", "expected_scores"),
    [
        ("linear", [1, 0, 2, 3], [0.9, 0.6, 0.29024392, 0.2]),
        ("gaussian", [1, 0, 2, 3], [0.9, 0.59630775, 0.35275510, 0.18650459]),
        ("naive", [1, 0, 3], [0.9, 0.6, 0.2]),
    ],
)
def test_soft_nms_graph_matches_compiled_mmcv_values(method, expected_indices, expected_scores):
    """Compare with the values that mmcv's test suite expects from its compiled operator."""
    boxes = torch.tensor([[6.0, 3, 8, 7], [3, 6, 9, 11], [3, 7, 10, 12], [1, 4, 13, 7]])
    scores, labels = torch.tensor([0.6, 0.9, 0.7, 0.2]), torch.zeros(4, dtype=torch.long)
    inputs = boxes[None], scores[None], labels[None]
    for [(indices, decayed)] in run_soft_nms(*inputs, 10, method=method, min_score=0.01):
        assert indices.tolist() == expected_indices
        np.testing.assert_allclose(decayed, expected_scores, atol=1e-6)


def compute_reference_soft_nms(boxes, scores, labels, method, iou_threshold, min_score):
    """Return {index: decayed score} in order of selection, as in Bodla et al. (2017)."""
    ious = (box_iou(boxes, boxes) * (labels[:, None] == labels)).numpy()
    factors = dict(
        linear=np.where(ious >= iou_threshold, 1 - ious, 1),
        gaussian=np.exp(-(ious**2) / 0.5),
        naive=ious < iou_threshold,
    )[method]
    remaining, selected = {i: score for i, score in enumerate(scores.tolist()) if score >= 0}, {}
    while remaining:
        best_index = max(remaining, key=remaining.get)
        selected[best_index] = remaining.pop(best_index)
        decayed = {i: score * factors[best_index, i] for i, score in remaining.items()}
        remaining = {i: score for i, score in decayed.items() if score >= min_score}
    return selected


@pytest.mark.parametrize("method", ["linear", "gaussian", "naive"])
def test_soft_nms_graph_matches_reference_loop(method):
    corners, scores = 60 * torch.rand(3, 200, 2), torch.rand(3, 200)
    boxes = torch.cat([corners, corners + 20 + 9 * torch.rand(3, 200, 2)], 2)
    labels = torch.randint(3, (3, 200))
    scores[0], scores[1, 7:] = -2, -2
    options = dict(method=method, iou_threshold=0.4, min_score=0.05)
    expected = [compute_reference_soft_nms(*each, **options) for each in zip(boxes, scores, labels)]
    for results in run_soft_nms(boxes, scores, labels, 50, **options):
        for (indices, decayed), selected in zip(results, expected, strict=True):
            assert indices.tolist() == list(selected)[:50]
            np.testing.assert_allclose(decayed, list(selected.values())[:50], atol=1e-4)
