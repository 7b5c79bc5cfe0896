"""Run a model for analysis, also during training, without side effects."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

# Reentrant gradient checkpointing does not support `torch.autograd.grad`. These attributes enable
# it in mmdet, Swin Transformer, timm and transformers.
_CHECKPOINTING_FLAGS = "with_cp", "use_checkpoint", "grad_checkpointing", "gradient_checkpointing"


@contextlib.contextmanager
def preserve_model_state(model: nn.Module) -> Iterator[None]:
    """Put `model` in evaluation mode. On exit, restore its modes and buffers and the RNG states."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        devices = {parameter.device.index for parameter in model.parameters() if parameter.is_cuda}
        stack.enter_context(torch.random.fork_rng(devices))
        for module in model.modules():
            # `eval()` is not called, because models override `train()` to freeze layers.
            attributes = vars(module)
            flags = [name for name in ("training", *_CHECKPOINTING_FLAGS) if attributes.get(name)]
            buffers = {k: b if b is None else b.clone() for k, b in module._buffers.items()}
            saved_names = "training", "_buffers", *flags
            stack.callback(attributes.update, {k: attributes[k] for k in saved_names})
            attributes.update(dict.fromkeys(flags, False), _buffers=buffers)
        yield


def run_dense_forward(model: nn.Module, image: Tensor) -> Tensor | tuple[Tensor, ...]:
    """Run `model` on `image`, and return the output.

    For an mmdet detector, run only the backbone, the neck and the dense head, and return the
    feature maps.
    """
    extract_features = getattr(model, "extract_feat", None)
    head = getattr(model, "rpn_head", None) or getattr(model, "bbox_head", None)
    is_segmentor = head is None and hasattr(model, "seg_head")
    if extract_features is None or not hasattr(model, "backbone") or is_segmentor:
        return model(image)
    feature_maps = extract_features(image)
    # The class is matched by name, because this package must not import mmdet.
    if head is not None and any(cls.__name__ == "BaseDenseHead" for cls in type(head).__mro__):
        head(feature_maps)
    return feature_maps
