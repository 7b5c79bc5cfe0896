import pytest
import torch
import torchvision
from helpers import build_model
from mmdet.models.dense_heads import RPNHead
from mmdet.models.roi_heads import BBoxHead
from mmdet.registry import MODELS
from mmdet.testing import demo_mm_inputs
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from torch.testing import assert_close

from mmdeform.config import read_config
from mmdeform.models import DeformConv, RFCNHead
from mmdeform.nn.sparse_backward import SparseBackwardConv
from mmdeform.utils.paths import list_builtin_configs


def compute_losses(model, object_counts, size=(64, 96)):
    shapes = [[3, *size]] * len(object_counts)
    batch = demo_mm_inputs(
        len(object_counts), shapes, num_items=object_counts, num_classes=3, with_semantic=True
    )
    return model.parse_losses(model(**model.data_preprocessor(batch, True), mode="loss"))


def is_variant(name):
    return any(part in name for part in ("r101", "_voc", "fcn32s", "fcn16s")) or name == "fcn8s"


@pytest.mark.parametrize(
    "config", [name for name in list_builtin_configs() if not is_variant(name)]
)
def test_every_parameter_gets_a_gradient_with_and_without_objects(config):
    model = build_model(config).train()
    for object_counts in ([2, 0], [0, 0]):
        model.zero_grad()
        loss, _ = compute_losses(model, object_counts)
        loss.backward()
        assert loss.isfinite()
        assert not [
            name for name, p in model.named_parameters() if p.requires_grad and p.grad is None
        ]


@pytest.mark.parametrize("config", [name for name in list_builtin_configs() if is_variant(name)])
def test_variant_config_builds_expected_backbone(config):
    with torch.device("meta"):
        model = build_model(config)
    assert any(isinstance(layer, DeformConv) for layer in model.modules()) == ("dcn" in config)
    assert getattr(model.backbone, "depth", 50) == (101 if "r101" in config else 50)


def test_rfcn_dcn_follows_authors_recipe():
    model, cfg = build_model("rfcn_dcn"), read_config("rfcn_dcn")
    model.init_weights()
    deformable = {
        name: m for name, m in model.backbone.named_modules() if isinstance(m, DeformConv)
    }
    assert list(deformable) == [f"layer4.{block}.conv2" for block in range(3)]
    assert {(m.deform_groups, m.dilation, m.stride) for m in deformable.values()} == {
        (4, (2, 2), (1, 1))
    }
    assert not any(p.any() for name, p in model.named_parameters() if "offset" in name)
    head = model.roi_head.bbox_head
    outputs = [
        c.out_channels // 49
        for p in (head.cls_pool, head.reg_pool)
        for c in (p.conv, p.conv_offset)
    ]
    assert outputs == [81, 2 * 81, 4, 2]
    image = torch.randn(1, 3, 64, 96)
    conv4, _ = model.backbone(image)
    assert_close(
        model.rpn_head(model.extract_feat(image))[0], [model.rpn_head.forward_single(8 * conv4)[0]]
    )
    assert conv4.shape[1:] == (1024, 4, 6) and model.rpn_head.num_base_priors == 12
    assert cfg.optim_wrapper.optimizer.lr / cfg.auto_scale_lr.base_batch_size == 5e-4


def test_rfcn_head_output_is_mean_of_ps_roi_align():
    head = RFCNHead(in_channels=8, num_classes=2, roi_feat_size=3, deformable=True)
    features, rois = torch.randn(1, 8, 9, 9), torch.tensor([[0.0, 10, 20, 100, 90]])
    for output, pool in zip(head(features, rois), (head.cls_pool, head.reg_pool)):
        assert_close(
            output,
            torchvision.ops.ps_roi_align(pool.conv(features), rois, 3, 1 / 16, 4).mean((2, 3)),
        )


def test_hard_example_mining_selects_highest_losses_per_image():
    model = build_model("demo", {"model.roi_head.bbox_head.hard_examples": 5}).train()
    head, calls, captured = model.roi_head.bbox_head, [], {}
    head.register_forward_hook(lambda module, args, output: calls.append((args[1], *output)))
    get_targets = head.get_targets
    head.get_targets = lambda *args: captured.setdefault("targets", get_targets(*args))
    _, logged = compute_losses(model, [3, 2], (128, 128))
    assert [call[1].requires_grad for call in calls] == [False, True] and len(calls[1][0]) == 10
    (rois, scores, deltas), (labels, _, targets, weights) = calls[0], captured["targets"]
    class_loss = torch.nn.functional.cross_entropy(scores, labels, reduction="none")
    box_loss = (
        torch.nn.functional.smooth_l1_loss(deltas, targets, reduction="none") * weights
    ).sum(1)
    highest_losses = torch.cat(
        [(class_loss + box_loss)[rois[:, 0] == image].topk(5).values for image in (0, 1)]
    )
    assert len(rois) > 20 and box_loss.any()
    assert_close(logged["loss_cls"] + logged["loss_bbox"], highest_losses.mean())


