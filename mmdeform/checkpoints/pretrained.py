"""Initialize a backbone from the weights of a classifier."""

import re
from collections.abc import Iterable

from mmdet.registry import WEIGHT_INITIALIZERS
from mmengine.logging import print_log
from torch import Tensor, nn

from ..config.traversal import ConfigNode, get_type_name
from ..errors import UserError
from .io import read_weights
from .loading import Mismatch, load_matching_weights
from .metadata import get_state_dict

_HUGGING_FACE_COPIES = {
    f"torchvision://resnet{depth}": f"hf://timm/resnet{depth}.tv_in1k"
    for depth in (18, 34, 50, 101)
}


@WEIGHT_INITIALIZERS.register_module()
class PretrainedBackbone:
    """An initializer that loads `checkpoint` into a backbone.

    Unlike mmengine's `Pretrained`, it raises `UserError` for weights of another architecture.
    """

    def __init__(self, checkpoint: str) -> None:
        self.checkpoint = checkpoint

    def __call__(self, module: nn.Module) -> None:
        # mmengine initializes the children after every initializer except `Pretrained`, which
        # would overwrite the loaded weights. So initialize the children first, and set `is_init`.
        for child in module.children():
            if hasattr(child, "init_weights") and not getattr(child, "is_init", False):
                child.init_weights()  # type: ignore[operator]
                child.is_init = True  # type: ignore[assignment]
        state = get_state_dict(read_weights(self.checkpoint))
        _require_same_blocks(module, state, self.checkpoint)
        mismatch = load_matching_weights(module, state)
        # mmcv's deformable layers initialize `conv_offset` to zero, and report it as missing.
        missing = [key for key in mismatch.missing if ".conv_offset." not in key]
        if any(mismatch := Mismatch(missing, [], mismatch.wrong_shape)):
            raise UserError(f"{self.checkpoint} does not match {type(module).__name__}: {mismatch}")
        print_log(f"Backbone weights: {self.checkpoint}", "current")


def validate_pretrained_depth(backbone: nn.Module) -> None:
    """Raise `UserError` if `backbone.init_cfg` names the weights of a ResNet of another depth.

    mmengine's `Pretrained` initializer would load such weights partially, without an error.
    """
    init_cfg = getattr(backbone, "init_cfg", None)
    is_pretrained = isinstance(init_cfg, dict) and get_type_name(init_cfg) == "Pretrained"
    if init_cfg and is_pretrained and hasattr(backbone, "res_layers"):
        prefix = (init_cfg.get("prefix") or "").rstrip(".") + "."
        state = get_state_dict(read_weights(init_cfg["checkpoint"]))
        state = {key.removeprefix(prefix): value for key, value in state.items()}
        _require_same_blocks(backbone, state, init_cfg["checkpoint"])


def _require_same_blocks(backbone: nn.Module, state: dict[str, Tensor], name: str) -> None:
    """Raise `UserError` if a stage's block or convolution count differs from that in `state`."""
    expected, actual = _count_blocks(backbone.state_dict()), _count_blocks(state)
    for stage in sorted(expected.keys() & actual.keys()):
        if expected[stage] != actual[stage]:
            raise UserError(
                f"{name} does not match {type(backbone).__name__}: {stage} has {actual[stage][0]} "
                f"blocks of {actual[stage][1]} convolutions in the file, but {expected[stage][0]} "
                f"blocks of {expected[stage][1]} in the model. Check model.backbone.depth"
            )


def _count_blocks(keys: Iterable[str]) -> dict[str, tuple[int, int]]:
    """Return (block count, convolutions per block) by the name of each ResNet stage in `keys`."""
    counts: dict[str, tuple[int, int]] = {}
    for key in keys:
        if match := re.match(r"(layer\d)\.(\d+)\.conv(\d)\.", key):
            size = int(match[2]) + 1, int(match[3])
            counts[match[1]] = max(counts.get(match[1], size), size)
    return counts


def prefer_hugging_face(backbone: ConfigNode) -> None:
    """Replace `torchvision://resnet*` in `backbone["init_cfg"]` by its Hugging Face copy."""
    init_cfg = backbone.get("init_cfg")
    if isinstance(init_cfg, dict) and init_cfg.get("checkpoint") in _HUGGING_FACE_COPIES:
        init_cfg["checkpoint"] = _HUGGING_FACE_COPIES[init_cfg["checkpoint"]]
