"""Time convolution and pooling on the CPU, against each installed peer and standard `conv2d`."""

from statistics import geometric_mean

import inputs
import peers
import torch
from inputs import ConvLayer
from peers import Contender
from timing import measure_interleaved, print_table, report_ratio

# ResNet-50's 3×3 layers on an 800×1344 image, and the papers' conv5 on 600×1000.
RESNET = [
    ConvLayer((1, 128, 100, 168)),
    ConvLayer((1, 256, 50, 84)),
    ConvLayer((1, 256, 100, 168), stride=2),
    ConvLayer((2, 512, 25, 42), modulated=True),
    ConvLayer((1, 512, 38, 63), dilation=2, offset_groups=4),
]
UNTUNED = [
    ConvLayer((1, 176, 59, 83)),
    ConvLayer((2, 288, 33, 41), modulated=True, filters=224),
    ConvLayer((3, 160, 66, 54), stride=2),
    ConvLayer((1, 576, 23, 35), offset_groups=2),
]
# Each group of layers, with its maximum time ratios to `conv2d`, forward and with backward.
LAYER_GROUPS = {
    "ResNet's layers": (RESNET, (1.15, 1.25)),
    "Untuned dense layers": (UNTUNED, (1.15, 1.25)),
    "Narrow layers": ([ConvLayer((2, 48, 80, 80)), ConvLayer((1, 96, 75, 100))], (1.25, 1.4)),
    "Depthwise layers": (
        [
            ConvLayer((1, 256, 50, 84), groups=256),
            ConvLayer((2, 144, 61, 47), groups=144, modulated=True),
        ],
        (4, 4),
    ),
    "Grouped layers": ([ConvLayer((1, 512, 50, 84), groups=32)], None),
    "Small layers": (
        [
            ConvLayer((1, 3, 224, 224), filters=32),
            ConvLayer((1, 16, 8, 8)),
            ConvLayer((1, 12, 7, 10)),
        ],
        None,
    ),
}
PASSES = "forward", "with backward"
type Times = dict[str, tuple[float, float]]


def measure_contenders(contenders: dict[str, Contender], warm_each: bool = False) -> Times:
    """Return each contender's seconds for the forward pass, and for forward plus backward."""
    forward = [torch.no_grad()(contender.call) for contender in contenders.values()]
    both = [contender.create_step() for contender in contenders.values()]
    times = (
        measure_interleaved(*steps, seconds=0.7, warm_each=warm_each) for steps in (forward, both)
    )
    return dict(zip(contenders, zip(*times)))


def print_times(title: str, rows: dict[str, Times]) -> None:
    names = list({name: None for row in rows.values() for name in row})
    cells = [
        [key, *(" / ".join(f"{1e3 * t:.3g}" for t in row.get(name, ())) for name in names)]
        for key, row in rows.items()
    ]
    print_table([f"{title}: ms, forward / with backward", *names], cells)


def compute_speedup(times: Times, index: int) -> float:
    """Return the speed-up over the fastest peer, for `PASSES[index]`."""
    peer_times = [pair[index] for name, pair in times.items() if name not in ("mmdeform", "conv2d")]
    return min(peer_times) / times["mmdeform"][index]


def measure_layer(layer: ConvLayer) -> Times:
    operands, steps = inputs.create_conv_operands(layer), (layer.stride, layer.dilation)
    standard = peers.bind_arguments(
        torch.conv2d, operands[0], operands[2], None, *steps, layer.dilation, layer.groups
    )
    return measure_contenders(dict(conv2d=standard) | peers.bind_convolutions(*operands, *steps))


def benchmark_convolutions() -> None:
    for title, (layers, limits) in LAYER_GROUPS.items():
        rows = {layer.format_name(): measure_layer(layer) for layer in layers}
        print_times(title, rows)
        for index, name in enumerate(PASSES):
            if limits:
                ratio = geometric_mean(
                    t["mmdeform"][index] / t["conv2d"][index] for t in rows.values()
                )
                report_ratio(
                    f"{title}, {name}: time relative to conv2d", ratio, maximum=limits[index]
                )
            lowest = min(compute_speedup(times, index) for times in rows.values())
            goal = 1 if title == "Small layers" else 2
            report_ratio(
                f"{title}, {name}: lowest speed-up over the fastest peer", lowest, minimum=goal
            )


def benchmark_poolings() -> None:
    """Pool 300 RoIs from a 600×1000 image at stride 16."""
    rows = {}
    for name, channels, offset_groups, sampling_ratio in (
        ("RoI, 256 channels", 256, 1, 0),
        ("PS-RoI, 81 classes, shared offsets", 81 * 49, 1, 4),
        ("PS-RoI, 81 classes, per-class offsets", 81 * 49, 81, 4),
    ):
        operands = inputs.create_pooling_operands((1, channels, 38, 63), 16, 300, offset_groups)
        contenders = peers.bind_poolings(*operands, 1 / 16, sampling_ratio, name.startswith("PS"))
        rows[name] = measure_contenders(contenders)
        report_ratio(f"{name}, with backward: speed-up", compute_speedup(rows[name], 1), minimum=2)
    print_times("Pooling", rows)


if __name__ == "__main__":
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    benchmark_convolutions()
    benchmark_poolings()
