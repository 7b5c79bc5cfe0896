"""Time attention against mmcv's torch implementation, and DCNv3 against `grid_sample`."""

import inputs
import mmcv.ops  # noqa: F401  Must precede the module that patches it.
import peers
import torch
from operators import PASSES, compute_speedup, measure_contenders, print_times
from timing import report_ratio
from torch import Tensor
from torch.nn.functional import grid_sample

from mmdeform.compat.mmcv_operators import upstream_attention

# Image size, batch size, queries (None for an encoder), heads and channels per head.
ATTENTIONS = {
    "Encoder, 640×480": ((480, 640), 1, None, 8, 32),
    "Decoder, 640×480, 300 queries": ((480, 640), 1, 300, 8, 32),
    "Decoder, 1333×800, 900 queries": ((800, 1333), 1, 900, 8, 32),
    "Decoder, 900×700, batch 2, 500 queries, untuned": ((700, 900), 2, 500, 8, 32),
}
# InternImage-T's stages at 224 pixels, and InternImage-S's second stage at an untuned size.
AGGREGATIONS = [
    (4, 56, 56, 64),
    (4, 28, 28, 128),
    (4, 14, 14, 256),
    (4, 7, 7, 512),
    (2, 45, 61, 160),
]


def aggregate_by_grid_sample(input: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
    """Return the 3×3 aggregation of `input` with padding 1, computed with `grid_sample`."""
    batch, height, width, channels = input.shape
    groups, steps = mask.shape[3] // 9, torch.arange(-1.0, 2)
    pixels = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1)
    points = (
        pixels[:, None, None]
        + torch.cartesian_prod(steps, steps)
        + offset.view(batch, -1, groups, 9, 2)
    )
    grid = ((2 * points + 1) / torch.tensor([width, height]) - 1).transpose(1, 2).flatten(0, 1)
    planes = input.permute(0, 3, 1, 2).reshape(batch * groups, -1, height, width)
    weights = mask.view(batch, -1, groups, 9).transpose(1, 2).reshape(batch * groups, 1, -1, 9)
    sums = (grid_sample(planes, grid, align_corners=False) * weights).sum(3)
    return sums.view(batch, channels, height, width).permute(0, 2, 3, 1).contiguous()


def main() -> None:
    torch.manual_seed(0)
    cases = {}
    for name, sizes in ATTENTIONS.items():
        operands = inputs.create_attention_operands(*sizes)
        reference = peers.bind_arguments(upstream_attention, *operands)
        cases[name] = reference, peers.bind_attentions(*operands), 12
    for shape in AGGREGATIONS:
        operands = inputs.create_aggregation_operands(shape, shape[3] // 16)
        reference = peers.bind_arguments(aggregate_by_grid_sample, *operands)
        cases[f"DCNv3, {inputs.format_shape(shape)}"] = (
            reference,
            peers.bind_aggregations(*operands),
            8,
        )
    rows = {}
    for name, (reference, contenders, goal) in cases.items():
        torch.testing.assert_close(
            contenders["mmdeform"].call(), reference.call(), rtol=1e-3, atol=1e-3
        )
        times = rows[name] = measure_contenders(dict(torch=reference) | contenders, warm_each=True)
        for index, title in enumerate(PASSES):
            speedup = times["torch"][index] / times["mmdeform"][index]
            report_ratio(f"{name}, {title}: speed-up over torch", speedup, minimum=goal)
        report_ratio(
            f"{name}: speed-up over the fastest peer", compute_speedup(times, 1), minimum=2
        )
    print_times("Weighted sums", rows)


if __name__ == "__main__":
    main()
