"""DCNv3, DCNv4 and attention, under the training hooks and analysis tools."""

import pytest
import torch
import torchvision
from helpers import run_successfully, write_config
from torch.testing import assert_close

from mmdeform import Predictor, make_deformable
from mmdeform.analysis import ImageView


@pytest.mark.parametrize("kind", ["DCNv3", "DCNv4"])
def test_added_branch_preserves_output_and_records_sampling_locations(kind):
    network, image = torchvision.models.resnet18().eval(), torch.randn(1, 3, 64, 64)
    expected, baseline_state = network(image), network.state_dict()
    make_deformable(network, "layer2.1.conv2", kind=kind)
    assert_close(network(image), expected)
    for parameter in network.layer2[1].conv2.dcn.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    view, name = ImageView(network, image[0]), "layer2.1.conv2.dcn.aggregation"
    assert view.deformable_layers == [name] and view.field(name).stride == (8, 8)
    hook_args = []
    with network.get_submodule(name).register_forward_hook(
        lambda *call: hook_args.extend(call[1:])
    ):
        network(image)
    sampling, (values, _, mask) = view.samplings[name], hook_args[0]
    mask = mask.unflatten(3, (-1, 3, 3)).transpose(4, 5).flatten(3).permute(0, 3, 1, 2)
    conv_output = torchvision.ops.deform_conv2d(
        values, sampling.offset, torch.ones(128, 1, 3, 3), padding=1, mask=mask
    )
    assert_close(conv_output, hook_args[1], rtol=1e-3, atol=1e-4)
    network.load_state_dict(baseline_state)
    assert_close(network(image), expected)


@pytest.mark.with_reports
@pytest.mark.parametrize("kind", ["DCNv3", "DCNv4"])
def test_added_branch_trains_and_appears_in_report(kind, shapes, tmp_path):
    config = write_config(
        tmp_path / "config.py", f"model = dict(backbone=dict(deform=dict(kind={kind!r})))"
    )
    out = run_successfully(
        "train", config, "--data", shapes, "--work-dir", tmp_path, "--epochs", 4
    ).out
    assert "Offsets: conv" in out and "failed" not in out
    assert "Sampling points" in (tmp_path / "report.html").read_text("utf-8")
    layer = Predictor(tmp_path / "epoch_4.pth").model.backbone.layer4[1].conv2.dcn
    assert all(parameter.any() for parameter in layer.parameters())
    assert (
        "Offsets are disabled in backbone"
        in run_successfully("test", tmp_path / "epoch_4.pth", "--no-offsets", "backbone").out
    )


@pytest.mark.with_reports
def test_attention_trains_and_appears_in_report(shapes, tmp_path):
    text = """
custom_hooks = [dict(type="ReceptiveFieldHook", images=1), dict(type="OffsetStatsHook")]
model = dict(
    num_queries=40, encoder=dict(num_layers=1), decoder=dict(num_layers=1),
    backbone=dict(depth=18, base_channels=8, init_cfg=None), neck=dict(in_channels=[16, 32, 64]),
)"""
    base = "mmdet::deformable_detr/deformable-detr_r50_16xb2-50e_coco.py"
    flags = "--data", shapes, "--work-dir", tmp_path, "--epochs", 1, "--size", 160
    out = run_successfully("train", write_config(tmp_path / "config.py", text, base), *flags).out
    assert "Offsets: attention" in out and "failed" not in out
    assert "Sampling points of deformable attention" in (tmp_path / "report.html").read_text(
        "utf-8"
    )
    assert list(tmp_path.glob("*/vis_data/vis_image/attention_0*"))
    predictor = Predictor(tmp_path / "epoch_1.pth", cfg_options=dict(no_offsets=["decoder"]))
    view = predictor.view(shapes / "val/0001.png")
    query, points, weights = view.attention_points("decoder.layers.0.cross_attn", 50, 90)
    assert_close(points, query.expand(8 * 4 * 4, 2))
    query, points, _ = view.attention_points("encoder.layers.0.self_attn", 50, 90)
    assert (query - torch.tensor([50, 90])).abs().max() <= 4 and points.std(0).min() > 8
