import mmcv.ops
import numpy as np
import pytest
import torch
from helpers import build_model
from mmdet.structures import DetDataSample
from torch import nn
from torch.testing import assert_close

from mmdeform import Predictor
from mmdeform.analysis import ImageView
from mmdeform.analysis.figures import draw_sampling_points, merge_points, select_locations
from mmdeform.analysis.offset_ablation import disable_offsets
from mmdeform.analysis.offset_recorder import record_samplings
from mmdeform.analysis.offset_statistics import compute_offset_statistics
from mmdeform.nn import DeformConv, DeformRoIPool, MultiScaleDeformableAttention, PSRoIPool
from mmdeform.ops import deform_attention

TAPS = torch.cartesian_prod(*[torch.arange(-1.0, 2)] * 2)
CONV_CLASSES = [DeformConv, mmcv.ops.DeformConv2dPack, mmcv.ops.ModulatedDeformConv2dPack]


def create_view(offsets, conv_class=DeformConv, layer_count=1, sample=None):
    """Return a view of deformable layers with constant `offsets`, on a feature map of stride 2."""
    network = nn.Sequential(
        nn.Conv2d(3, 4, 1, stride=2), *(conv_class(4, 4, 3, padding=1) for _ in range(layer_count))
    )
    for layer in network[1:]:
        layer.conv_offset.bias.data[:18] = offsets.flatten()
    return ImageView(network, torch.rand(3, 128, 128), sample)


@pytest.mark.parametrize("conv_class", CONV_CLASSES)
def test_scaled_offsets_give_dilation_3(conv_class):
    view = create_view(2 * TAPS, conv_class)
    assert_close(view.samplings["1"].compute_effective_dilation(), torch.full((1, 64, 64), 3.0))
    points, weights = view.sampling_points("1", (20, 30))
    assert_close(points, torch.tensor([40, 60]) + 2 * 3 * TAPS)
    assert weights.sum() == pytest.approx(1)
    # The gradient is an independent reference: it is nonzero at exactly these points.
    field = view.effective_field("1", (20, 30))
    assert field.heat.nonzero().tolist() == points.tolist()
    assert 1 <= field.areas[50] <= field.areas[90] <= field.areas[99] <= 9
    merged, merged_weights = merge_points(points.repeat(2, 1), weights.repeat(2) / 2, spacing=2)
    assert sorted(
        merged.round().tolist()
    ) == points.tolist() and merged_weights.sum() == pytest.approx(1)
    pixels = np.asarray(draw_sampling_points(view, "1", (20, 30)))
    assert (pixels == (0, 230, 118)).all(2).any()  # The marker of the cell.


def test_invalid_layer_or_cell_raises_value_error():
    with pytest.raises(ValueError, match=r"cell=\(99, 0\) is out of range for the 64×64"):
        create_view(TAPS).sampling_points("1", (99, 0))
    with pytest.raises(ValueError, match="layer='conv'.*Closest names: 1"):
        create_view(TAPS).effective_field("conv", (0, 0))


def test_three_layers_give_729_points():
    view = create_view(TAPS, layer_count=4)
    points, _ = view.sampling_points("4", (32, 32))
    assert view.get_layer_chain("4") == ["4", "3", "2"] and len(points) == 9**3
    assert points.amin(0).tolist() == [64 - 12] * 2 and points.amax(0).tolist() == [64 + 12] * 2


def test_x_offset_moves_points_and_bins_along_x():
    deformed = create_view(torch.tensor([0, 1.5]).expand(9, 2)).sampling_points("1", (9, 9))[0]
    assert_close(
        deformed - create_view(0 * TAPS).sampling_points("1", (9, 9))[0],
        torch.tensor([0, 3.0]).expand(9, 2),
    )
    kwargs = dict(output_size=2, spatial_scale=0.5)
    pools = (
        DeformRoIPool(1, **kwargs),
        mmcv.ops.DeformRoIPoolPack(output_channels=1, **kwargs),
        PSRoIPool(1, 1, 1, **kwargs),
    )
    ramp, rois = torch.arange(32.0).expand(1, 1, 32, 32), torch.tensor([[0.0, 10, 20, 30, 30]])
    for pool in pools:
        (pool.conv_offset if isinstance(pool, PSRoIPool) else pool.offset_fc[-1]).bias.data[:4] = 1
        with record_samplings(pool) as samplings:
            output = pool(ramp, rois)
        centers = samplings[""].compute_bin_centers()[0, 0]
        assert_close(centers, torch.tensor([[22.5, 17], [22.5, 27], [27.5, 17], [27.5, 27]]))
        if not isinstance(pool, PSRoIPool):
            assert_close(output.flatten(), centers[:, 1] / 2 - 0.5)


