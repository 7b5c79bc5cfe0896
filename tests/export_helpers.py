"""Tiny models of each exportable type, and the runtimes that run their ONNX files."""

import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from helpers import build_model, randomize_offsets, run_successfully
from mmdet.structures import DetDataSample
from torch import nn
from torchvision.ops import box_iou

import mmdeform
from mmdeform.config import read_config

sys.modules["openvino_telemetry"] = None  # Otherwise, importing openvino reports it to Intel.
onnx = pytest.importorskip("onnx", reason="onnx is not installed")
onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")
openvino = pytest.importorskip("openvino", reason="openvino is not installed")

CLASSES = ["circle", "square", "triangle"]
MAX_SIZE = 160


def _prefix_keys(prefix, **options):
    return {f"model.{prefix}.{key}": value for key, value in options.items()}


def _add_deformation(prefix, base_type, **deform):
    return _prefix_keys(prefix, type="Deformable", base_type=base_type, deform=deform)


_RESNET = _prefix_keys("backbone", depth=18, base_channels=8)
_FPN = {
    **_RESNET,
    **_add_deformation("backbone", "ResNet", layers="layer4.1"),
    **_prefix_keys("neck", in_channels=[8, 16, 32, 64], out_channels=32),
}
_ONE_STAGE = {
    **_FPN,
    **_add_deformation("neck", "FPN", layers="fpn_convs.0", modulated=True),
    **_prefix_keys("bbox_head", in_channels=32, feat_channels=64, stacked_convs=1, num_classes=3),
    **_prefix_keys("test_cfg", nms_pre=100, max_per_img=30),
}
_SMALL_TWO_STAGE = {
    **_RESNET,
    **_prefix_keys("neck", in_channels=[16, 32, 64]),
    **_prefix_keys("roi_head.bbox_head", num_classes=3),
    **_prefix_keys("test_cfg.rcnn", max_per_img=30),
}
_EXTRACTOR = dict(
    type="DeformRoIExtractor", out_channels=32, featmap_strides=[4, 8], finest_scale=16
)
# The config and the options of each model. All have deformable layers.
MODELS = dict(
    rfcn=("small/rfcn_dcn", _SMALL_TWO_STAGE),
    faster_rcnn=("small/faster_rcnn_dcn", _SMALL_TWO_STAGE),
    mask_rcnn=(
        "mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py",
        {
            **_FPN,
            **_prefix_keys("neck", num_outs=2, end_level=1, in_channels=[8, 16, 32, 64]),
            **_prefix_keys("rpn_head", in_channels=32, feat_channels=32),
            **_prefix_keys("rpn_head.anchor_generator", strides=[4, 8]),
            **_add_deformation("backbone", "ResNet", layers="layer2.1"),
            **_prefix_keys("roi_head.bbox_roi_extractor", **_EXTRACTOR),
            **_prefix_keys("roi_head.mask_roi_extractor", out_channels=32, featmap_strides=[4]),
            **_prefix_keys("roi_head.bbox_head", in_channels=32, fc_out_channels=32, num_classes=3),
            **_prefix_keys(
                "roi_head.mask_head",
                in_channels=32,
                conv_out_channels=8,
                num_convs=1,
                num_classes=3,
            ),
            **_prefix_keys("test_cfg.rpn", nms_pre=100, max_per_img=50),
            **_prefix_keys("test_cfg.rcnn", max_per_img=30),
        },
    ),
    retinanet=("mmdet::retinanet/retinanet_r18_fpn_1x_coco.py", _ONE_STAGE),
    fcos=("mmdet::fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py", _ONE_STAGE),
    atss=(
        "mmdet::atss/atss_r50_fpn_1x_coco.py",
        _ONE_STAGE | _add_deformation("neck", "FPN", layers="fpn_convs.0", kind="DCNv4"),
    ),
    rtmdet=(
        "mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py",
        {
            **_add_deformation("backbone", "CSPNeXt", layers="stage4"),
            **_prefix_keys("backbone", widen_factor=0.0625),
            **_prefix_keys("neck", in_channels=[16, 32, 64], out_channels=16),
            **_prefix_keys("bbox_head", in_channels=16, feat_channels=16, num_classes=3),
            **_prefix_keys("test_cfg", max_per_img=30),
        },
    ),
    fcn=("small/fcn8s_dcn", {**_RESNET, **_prefix_keys("seg_head", num_classes=3)}),
)
# The mean and standard deviation of the outputs of layers whose name contains a key.
_OUTPUT_STATISTICS = dict(
    rtm_cls=(0, 0.3), rtm_reg=(2, 0.5), conv_reg=(2.5, 0.5), _reg=(0, 0.3), offset=(0, 0.5)
)


