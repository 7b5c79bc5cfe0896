"""Faster implementations of mmdet's RPN head."""

from collections.abc import Sequence

from mmdet.models.dense_heads import RPNHead
from mmdet.registry import MODELS
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor, nn

from ..nn.sparse_backward import SparseBackwardConv
from .gain import GainMixin


@MODELS.register_module()
class LeanRPNHead(RPNHead):
    """A faster `RPNHead` with the same parameters, proposals and gradients.

    On a CPU, the backward pass visits only the locations of sampled anchors, and NMS stops at
    `max_per_img` boxes.
    """

    def _init_layers(self) -> None:
        super()._init_layers()
        conv: nn.Module = self.rpn_conv  # type: ignore[has-type]
        if isinstance(conv, nn.Conv2d):  # With `num_convs` above 1, `conv` is a `Sequential`.
            # The meta device consumes no random numbers, so a seeded run matches `RPNHead`.
            shape = conv.in_channels, conv.out_channels, 3
            self.rpn_conv = SparseBackwardConv(*shape, padding=1, device="meta")
            self.rpn_conv.weight, self.rpn_conv.bias = conv.weight, conv.bias

    def _bbox_post_process(
        self, results: InstanceData, cfg: ConfigDict, *args: object, **kwargs: object
    ) -> InstanceData:
        if not results.scores.is_cpu:  # On a GPU, each retry would synchronize with the host.
            return super()._bbox_post_process(results, cfg, *args, **kwargs)
        # Only higher-scoring boxes can suppress a box, so a prefix of `order` usually suffices.
        order = results.scores.argsort(descending=True, stable=True)
        count = 3 * cfg.max_per_img if cfg.nms.get("type", "nms") == "nms" else len(order)
        while 0 < 2 * count < len(order):
            proposals = super()._bbox_post_process(results[order[:count]], cfg, *args, **kwargs)
            if len(proposals) == cfg.max_per_img:
                return proposals
            count *= 3
        return super()._bbox_post_process(results, cfg, *args, **kwargs)


@MODELS.register_module()
class Conv4RPNHead(LeanRPNHead, GainMixin):
    """An RPN head that reads the last input feature map, multiplied by `gain`.

    torchvision's conv4 activations have an RMS of 0.11. Without `gain`, the head's two layers,
    which are initialized with std=0.01, would get almost no gradient.
    """

    def __init__(self, *args: object, gain: float = 8, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self.register_gain(gain)

    def forward(self, x: Sequence[Tensor]) -> tuple[list[Tensor], ...]:
        return super().forward([self.gain * x[-1]])
