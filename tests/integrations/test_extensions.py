"""The replacements for compiled extensions, called as research code calls them."""

import importlib
import os
import subprocess
import sys

import pytest
import torch
import torchvision
from operator_helpers import ROOT
from torch.testing import assert_close

from mmdeform import register_extensions
from mmdeform.integrations import registration
from mmdeform.nn import DCNv4
from mmdeform.ops import deform_aggregate, deform_attention

SHAPES = torch.tensor([[4, 5], [2, 3]])
AGGREGATION_ARGS = 3, 3, 2, 1, 1, 1, 1, 1, 2, 4, 1.5  # Stride (2, 1); 2 groups; offset_scale 1.5.


@pytest.fixture
def import_extension(monkeypatch):
    finders = [finder for finder in sys.meta_path if finder is not registration._IMPORTER]
    monkeypatch.setattr(sys, "meta_path", finders)
    for name in registration._IMPLEMENTATIONS:
        monkeypatch.delitem(sys.modules, name, raising=False)
    register_extensions()
    yield importlib.import_module
    for name in registration._IMPLEMENTATIONS:
        sys.modules.pop(name, None)


def create_inputs(*shapes):
    return [torch.rand(shape, requires_grad=True) for shape in shapes]


def assert_matches_autograd(forward, backward, expected, inputs):
    """Call `forward()` and `backward(grad_output)` without autograd, as a `Function` does."""
    grad_output = torch.randn(expected.shape)
    with torch.no_grad():
        actual = forward(), *backward(grad_output)
    gradients = torch.autograd.grad(expected, inputs, grad_output)
    assert_close(actual, (expected, *gradients), rtol=1e-4, atol=1e-4)
    assert not actual[0]._is_view()  # Otherwise a following in-place ReLU would fail.


def run_script(path, *args):
    environment = os.environ | dict(PYTHONPATH=f"{ROOT}{os.pathsep}{ROOT / 'startup'}")
    command = [sys.executable, "-m", "mmdeform.integrations", path, *args]
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def test_deformable_detr_extension_computes_output_and_gradients(import_extension):
    extension = import_extension("MultiScaleDeformableAttention")
    value, *samples = inputs = create_inputs((2, 26, 2, 4), (2, 5, 2, 2, 3, 2), (2, 5, 2, 2, 3))
    args = value, SHAPES, torch.tensor([0, 20]), *samples
    assert_matches_autograd(
        lambda: extension.ms_deform_attn_forward(*args, 64),
        lambda grad: extension.ms_deform_attn_backward(*args, grad, 64),
        deform_attention(value, SHAPES, *samples),
        inputs,
    )


def test_dcnv2_extension_matches_torchvision(import_extension):
    extension = import_extension("_ext")
    inputs = create_inputs((2, 4, 7, 8), (2, 24, 4, 6), (2, 12, 4, 6), (5, 4, 3, 2), (5,))
    input, offset, mask, weight, bias = inputs
    args, geometry = (input, weight, bias, offset, mask), (3, 2, 2, 1, 1, 0, 1, 2, 2)
    assert_matches_autograd(
        lambda: extension.dcn_v2_forward(*args, *geometry),
        lambda grad: extension.dcn_v2_backward(*args, grad, *geometry),
        torchvision.ops.deform_conv2d(input, offset, weight, bias, (2, 1), (1, 0), (1, 2), mask),
        inputs,
    )
    with pytest.raises(NotImplementedError, match="2017"):
        extension.dcn_v2_psroi_pooling_forward(input)


def aggregate_without_center(input, offset, mask):
    """Return the aggregation of `input` without the center tap.

    `offset` is [batch, height, width, groups, 8 taps, 2]. The last axis of `mask` has size 1.
    """
    taps = [0, 1, 2, 3, 0, 4, 5, 6, 7]
    mask = mask[..., taps, 0] * (torch.arange(9) != 4)
    offset = offset[..., taps, :].flatten(3)
    return deform_aggregate(input, offset, mask.flatten(3), 3, (2, 1), 1, 1, 1.5)