def _normalize_layer_outputs(model, images):
    """Rescale each layer for its output on `images`, so that the scores are spread and not tied."""
    layer_types = nn.Conv2d, nn.Linear, mmdeform.nn.DeformConv2d
    names = {layer: name for name, layer in model.named_modules() if isinstance(layer, layer_types)}

    def normalize_output(layer, _, output):
        handles.pop(layer).remove()
        statistics = (value for key, value in _OUTPUT_STATISTICS.items() if key in names[layer])
        mean, std = next(statistics, (0, 1))
        channel_axis = -1 if isinstance(layer, nn.Linear) else 1
        values = output.movedim(channel_axis, -1)
        rows = values.flatten(0, -2)
        channel_means = rows.mean(0) * (layer.bias is not None and len(rows) > 1)
        factor = std / (rows - channel_means).std()
        layer.weight *= factor
        if layer.bias is not None:
            layer.bias.copy_((layer.bias - channel_means) * factor + mean)
        return ((values - channel_means) * factor + mean).movedim(-1, channel_axis)

    handles = {layer: layer.register_forward_hook(normalize_output) for layer in names}
    size = MAX_SIZE, MAX_SIZE
    inputs = [torch.tensor(cv2.resize(image, size)).permute(2, 0, 1) for image in images]
    sample = DetDataSample(metainfo=dict(img_shape=size, ori_shape=size, scale_factor=(1, 1)))
    with torch.no_grad():
        for layer in names:
            layer.weight.normal_(std=0.02)
        model.test_step(dict(inputs=inputs, data_samples=[sample] * len(inputs)))


def write_model(name, directory, images, **extra_options):
    """Write a checkpoint of `MODELS[name]` with random weights, and return it and its config."""
    config, options = MODELS[name]
    cfg = read_config(config, options | extra_options)
    cfg.dump(config_path := directory / "config.py")
    model = randomize_offsets(build_model(config_path)).eval()
    _normalize_layer_outputs(model, images)
    content = dict(state_dict=model.state_dict(), meta=dict(dataset_meta=dict(classes=CLASSES)))
    torch.save(content, checkpoint := directory / "model.pth")
    return checkpoint, config_path


def export_checkpoint(checkpoint, directory, *flags):
    """Run `mmdeform export`, and return the ONNX model and the command's output."""
    path = directory / "model.onnx"
    summary = run_successfully("export", checkpoint, "--out", path, *flags).out
    onnx.checker.check_model(model := onnx.load(path))
    assert {node.domain for node in model.graph.node} == {""} and not model.functions
    assert bytes(Path(mmdeform.__file__).parent) not in path.read_bytes()
    return model, summary


def load_runtimes(model):
    """Return, by runtime name, a function from `model`'s inputs to the list of its outputs."""
    content, input_names = model.SerializeToString(), [value.name for value in model.graph.input]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, core = onnxruntime.InferenceSession(content, options), openvino.Core()
    properties = dict(INFERENCE_PRECISION_HINT="f32", INFERENCE_NUM_THREADS=1)
    compiled = core.compile_model(core.read_model(content), "CPU", properties)

    def name_inputs(inputs):
        return dict(zip(input_names, map(np.array, inputs), strict=True))

    return dict(
        onnxruntime=lambda *inputs: session.run(None, name_inputs(inputs)),
        openvino=lambda *inputs: list(compiled(name_inputs(inputs)).to_tuple()),
    )


def get_fields(sample):
    """Return the prediction in `sample` as the outputs of an exported model."""
    if "pred_sem_seg" in sample:
        return [sample.pred_sem_seg.sem_seg[0].numpy()]
    instances = sample.pred_instances.numpy()
    return [instances[key] for key in ("bboxes", "scores", "labels", "masks") if key in instances]


def match_outputs(expected, actual, is_resized=False):
    """Return, for each pixel or each detection of both arguments, whether the other has it too.

    If the image `is_resized`, the tolerances allow for intensities that differ by 1.
    """
    assert [(a.dtype, a.shape[1:]) for a in actual] == [(e.dtype, e.shape[1:]) for e in expected]
    if len(expected) == 1:
        return (expected[0] == actual[0]).ravel()
    box_differences = np.abs(expected[0][:, None] - actual[0]).max(2)
    is_close = box_differences < 0.1
    if is_resized:
        is_close |= box_iou(torch.tensor(expected[0]), torch.tensor(actual[0])).numpy() > 0.9
    is_close &= np.abs(expected[1][:, None] - actual[1]) < (0.02 if is_resized else 0.001)
    is_close &= expected[2][:, None] == actual[2]
    for row, column in np.argwhere(is_close) if len(expected) > 3 else ():
        difference = np.count_nonzero(expected[3][row] != actual[3][column])
        is_close[row, column] = (
            difference <= 1 + (0.2 if is_resized else 0.01) * expected[3][row].sum()
        )
    return np.concatenate([is_close.any(0), is_close.any(1)])


def split_batch(outputs):
    """Return the outputs of each image of a batch, after checking and removing the padding."""
    if len(outputs) == 1:
        return [[mask] for mask in outputs[0]]
    is_padding = outputs[2] == -1
    assert not any(output[is_padding].any() for output in (*outputs[:2], *outputs[3:]))
    return [[field[fields[2] >= 0] for field in fields] for fields in zip(*outputs)]
