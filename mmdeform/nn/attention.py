"""Multi-scale deformable attention, with Deformable DETR's arguments and parameter names."""

import math
from collections.abc import Sequence
from typing import Unpack

import torch
from torch import Tensor, nn

from ..ops import deform_attention
from ..ops.attention import convert_spatial_shapes
from .common import FactoryKwargs, format_attributes, reset_projection


class MultiScaleDeformableAttention(nn.Module):
    """The multi-scale deformable attention layer `MSDeformAttn` (Zhu et al. 2021).

    Each of `n_heads` heads samples `n_points` locations on each of `n_levels` feature maps.
    """

    def __init__(
        self,
        d_model: int = 256,
        n_levels: int = 4,
        n_heads: int = 8,
        n_points: int = 4,
        **factory: Unpack[FactoryKwargs],
    ) -> None:
        super().__init__()
        if n_heads < 1 or d_model % n_heads:
            raise ValueError(f"n_heads={n_heads} must be positive and divide d_model={d_model}")
        self.d_model, self.n_levels = d_model, n_levels
        self.n_heads, self.n_points = n_heads, n_points
        sample_count = n_heads * n_levels * n_points
        self.sampling_offsets = nn.Linear(d_model, 2 * sample_count, **factory)
        self.attention_weights = nn.Linear(d_model, sample_count, **factory)
        self.value_proj = nn.Linear(d_model, d_model, **factory)
        self.output_proj = nn.Linear(d_model, d_model, **factory)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialize the parameters as Deformable DETR does.

        Each head samples in one direction, with equally weighted points 1 to `n_points` pixels
        away.
        """
        angles = torch.arange(self.n_heads, device="cpu") * (2 * math.pi / self.n_heads)
        directions = torch.stack([angles.cos(), angles.sin()], 1)
        directions /= directions.abs().amax(1, keepdim=True)
        distances = torch.arange(1, self.n_points + 1, device="cpu")[:, None]
        bias = self.sampling_offsets.bias.view(self.n_heads, self.n_levels, self.n_points, 2)
        bias.copy_(directions[:, None, None] * distances)
        for parameter in (self.sampling_offsets.weight, *self.attention_weights.parameters()):
            parameter.zero_()
        reset_projection(self.value_proj)
        reset_projection(self.output_proj)

    _reset_parameters = reset_parameters  # Deformable DETR's transformer calls this name.

    def forward(
        self,
        query: Tensor,
        reference_points: Tensor,
        input_flatten: Tensor,
        input_spatial_shapes: Tensor | Sequence[Sequence[int]],
        input_level_start_index: Tensor | None = None,
        input_padding_mask: Tensor | None = None,
    ) -> Tensor:
        """Return the attended features, [batch, queries, d_model]. The batch axis is optional.

        Args:
            query: [batch, queries, d_model].
            reference_points: [batch, queries, levels, 2 or 4]: (x, y) or (x, y, width, height),
                as fractions of the feature map size.
            input_flatten: [batch, pixels, d_model], the flattened and concatenated levels.
            input_spatial_shapes: [levels, (height, width)].
            input_level_start_index: ignored, because `input_spatial_shapes` determines the indices.
            input_padding_mask: [batch, pixels], True for padding pixels.
        """
        if reference_points.dim() != query.dim() + 1 or reference_points.shape[-1] not in (2, 4):
            raise ValueError(
                "reference_points must be [batch, queries, levels, 2 or 4], without the batch "
                f"axis if query is unbatched, got {list(reference_points.shape)} for "
                f"query {list(query.shape)}"
            )
        value = self.value_proj(input_flatten)
        if input_padding_mask is not None:
            value = value.masked_fill(input_padding_mask[..., None], 0)
        # Use `reshape`, because the TorchScript exporter freezes the sizes after `unflatten`.
        value = value.reshape(*value.shape[:-1], self.n_heads, self.d_model // self.n_heads)
        shapes = convert_spatial_shapes(
            input_spatial_shapes, value if value.dim() == 4 else value[None]
        )
        if shapes.shape[0] != self.n_levels:
            raise ValueError(
                f"input_spatial_shapes must have n_levels={self.n_levels} rows, got "
                f"{shapes.shape[0]}"
            )
        sample_shape = *query.shape[:-1], self.n_heads, self.n_levels, self.n_points
        logits = self.attention_weights(query).reshape(
            *sample_shape[:-2], self.n_levels * self.n_points
        )
        weights = logits.softmax(-1).reshape(sample_shape)
        offsets = self.sampling_offsets(query).reshape(*sample_shape, 2)
        # Half precision cannot resolve a fraction of a pixel on a large feature map.
        reference = reference_points.to(torch.promote_types(reference_points.dtype, torch.float32))
        reference = reference[..., None, :, None, :]
        if reference.shape[-1] == 2:
            sizes = shapes.to(reference).flip(1)
            locations = reference + offsets / sizes[:, None]
        else:
            step = reference[..., 2:] / (2 * self.n_points)
            locations = torch.addcmul(reference[..., :2], offsets, step)
        if query.dim() == 2:
            output = deform_attention(value[None], shapes, locations[None], weights[None])[0]
        else:
            output = deform_attention(value, shapes, locations, weights)
        return self.output_proj(output)

    def extra_repr(self) -> str:
        return format_attributes(self, "d_model n_levels n_heads n_points")
