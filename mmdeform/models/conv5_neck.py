"""The papers' neck: the RPN reads conv4, and the RoI head reads conv5 with fewer channels."""

from collections.abc import Sequence

from mmdet.registry import MODELS
from mmdet.utils import OptMultiConfig
from mmengine.model import BaseModule
from torch import Tensor, nn

from .gain import GainMixin


@MODELS.register_module()
class Conv5Neck(BaseModule, GainMixin):
    """A neck that maps (..., conv4, conv5) to (`gain` · ReLU(1×1 convolution of conv5), conv4).

    mmdet's RoI extractors read the first output, and `Conv4RPNHead` reads the last output. If the
    input contains only conv5, the conv4 output is omitted.
    """

    def __init__(
        self, in_channels: int, out_channels: int, init_cfg: OptMultiConfig = None, gain: float = 3
    ) -> None:
        # With std=0.01 and gain=1, R-FCN's head converges very slowly on torchvision's conv5.
        super().__init__(init_cfg or dict(type="Kaiming", layer="Conv2d", mode="fan_in"))
        self.conv = nn.Conv2d(in_channels, out_channels, 1)
        self.register_gain(gain)

    def forward(self, stages: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return self.gain * self.conv(stages[-1]).relu_(), *stages[-2:-1]