@pytest.mark.parametrize("remove_center", [(), (0,), (1,)])
def test_dcnv3_extension_computes_output_and_gradients(import_extension, remove_center):
    extension, tap_count = import_extension("DCNv3"), 9 - sum(remove_center)
    inputs = create_inputs((2, 5, 6, 8), (2, 3, 6, 4 * tap_count), (2, 3, 6, 2 * tap_count))
    if any(remove_center):
        by_tap = (tensor.unflatten(3, (2, 8, -1)) for tensor in inputs[1:])
        expected = aggregate_without_center(inputs[0], *by_tap)
    else:
        expected = deform_aggregate(*inputs, 3, (2, 1), 1, 1, 1.5)
    assert_matches_autograd(
        lambda: extension.dcnv3_forward(*inputs, *AGGREGATION_ARGS, 256, *remove_center),
        lambda grad: extension.dcnv3_backward(
            *inputs, *AGGREGATION_ARGS, grad, 256, *remove_center
        ),
        expected,
        inputs,
    )


def test_dcnv4_functions_compute_output_and_gradients(import_extension):
    package, inputs = import_extension("DCNv4"), create_inputs((2, 5, 6, 8), (2, 3, 6, 56))
    offset, mask = inputs[1][..., :48].unflatten(3, (2, 24)).split([16, 8], 4)
    expected = aggregate_without_center(inputs[0], offset.unflatten(4, (8, 2)), mask[..., None])
    args = *inputs, *AGGREGATION_ARGS, 256
    assert_close(package.functions.DCNv4Function.apply(*args, 1), expected)
    assert_matches_autograd(
        lambda: package.ext.dcnv4_forward(*args, 1, 8, 128, False),
        lambda grad: package.ext.dcnv4_backward(*args, grad, 1, 8, 128, False),
        expected,
        inputs,
    )


def test_flash_attention_applies_softmax_to_packed_logits(import_extension):
    function = import_extension("DCNv4.functions").FlashDeformAttnFunction
    value, locations, logits = create_inputs((2, 26, 2, 4), (2, 5, 2, 2, 4, 2), (2, 5, 2, 8))
    packed = torch.cat([locations.flatten(3), logits], 3)
    expected = deform_attention(value, SHAPES, locations, logits.softmax(3).unflatten(3, (2, 4)))
    assert_close(function.apply(value, SHAPES, None, packed, 64, 4), expected)


def test_dcnv4_layer_takes_authors_positional_arguments(import_extension):
    layer = import_extension("DCNv4.modules.dcnv4").DCNv4(8, 3, 1, 2, 2, 2, act_layer="GELU")
    torch.nn.init.normal_(layer.offset_mask.weight)
    reference, input = DCNv4(8, group=2, dilation=2), torch.randn(2, 4, 4, 8)
    reference.load_state_dict(layer.state_dict())
    assert_close(layer(input.flatten(1, 2)), reference(input).flatten(1, 2))


def test_dcnv3_version_enables_remove_center(import_extension):
    get_distribution = import_extension("pkg_resources").get_distribution
    assert float(get_distribution("DCNv3").version) > 1
    assert get_distribution("pytest").version == pytest.__version__


def test_supplied_pkg_resources_is_compatible_with_pytest(import_extension, tmp_path, monkeypatch):
    import_extension("pkg_resources")
    monkeypatch.syspath_prepend(tmp_path)
    assert sys.path[0] == str(tmp_path)


def test_installed_extension_takes_precedence(import_extension, tmp_path, monkeypatch):
    (tmp_path / "DCNv3.py").write_text("is_installed = True")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    assert import_extension("DCNv3").is_installed


def test_script_receives_arguments_and_passes_extensions_to_child_processes(tmp_path):
    (tmp_path / "sibling.py").touch()
    (tmp_path / "train.py").write_text("""
import subprocess, sys, sibling
print(__name__, "torch" in sys.modules, *sys.argv[1:], flush=True)
check = "import importlib.util; print(importlib.util.find_spec('DCNv3') is not None)"
subprocess.run([sys.executable, "-c", check])
sys.exit(3)""")
    result = run_script(tmp_path / "train.py", "--help", "-m")
    assert result.stdout.split() == ["__main__", "False", "--help", "-m", "True"], result.stderr
    assert result.returncode == 3


def test_missing_script_is_reported_without_traceback(tmp_path):
    result = run_script(tmp_path / "missing.py")
    assert result.returncode == 2
    assert "missing.py" in result.stderr and "Traceback" not in result.stderr
