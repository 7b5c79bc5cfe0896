"""Types and initializers that the layers share."""

from typing import TypedDict, Unpack

import torch
from torch import Tensor, nn
from torch.types import Device

StateDict = dict[str, Tensor]


class FactoryKwargs(TypedDict, total=False):
    """The keyword arguments with which torch's layers allocate their parameters."""

    device: Device
    dtype: torch.dtype | None


def reset_projection(layer: nn.Linear) -> None:
    """Initialize the weight of `layer` with Xavier's uniform distribution, and its bias to zero."""
    nn.init.xavier_uniform_(layer.weight)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)


def create_projection(
    channels: int, bias: bool = True, **factory: Unpack[FactoryKwargs]
) -> nn.Linear:
    """Return a linear layer from `channels` to `channels`, initialized by `reset_projection`."""
    layer = nn.Linear(channels, channels, bias, **factory)
    reset_projection(layer)
    return layer


def format_attributes(module: nn.Module, names: str) -> str:
    """Return "name=value, ..." for the space-separated attribute `names` of `module`."""
    return ", ".join(f"{name}={getattr(module, name)!r}" for name in names.split())
