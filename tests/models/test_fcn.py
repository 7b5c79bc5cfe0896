import functools

import pytest
import torch
import torchvision
from helpers import build_model
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.structures import PixelData
from torch import nn
from torch.testing import assert_close

from mmdeform import make_deformable
from mmdeform.analysis import receptive_fields
from mmdeform.checkpoints.loading import load_matching_weights
from mmdeform.models import FCNSegHead
from mmdeform.models.feature_grid import FeatureGrid, get_output_grids
from mmdeform.models.upsample import BilinearUpsample

BACKBONES = dict(
    vgg=dict(type="FCNVGG16"),
    alexnet=dict(type="FCNAlexNet"),
    googlenet=dict(type="FCNGoogLeNet"),
    resnet=dict(type="ResNet", depth=18, out_indices=(1, 2, 3)),
    dilated=dict(
        type="ResNet", depth=50, out_indices=(1, 2, 3), strides=(1, 2, 2, 1), dilations=(1, 1, 1, 2)
    ),
)
IMAGE_GRID = FeatureGrid(0, 1, 0)


@functools.cache
def get_backbone(name):
    backbone = MODELS.build(BACKBONES[name])
    backbone.eval()  # mmdet's `ResNet.eval` returns None.
    return backbone


@pytest.mark.parametrize(
    ("classifier", "name"),
    [("vgg16", "FCNVGG16"), ("alexnet", "FCNAlexNet"), ("googlenet", "FCNGoogLeNet")],
)
@torch.no_grad()
def test_convolutional_classifier_reproduces_logits(classifier, name):
    kwargs = dict(transform_input=True, init_weights=False) if classifier == "googlenet" else {}
    original = torchvision.models.get_model(classifier, **kwargs).eval()
    converted, image = (
        MODELS.build(dict(type=name, with_logits=True)).eval(),
        torch.randn(1, 3, 224, 224),
    )
    mismatch = load_matching_weights(converted, original.state_dict())
    assert not mismatch.missing and not mismatch.wrong_shape
    logits = converted(image)[-1]
    # GoogLeNet averages all locations. For the other classifiers, location (3, 3) covers the full
    # image.
    assert_close(
        logits.mean((2, 3)) if kwargs else logits[:, :, 3, 3],
        original(image),
        rtol=1e-4,
        atol=1e-5,
    )


@pytest.mark.parametrize("name", BACKBONES)
def test_declared_grids_match_traced_receptive_fields(name):
    measured = receptive_fields(get_backbone(name), (3, 128, 128))[""].parts
    assert get_output_grids(get_backbone(name)) == [
        (f.shape[1], f.stride[0], f.start[0]) for f in measured
    ]


@pytest.mark.parametrize("factor", [2, 8])
def test_upsampler_starts_as_bilinear_transposed_convolution(factor):
    scores = torch.randn(1, 3, 5, 6)
    half_pixel = BilinearUpsample(3, FeatureGrid(0, factor, (factor - 1) / 2), IMAGE_GRID)
    expected = nn.functional.interpolate(scores, scale_factor=factor, mode="bilinear")
    assert_close(half_pixel.upsample_to_size(scores, expected.shape[2:]), expected)
    aligned, size = (
        BilinearUpsample(3, FeatureGrid(0, factor, 0), IMAGE_GRID),
        (4 * factor + 1, 5 * factor + 1),
    )
    expected = nn.functional.interpolate(scores, size, mode="bilinear", align_corners=True)
    assert_close(aligned.upsample_to_size(scores, size), expected)
    for upsampler in (half_pixel, aligned):
        fine = torch.zeros_like(upsampler(scores), requires_grad=True)
        nn.functional.conv2d(fine, upsampler.weight, stride=factor, groups=3).backward(scores)
        assert_close(upsampler(scores), fine.grad)


@pytest.mark.parametrize("name", BACKBONES)
@pytest.mark.parametrize("stride", [32, 16, 8])
@pytest.mark.parametrize("size", [(160, 192), (171, 165)])
@torch.no_grad()
def test_impulse_response_is_centered_on_impulse(name, stride, size):
    """The impulse is distributed bilinearly over the nearest pixels of each feature map."""
    fields, point = trace_fields(name, size), (77, 70)
    head = FCNSegHead(
        1, [(1, grid.stride, grid.center) for grid in get_output_grids(get_backbone(name))], stride
    )
    for score in head.scores:
        score.weight.fill_(1)
    for level in range(len(head.scores)):
        features = [torch.zeros(1, 1, *field.shape[2:]) for field in fields]
        field = fields[-1 - level]
        rows, columns = (
            (1 - (start + step * torch.arange(length) - pixel).abs() / step).clamp(min=0)
            for start, step, length, pixel in zip(field.start, field.stride, field.shape[2:], point)
        )
        features[-1 - level][0, 0] = rows[:, None] * columns
        output = head(features, size)[0, 0]
        assert output.shape == size
        centroid = [
            (output.sum(1 - axis) @ torch.arange(size[axis]).float()) / output.sum()
            for axis in (0, 1)
        ]
        assert centroid == pytest.approx(point, abs=0.01)


@functools.cache
def trace_fields(name, size):
    return receptive_fields(get_backbone(name), (3, *size))[""].parts


@pytest.mark.parametrize("name", BACKBONES)
@torch.no_grad()
def test_output_has_input_size_and_no_border_decay(name):
    head = FCNSegHead(2, get_output_grids(get_backbone(name)))
    head.scores[0].bias.fill_(1)
    for size in ((1, 1), (17, 31), (65, 33)):
        assert_close(
            head(get_backbone(name)(torch.randn(1, 3, *size)), size), torch.ones(1, 2, *size)
        )


@pytest.mark.parametrize(
    ("name", "layers"), [("alexnet", "features.10"), ("googlenet", "inception5b")]
)
@torch.no_grad()
def test_classifier_conversion_preserves_output(name, layers):
    network, image = MODELS.build(BACKBONES[name]).eval(), torch.randn(1, 3, 70, 70)
    expected = network(image)
    assert_close(make_deformable(network, layers)(image), expected, rtol=1e-4, atol=1e-5)


@torch.no_grad()
def test_finer_fcn_reproduces_output_of_coarser_checkpoint():
    image, previous = torch.randn(1, 3, 96, 128), None
    for stride in (32, 16, 8):
        model = build_model("small/fcn8s", {"model.seg_head.stride": stride})
        model.eval()
        assert not model(image).any()
        if previous:
            assert not load_matching_weights(model, previous.state_dict()).wrong_shape
            assert_close(model(image), previous(image), rtol=1e-4, atol=1e-4)
        nn.init.normal_(model.seg_head.scores[-1].weight, std=0.1)
        previous = model


def test_loss_excludes_ignore_index_and_padding():
    head, logits = FCNSegHead(3, [(1, 8, 0)], learn_upsampling=False), torch.randn(1, 3, 6, 6)
    assert not any(p.requires_grad for p in head.upsamplers.parameters())
    labels = torch.randint(4, (1, 4, 5)).apply_(lambda label: 255 if label == 3 else label)

    def compute_loss(labels):
        return head.loss(logits, [DetDataSample(gt_sem_seg=PixelData(sem_seg=labels))])["loss_seg"]

    assert_close(
        compute_loss(labels),
        nn.functional.cross_entropy(logits[..., :4, :5], labels, ignore_index=255),
    )
    assert compute_loss(torch.full_like(labels, 255)) == 0