def test_dilation_is_grouped_by_smallest_containing_box():
    boxes = [dict(bbox=box, ignore_flag=0) for box in ([0, 0, 200, 128], [20, 20, 40, 40])]
    sample = DetDataSample(
        metainfo=dict(img_shape=(128, 128), scale_factor=(0.5, 0.5), instances=boxes)
    )
    groups = compute_offset_statistics([create_view(TAPS, sample=sample)]).dilation["1"]
    assert {name: group["cells"] for name, group in groups.items()} == dict(
        small=25, large=50 * 32 - 25, background=64 * 64 - 50 * 32
    )
    assert all(group["mean"] == pytest.approx(2) for group in groups.values())


def test_detection_has_receptive_field_roi_bins_and_score_maps(trained_work_dir):
    view = Predictor(trained_work_dir / "epoch_4.pth").view(trained_work_dir / "data/val/0001.png")
    x1, y1, x2, y2 = view.detections.bboxes[0].round().int().tolist()
    heat = view.detection_field(0).heat
    assert heat[y1:y2, x1:x2].mean() > heat.mean()
    bins = view.moved_bins(0)
    assert [pool.offset.shape for pool in bins.values()] == [(1, 2, 3, 3)] * 2
    assert view.score_maps(1).shape == (3, 3, 16, 16)


def test_moved_bins_use_detection_box_on_first_call(trained_work_dir):
    view = Predictor(trained_work_dir / "epoch_4.pth").view(trained_work_dir / "data/val/0001.png")
    pools = list(view.moved_bins(1).values())
    assert len(pools) == 2
    for pool in pools:
        torch.testing.assert_close(pool.rois[:, 1:], view.detections.bboxes[1:2])


def test_soft_nms_does_not_change_detection_field(trained_work_dir):
    predictor, heatmaps = Predictor(trained_work_dir / "epoch_4.pth"), []
    for nms_type in ("nms", "soft_nms"):
        predictor.model.roi_head.test_cfg.nms.type = nms_type
        heatmaps.append(
            predictor.view(trained_work_dir / "data/val/0001.png").detection_field(0).heat
        )
    torch.testing.assert_close(*heatmaps)


def test_one_stage_detector_has_detection_field():
    options = {
        "model.test_cfg.score_thr": 0,
        "model.backbone.base_channels": 4,
        "model.neck.in_channels": [4, 8, 16, 32],
    }
    view = ImageView(
        build_model("mmdet::retinanet/retinanet_r18_fpn_1x_coco.py", options),
        torch.randn(3, 64, 64),
    )
    assert view.detection_field(0).heat.sum() == pytest.approx(1, abs=1e-4)
    assert view.moved_bins(0) == {} and view.score_maps(0) is None


def test_selected_cells_are_inside_their_objects():
    view = ImageView(nn.Conv2d(3, 1, 1, stride=16), torch.zeros(3, 128, 128))
    between_cells, small, large = [3, 3, 12, 12], [28, 28, 40, 40], [60, 40, 128, 128]
    locations = select_locations(view, "", torch.tensor([between_cells, small, large]))
    assert locations["smallest object"] == ((2, 2), small)
    assert locations["largest object"].box == large
    row, column = locations["background"].cell
    assert row >= 4 and column <= 2
    assert "background" not in select_locations(view, "", torch.tensor([[9, 9, 120, 120]]))


def test_gradient_checkpointing_does_not_change_effective_field():
    model, image = build_model("demo", {"model.backbone.with_cp": True}), torch.randn(3, 64, 64)
    view, block = ImageView(model, image), model.backbone.layer4[1]
    actual = view.effective_field(view.main_layer, (3, 3)).heat
    assert block.with_cp and actual.any()
    for module in model.modules():
        module.with_cp = False
    assert_close(actual, view.effective_field(view.main_layer, (3, 3)).heat)


@pytest.mark.parametrize("coordinate_count", [2, 4])
def test_attention_sampling_reproduces_layer_output(coordinate_count):
    layer, shapes = MultiScaleDeformableAttention(8, 2, 2, 3), [[5, 7], [3, 4]]
    nn.init.normal_(layer.attention_weights.weight)
    query, reference, value = (
        torch.randn(4, 8),
        torch.rand(4, 2, coordinate_count),
        torch.randn(47, 8),
    )
    with record_samplings(layer) as samplings:
        expected = layer(query, reference, value, shapes)
    locations, weights = samplings[""].compute_locations(), samplings[""].weights
    actual = deform_attention(layer.value_proj(value).view(1, 47, 2, 4), shapes, locations, weights)
    assert_close(layer.output_proj(actual[0]), expected)
    assert disable_offsets(nn.ModuleDict(dict(attention=layer)), True) == ["attention"]
    assert not layer.sampling_offsets(query).any()
