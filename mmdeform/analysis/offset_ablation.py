"""Disable the offsets of a trained model, to measure their effect on its accuracy."""

from collections.abc import Sequence

from torch import nn

from ..errors import UserError
from ..nn.layer_patterns import match_layer_names
from .layer_adapters import create_adapters


def find_deformable_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the deformable layers of `model`, by name."""
    return {name: adapter.layer for name, adapter in create_adapters(model).items()}


def disable_offsets(model: nn.Module, layers: bool | str | Sequence[str] | None) -> list[str]:
    """Zero the offsets of `layers` in `model`, and return the names of the affected layers.

    `layers` is True for all deformable layers, or name patterns as in `make_deformable`. Weights
    and modulation masks are unchanged.
    """
    if not layers:
        return []
    adapters = create_adapters(model)
    if not adapters:
        raise UserError("--no-offsets requires a model with at least one deformable layer")
    selected_names = []
    for pattern in ["*"] if layers is True else [layers] if isinstance(layers, str) else layers:
        if not (names := match_layer_names(adapters, pattern)):
            raise UserError(
                f"--no-offsets {pattern!r} matches no deformable layer. Deformable layers: "
                f"{', '.join(adapters)}"
            )
        selected_names += [name for name in names if name not in selected_names]
    for name in selected_names:
        adapters[name].disable_offsets()
    return selected_names
