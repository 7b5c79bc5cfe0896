"""Time transformers' models before and after `replace_operators`, and a deformable ConvNeXt-T."""

import argparse
import copy
from functools import partial

import torch
import torchvision
import transformers
from timing import measure_interleaved, print_table, report_ratio
from torch import Tensor, nn

from mmdeform import make_deformable, replace_operators

# The prefix of each model's classes in transformers, and its input size.
MODELS = {
    "DeformableDetr": (480, 640),
    "RTDetr": (480, 640),
    "RTDetrV2": (480, 640),
    "DFine": (480, 640),
    "Mask2Former": (384, 384),
    "GroundingDino": (320, 448),
}


def create_model(prefix: str) -> nn.Module:
    """Return the model with its default config and random weights."""
    kwargs = {}
    if prefix == "DeformableDetr":  # The default backbone config is read from the Hugging Face Hub.
        kwargs["backbone_config"] = transformers.ResNetConfig(out_indices=[2, 3, 4])
    config = getattr(transformers, f"{prefix}Config")(**kwargs)
    return getattr(transformers, f"{prefix}Model")(config).eval()


@torch.inference_mode()
def measure_inference(baseline: nn.Module, replaced: nn.Module, inputs: dict) -> list[float]:
    return measure_interleaved(partial(baseline, **inputs), partial(replaced, **inputs), seconds=2)


def benchmark_transformers(prefixes: list[str]) -> None:
    rows = []
    for prefix in prefixes:
        baseline = create_model(prefix)
        replaced = copy.deepcopy(baseline)
        replace_operators(replaced)
        inputs = dict(pixel_values=torch.randn(1, 3, *MODELS[prefix]))
        if prefix == "GroundingDino":
            inputs["input_ids"] = torch.tensor([[101, 1037, 4937, 1012, 102]])  # "a cat."
        before, after = measure_inference(baseline, replaced, inputs)
        size = "{1}×{0}".format(*MODELS[prefix])
        rows.append(
            [prefix, size, round(1e3 * before), round(1e3 * after), f"{before / after:.2f}"]
        )
        if prefix == "DeformableDetr":
            report_ratio("Deformable DETR, inference: speed-up", before / after, minimum=2)
    print_table(["Model", "Image", "Before, ms", "After, ms", "Speed-up"], rows)


def run_training_step(model: nn.Module, optimizer: torch.optim.Optimizer, images: Tensor) -> None:
    optimizer.zero_grad()
    model(images).logsumexp(1).mean().backward()
    optimizer.step()


def benchmark_convnext() -> None:
    baseline, images = torchvision.models.convnext_tiny(), torch.randn(4, 3, 224, 224)
    deformable = make_deformable(copy.deepcopy(baseline), ["features.5", "features.7"])
    for name, parameter in deformable.named_parameters():
        if name.endswith("conv_offset.bias"):
            nn.init.normal_(parameter)  # Offsets of about one pixel, as after training.
    models = baseline, deformable
    counts = [sum(parameter.numel() for parameter in model.parameters()) for model in models]
    steps = [
        partial(run_training_step, model, torch.optim.AdamW(model.parameters(), 1e-5), images)
        for model in models
    ]
    times = measure_interleaved(*steps, seconds=4)
    report_ratio(
        "ConvNeXt-T, last two stages deformed: parameters", counts[1] / counts[0], maximum=1.1
    )
    report_ratio(
        "ConvNeXt-T, last two stages deformed: training step", times[1] / times[0], maximum=1.5
    )
    rows = [
        [name, f"{count / 1e6:.1f}", round(1e3 * seconds)]
        for name, count, seconds in zip(("Baseline", "Deformable"), counts, times)
    ]
    print_table(["ConvNeXt-T, 4×224×224", "Parameters, M", "Training step, ms"], rows)


def main() -> None:
    names = [*MODELS, "ConvNeXt"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", choices=names, help="default: all")
    selected = parser.parse_args().models or names
    torch.manual_seed(0)
    if prefixes := [name for name in selected if name in MODELS]:
        benchmark_transformers(prefixes)
    if "ConvNeXt" in selected:
        benchmark_convnext()


if __name__ == "__main__":
    main()
