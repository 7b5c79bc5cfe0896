"""Proposal refinement, compared with mmdet's own regression of a cascade stage."""

import pytest
import torch
from helpers import build_model, randomize_offsets
from mmdet.models.roi_heads import StandardRoIHead
from mmdet.structures.bbox import bbox2roi
from mmengine.structures import InstanceData
from torch.testing import assert_close

CONFIGS = "small/rfcn_dcn", "small/faster_rcnn_dcn"
METAS = [dict(img_shape=shape, scale_factor=(1.0, 1.0)) for shape in ((64, 96), (50, 70))]


def build_head(config, refine_proposals):
    torch.manual_seed(0)
    options = {
        "model.roi_head.bbox_head.num_classes": 3,
        "model.test_cfg.rcnn.refine_proposals": refine_proposals,
    }
    return randomize_offsets(build_model(config, options).roi_head).eval()


def create_proposals(count):
    corners, sizes = torch.rand(2, count, 2) * 40
    return InstanceData(bboxes=torch.cat([corners, corners + sizes + 4], 1))


def regress_with_mmdet(head, features, proposals):
    results = head._bbox_forward(features, bbox2roi([each.bboxes for each in proposals]))
    counts = list(map(len, proposals))
    labels = results["cls_score"][:, :-1].argmax(1).split(counts)
    return [
        InstanceData(bboxes=head.bbox_head.regress_by_class(each.bboxes, *arguments))
        for each, *arguments in zip(proposals, labels, results["bbox_pred"].split(counts), METAS)
    ]


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("counts", [(7, 4), (0, 5)])
@torch.no_grad()
def test_refinement_equals_a_standard_pass_on_regressed_proposals(config, counts):
    head, features = build_head(config, True), [torch.randn(2, 96, 8, 12)]
    proposals = list(map(create_proposals, counts))
    regressed = regress_with_mmdet(head, features, proposals)
    expected = StandardRoIHead.predict_bbox(head, features, METAS, regressed, head.test_cfg)
    actual = head.predict_bbox(features, METAS, proposals, head.test_cfg)
    single_pass = build_head(config, False).predict_bbox(features, METAS, proposals, head.test_cfg)
    assert_close([each.to_dict() for each in actual], [each.to_dict() for each in expected])
    assert not torch.equal(actual[1].bboxes, single_pass[1].bboxes)


@pytest.mark.parametrize("value", ["no", 2])
def test_non_boolean_setting_is_rejected(value):
    with pytest.raises(TypeError, match="refine_proposals must be True or False"):
        build_head("small/rfcn_dcn", value)


def test_error_for_an_rfcn_names_the_supported_head():
    with pytest.raises(ValueError, match="For R-FCN, use RFCNRoIHead"):
        build_model("small/rfcn", {"model.roi_head.type": "RefiningRoIHead"})


@pytest.mark.parametrize("config", CONFIGS)
def test_refinement_accepts_a_batch_without_proposals(config):
    head, proposals = build_head(config, True), [create_proposals(0)] * 2
    results = head.predict_bbox([torch.randn(2, 96, 8, 12)], METAS, proposals, head.test_cfg)
    assert list(map(len, results)) == [0, 0]
