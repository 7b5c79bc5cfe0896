"""Zero-initialized layers that predict offsets.

mmengine's `init_cfg` selects a module by the names of its class and its direct bases. These
layers have an intermediate base class, so `layer="Conv2d"` and `layer="Linear"` skip them.
"""

from torch import nn


class _ZeroConv(nn.Conv2d):
    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter)


class _ZeroLinear(nn.Linear):
    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter)


class OffsetConv(_ZeroConv):
    """An `nn.Conv2d` whose weight and bias are initialized to zero."""


class OffsetLinear(_ZeroLinear):
    """An `nn.Linear` whose weight and bias are initialized to zero."""


def zero_offset_predictors(module: nn.Module) -> None:
    """Reset every `OffsetLinear` in `module` to zero."""
    for layer in module.modules():
        if isinstance(layer, OffsetLinear):
            layer.reset_parameters()