@pytest.mark.parametrize("spread", [8, 40, 400])
def test_early_nms_termination_gives_same_proposals(spread):
    head, corners = build_model("demo").rpn_head, torch.rand(600, 2) * spread
    boxes = dict(
        bboxes=torch.cat([corners, corners + 30], 1),
        scores=torch.rand(600),
        level_ids=torch.zeros(600),
    )
    cfg = ConfigDict(nms=dict(type="nms", iou_threshold=0.6), max_per_img=20, min_bbox_size=0)
    expected = RPNHead._bbox_post_process(head, InstanceData(**boxes), cfg)
    assert_close(head._bbox_post_process(InstanceData(**boxes), cfg).bboxes, expected.bboxes)


@pytest.mark.parametrize("nonzero_fraction", [0, 0.1, 1])
def test_sparse_backward_matches_dense_gradients(nonzero_fraction):
    conv, input = SparseBackwardConv(5, 7, 3, padding=1), torch.randn(2, 5, 9, 11).requires_grad_()
    grad = torch.randn(2, 7, 9, 11) * (torch.rand(2, 1, 9, 11) < nonzero_fraction)
    results = [
        (output, *torch.autograd.grad(output, [input, *conv.parameters()], grad))
        for output in (conv(input), torch.nn.Conv2d.forward(conv, input))
    ]
    assert_close(*results, rtol=1e-4, atol=1e-4)


def test_lean_rpn_matches_mmdet_loss_and_gradients():
    models, results = [], []
    for head in ("RPNHead", "LeanRPNHead"):
        torch.manual_seed(0)
        models.append(build_model("small/faster_rcnn", {"model.rpn_head.type": head}).train())
    upstream, lean = models
    assert type(upstream.rpn_head) is RPNHead and type(lean.rpn_head.rpn_conv) is SparseBackwardConv
    for model in (upstream, lean):
        torch.manual_seed(0)
        loss, _ = compute_losses(model, [3], (320, 320))
        loss.backward()
        results.append([loss, *(p.grad for p in model.parameters() if p.requires_grad)])
    assert_close(*results, rtol=1e-3, atol=1e-5)


def test_state_dict_without_gain_loads_gain_of_one():
    reference = build_model("rfcn", {"model.neck.gain": 1, "model.rpn_head.gain": 1}).eval()
    model, image = build_model("rfcn").eval(), torch.randn(1, 3, 32, 48)
    model.load_state_dict(
        {k: v for k, v in reference.state_dict().items() if not k.endswith("gain")}
    )
    outputs = [
        (features := net.extract_feat(image), net.rpn_head(features)) for net in (model, reference)
    ]
    assert_close(*outputs, rtol=0, atol=0)


def test_iou_aware_target_increases_with_iou():
    head = RFCNHead(in_channels=1, num_classes=2, iou_aware=True, reg_decoded_bbox=True)
    gt_boxes = torch.tensor([[0.0, 0, 10, 10]] * 3)
    rois = torch.tensor([[0.0, 0, 0, 10, 10], [0, 0, 0, 10, 6], [0, 0, 0, 10, 10]])
    logits, labels = torch.randn(3, 3), torch.tensor([0, 1, 2])
    losses = head.loss(
        logits, torch.zeros(3, 4), rois, labels, torch.ones(3), gt_boxes, gt_boxes * 0
    )
    targets = torch.tensor([[1, 0, 0], [0, 0.5, 0.5], [0, 0, 1]])  # IoU 1, IoU 0.6, background.
    assert_close(losses["loss_cls"], torch.nn.functional.cross_entropy(logits, targets))


def create_box_head_and_inputs(box_loss, **kwargs):
    kwargs.update(loss_bbox=dict(type=box_loss, loss_weight=3), reg_decoded_bbox="IoU" in box_loss)
    head = MODELS.build(dict(type="IoUAware2FCBBoxHead", in_channels=1, num_classes=3, **kwargs))
    labels, corners = torch.arange(11) % 4, 20 * torch.rand(11, 2)
    rois = torch.cat([torch.zeros(11, 1), corners, corners + 10], 1)
    box_weights = (labels < 3).float()[:, None].expand(-1, 4)
    predictions = [torch.randn(11, size, requires_grad=True) for size in (4, 12)]
    box_targets = (rois[:, 1:] + torch.rand(11, 4)) * box_weights
    return head, [*predictions, rois, labels, torch.ones(11), box_targets, box_weights]


@pytest.mark.parametrize("box_loss", ["SmoothL1Loss", "GIoULoss"])
def test_box_head_losses_and_gradients_match_mmdet(box_loss):
    head, inputs = create_box_head_and_inputs(box_loss, iou_aware=False)
    results = head.loss(*inputs), BBoxHead.loss(head, *inputs)
    assert_close(*results)
    gradients = (
        torch.autograd.grad(losses["loss_cls"] + losses["loss_bbox"], inputs[:2])
        for losses in results
    )
    assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("box_loss", ["SmoothL1Loss", "GIoULoss"])
def test_box_head_loss_reads_no_tensor_values_on_host(box_loss):
    head, inputs = create_box_head_and_inputs(box_loss)
    # Meta tensors have no data, so `item()`, `bool()` and mask indexing raise errors.
    losses = head.loss(*(tensor.to("meta") for tensor in inputs))
    assert losses["loss_cls"].is_meta and losses["loss_bbox"].is_meta
