"""A constant factor that scales torchvision's small activations for a newly initialized layer."""

from typing import Any

import torch
from torch import Tensor, nn

from ..nn.common import StateDict


class GainMixin(nn.Module):
    """A mixin that adds a `gain` buffer, which loads as 1 from a state dict that lacks `gain`."""

    gain: Tensor

    def register_gain(self, gain: float) -> None:
        self.register_buffer("gain", torch.tensor(float(gain)))

    def _load_from_state_dict(self, state: StateDict, prefix: str, *args: Any) -> None:
        if any(key.startswith(prefix) for key in state):
            state.setdefault(f"{prefix}gain", torch.ones(()))
        super()._load_from_state_dict(state, prefix, *args)
