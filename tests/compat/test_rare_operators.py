"""Compare mmcv-lite's replacement operators with their mathematical definitions."""

import itertools
import math

import mmcv.ops
import pytest
import torch
import torchvision
from mmcv.ops import multi_scale_deform_attn
from mmdet.registry import MODELS
from operator_helpers import append_gradients
from torch.nn.functional import cross_entropy, interpolate, unfold
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from mmdeform.compat import mmcv_operators
from mmdeform.compat.mmcv_extension import is_compiled

pytestmark = pytest.mark.skipif(is_compiled(), reason="a compiled mmcv keeps its own operators")


def test_attention_uses_mmdeform_kernel_and_matches_grid_sample():
    shapes = torch.tensor([[5, 7], [3, 4]])
    tensors = torch.randn(2, 47, 4, 8), torch.rand(2, 9, 4, 2, 3, 2), torch.rand(2, 9, 4, 2, 3)
    value, *samples = (tensor.requires_grad_() for tensor in tensors)
    actual = multi_scale_deform_attn.MultiScaleDeformableAttnFunction.apply(
        value, shapes, None, *samples, 64
    )
    expected = mmcv_operators.upstream_attention(value, shapes, *samples)
    assert_close(
        append_gradients(actual, *tensors),
        append_gradients(expected, *tensors),
        rtol=1e-4,
        atol=1e-4,
    )
    layer = mmcv.ops.MultiScaleDeformableAttention(32, 4, 2, batch_first=True)
    with FlopCounterMode(display=False) as counter:
        layer(value.flatten(2), reference_points=torch.rand(2, 47, 2, 2), spatial_shapes=shapes)
    assert torch.ops.mmdeform.deform_attention in counter.get_flop_counts()["Global"]


def test_carafe_matches_unfold_reference():
    features, masks = torch.randn(2, 6, 4, 5), torch.rand(2, 2 * 9, 8, 10)
    windows = interpolate(unfold(features, 3, padding=1).view(2, -1, 4, 5), scale_factor=2)
    expected = (windows.view(2, 2, 3, 9, 8, 10) * masks.view(2, 2, 1, 9, 8, 10)).sum(3)
    assert_close(mmcv.ops.CARAFE(3, 2, 2)(features, masks), expected.flatten(1, 2))


def test_masked_convolution_zeroes_masked_locations():
    layer, features, mask = (
        mmcv.ops.MaskedConv2d(2, 3, 3, padding=1),
        torch.randn(1, 2, 4, 4),
        torch.eye(4),
    )
    assert_close(layer(features, mask[None]), layer(features) * mask)


def test_roi_pool_takes_maximum_of_all_pixels_overlapping_bin():
    features = torch.randn(2, 3, 9, 11)
    rois = torch.tensor([[1, 1.3, 2.2, 14.9, 11.4], [0, -9, 5.1, 30, 40], [0, 9, 9, 2, 2]])
    pooled = mmcv.ops.RoIPool((2, 3), 0.5)(features, rois)
    assert not pooled[2].any()
    for (image, x1, y1, x2, y2), bins in zip(rois[:2].tolist(), pooled):
        for i, j in itertools.product(range(2), range(3)):
            ys, xs = (
                slice(
                    max(0, math.floor((a + n * (b + 1 - a) / k) / 2)),
                    math.ceil((a + (n + 1) * (b + 1 - a) / k) / 2),
                )
                for a, b, n, k in ((y1, y2, i, 2), (x1, x2, j, 3))
            )
            pixels = features[int(image), :, ys, xs].flatten(1)
            assert_close(bins[:, i, j], pixels.amax(1) if pixels.numel() else torch.zeros(3))


def test_max_roi_align_with_one_sample_equals_average():
    features, rois = torch.randn(1, 3, 9, 11), torch.tensor([[0, 1.3, 2.2, 7.9, 8.4]])
    mean = torchvision.ops.roi_align(features, rois, 2, 1, 1, True)
    assert_close(mmcv.ops.roi_align(features, rois, 2, 1, 1, "max"), mean)
    assert (mmcv.ops.roi_align(features, rois, 2, 1, 3, "max") >= mean - 1e-6).all()


def test_softmax_focal_loss_matches_definition():
    logits, labels, weight = torch.randn(6, 4), torch.randint(4, (6,)), torch.rand(4)
    entropy = cross_entropy(logits, labels, reduction="none")
    expected = 0.25 * (1 - (-entropy).exp()) ** 2 * entropy * weight[labels]
    assert_close(mmcv.ops.SoftmaxFocalLoss(2, 0.25, weight)(logits, labels), expected.mean())


def test_nms_match_groups_start_with_nms_survivors():
    corners, scores = torch.rand(50, 2) * 30, torch.rand(50)
    boxes = torch.cat([corners, corners + 20], 1)
    groups = mmcv.ops.nms_match(torch.cat([boxes, scores[:, None]], 1), 0.5)
    assert [int(group[0]) for group in groups] == torchvision.ops.nms(boxes, scores, 0.5).tolist()
    assert sorted(torch.cat(groups).tolist()) == list(range(50))


def test_mmsyncbn_builds_torch_sync_batch_norm():
    assert isinstance(
        MODELS.build(dict(type="MMSyncBN", num_features=3, stats_mode="N")), torch.nn.SyncBatchNorm
    )


@pytest.mark.parametrize("pool", [mmcv.ops.RoIPool(2), mmcv.ops.RoIAlign(2, pool_mode="max")])
def test_max_pooling_accepts_half_precision_and_propagates_nan(pool):
    features, rois = torch.randn(1, 3, 9, 11).bfloat16(), torch.tensor([[0, 1.3, 2, 7, 8]] * 2)
    with torch.autocast("cpu"):
        assert_close(pool(features, rois), pool(features.float(), rois).bfloat16())
    rois[1, 2] = torch.nan
    assert pool(features, rois).isnan().flatten(1).all(1).tolist() == [False, True]
    with pytest.raises(ValueError, match="RoI 0 has batch index 1"):
        pool(features, rois + 1)


@pytest.mark.parametrize("loss", [mmcv.ops.sigmoid_focal_loss, mmcv.ops.softmax_focal_loss])
def test_focal_loss_gradient_is_finite_for_saturated_logits(loss):
    logits = torch.tensor([[17.0, -200], [200, -17]], requires_grad=True)
    (grad,) = torch.autograd.grad(loss(logits, torch.tensor([0, 0]), 0.5), logits)
    assert grad.abs().max() < 1e-6
