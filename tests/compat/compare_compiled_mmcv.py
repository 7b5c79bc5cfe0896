"""test_compiled_mmcv.py runs this script in each environment, to `save` or `check` results."""

import sys
from pathlib import Path

import mmcv
import torch

action, directory, with_mmdeform = sys.argv[1], Path(sys.argv[2]), sys.argv[3] == "mmdeform"
if with_mmdeform:
    import mmdeform  # noqa: F401
else:
    mmcv.__version__ = "2.1.0"  # mmdet rejects 2.2.0.

import mmcv.ops  # noqa: E402
import mmdet  # noqa: E402
from mmdet.registry import MODELS  # noqa: E402
from mmdet.testing import demo_mm_inputs  # noqa: E402
from mmengine import Config, init_default_scope  # noqa: E402

init_default_scope("mmdet")


def build_detector(name):
    cfg = Config.fromfile(Path(mmdet.__file__).parent / ".mim/configs" / name).model
    cfg.backbone.init_cfg, cfg.roi_head.bbox_head.num_classes = None, 3
    cfg.backbone.zero_init_residual = False
    cfg.test_cfg.rpn.max_per_img = 50
    return MODELS.build(cfg).eval()


@torch.no_grad()
def detect_objects(model):
    detections = model.test_step(demo_mm_inputs(1, [[3, 128, 160]]))[0].pred_instances
    return torch.cat([detections.bboxes, detections.scores[:, None], detections.labels[:, None]], 1)


def run_nms():
    torch.manual_seed(0)
    corners, scores = torch.rand(200, 2) * 50, torch.rand(200)
    boxes = torch.cat([corners, corners + 5 + torch.rand(200, 2) * 30], 1)
    soft = [
        mmcv.ops.soft_nms(boxes, scores, method=m, offset=o)
        for m in ("naive", "linear", "gaussian")
        for o in (0, 1)
    ]
    return soft + [mmcv.ops.nms(boxes, scores, 0.5, offset) for offset in (0, 1)]


def run_rare_operators():
    """Return the outputs and gradients of the rare operators that mmcv compiles for a CPU."""
    torch.manual_seed(0)
    corners = torch.rand(40, 2) * 30 - 4
    boxes = torch.cat([corners, corners + 1 + torch.rand(40, 2) * 25], 1)
    results = mmcv.ops.nms_match(torch.cat([boxes, torch.rand(40, 1)], 1), 0.3)
    features = torch.randn(2, 4, 14, 17, requires_grad=True)
    rois = torch.cat([torch.randint(2, (40, 1)), boxes], 1)
    for ratio, aligned in ((0, True), (2, True), (0, False)):
        pooled = mmcv.ops.roi_align(features, rois, (2, 3), 0.5, ratio, "max", aligned)
        results += [pooled, *torch.autograd.grad(pooled.square().sum(), features)]
    # Pass the offsets of a larger feature map, as DyHead does.
    offset, mask = torch.randn(2, 27, 28, 33, requires_grad=True).split([18, 9], 1)
    output = mmcv.ops.modulated_deform_conv2d(
        features, offset, mask.sigmoid(), torch.randn(3, 4, 3, 3), None, 1, 1
    )
    return [*results, output, *torch.autograd.grad(output.square().sum(), (features, mask))]


def get_pooling_shapes():
    names = (
        "dcn/faster-rcnn_r50_fpn_dpool_1x_coco.py",
        "dcnv2/faster-rcnn_r50_fpn_mdpool_1x_coco.py",
    )
    return [
        {key: list(t.shape) for key, t in build_detector(name).state_dict().items()}
        for name in names
    ]


for name in (
    "dcn/faster-rcnn_r50-dconv-c3-c5_fpn_1x_coco.py",
    "dcnv2/faster-rcnn_r50-mdconv-c3-c5_fpn_1x_coco.py",
):
    torch.manual_seed(0)
    model, path = build_detector(name), directory / f"{Path(name).stem}.pth"
    if action == "save":
        for key, parameter in model.named_parameters():
            if "conv_offset" in key or "fc_cls" in key or "rpn_cls" in key:
                torch.nn.init.normal_(parameter, std=0.5 if key.endswith("bias") else 0.05)
        torch.save(dict(state_dict=model.state_dict(), detections=detect_objects(model)), path)
    else:
        saved = torch.load(path, weights_only=True)
        model.load_state_dict(saved["state_dict"], strict=True)
        assert len(saved["detections"]) > 10
        detections = detect_objects(model)
        # Scores that tie to within rounding may appear in either order.
        order = torch.cdist(saved["detections"], detections, p=torch.inf).argmin(1)
        assert sorted(order.tolist()) == list(range(len(detections)))
        torch.testing.assert_close(detections[order], saved["detections"], rtol=0, atol=1e-3)
        torch.testing.assert_close(detections[:, 4], saved["detections"][:, 4], rtol=0, atol=1e-3)
if action == "save":
    torch.save((run_nms(), run_rare_operators(), get_pooling_shapes()), directory / "operators.pth")
else:
    nms_results, rare_results, shapes = torch.load(directory / "operators.pth", weights_only=True)
    torch.testing.assert_close(run_nms(), nms_results)
    torch.testing.assert_close(run_rare_operators(), rare_results, rtol=1e-3, atol=1e-3)
    assert get_pooling_shapes() == shapes
