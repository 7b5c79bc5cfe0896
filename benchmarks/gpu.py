"""Time every operator and whole models on a GPU, against each installed peer library.

GPU time is the sum of the kernels' durations, and wall time includes the host's overhead.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from statistics import geometric_mean, median
from typing import NamedTuple

import inputs
import peers
import torch
from inputs import ConvLayer, format_shape
from peers import Contender
from timing import print_table, report_ratio
from torch.profiler import ProfilerActivity, profile

CONVOLUTIONS = [
    ConvLayer((2, 128, 100, 168)),
    ConvLayer((2, 256, 50, 84)),
    ConvLayer((2, 512, 25, 42)),
    ConvLayer((1, 512, 38, 63), offset_groups=4),
    ConvLayer((16, 256, 50, 84)),
    ConvLayer((4, 64, 180, 320), offset_groups=8),
]
ATTENTIONS = [(2, None), (2, 900), (16, 300)]  # Batch size and queries; None for an encoder.
AGGREGATIONS = [(64, 56, 56, 128), (64, 14, 14, 512), (1, 200, 320, 128), (2, 50, 80, 512)]
# Input shape, stride, RoIs, offset groups and sampling ratio.
POOLINGS = {
    "RoI pooling": [((2, 256, 100, 168), 8, 1024, groups, 0) for groups in (0, 1)],
    "PS-RoI pooling": [((1, 3969, 38, 63), 16, 300, groups, 4) for groups in (0, 81)],
}
CUDNN = "cuDNN (not deformable)"


class Case(NamedTuple):
    operator: str
    name: str
    bind_contenders: Callable[[], dict[str, Contender]]


class Measurement(NamedTuple):
    gpu_us: float
    wall_us: float
    peak_mb: float


def bind_convolution(layer: ConvLayer, dtype: torch.dtype, layout: torch.memory_format) -> dict:
    operands = inputs.create_conv_operands(layer._replace(modulated=True), dtype, layout)
    standard = peers.bind_arguments(torch.conv2d, operands[0], operands[2], padding=1)
    return peers.bind_convolutions(*operands, 1, 1) | {CUDNN: standard}


def bind_attention(batch_size: int, query_count: int | None, dtype: torch.dtype) -> dict:
    operands = inputs.create_attention_operands((800, 1333), batch_size, query_count, dtype=dtype)
    return peers.bind_attentions(*operands)


def bind_aggregation(shape: tuple[int, ...], dtype: torch.dtype) -> dict:
    return peers.bind_aggregations(
        *inputs.create_aggregation_operands(shape, shape[3] // 32, dtype)
    )


def bind_pooling(pooling: tuple, sensitive: bool, dtype: torch.dtype) -> dict:
    operands = inputs.create_pooling_operands(*pooling[:4], dtype)
    return peers.bind_poolings(*operands, 1 / pooling[1], pooling[4], sensitive)


def iterate_cases() -> Iterator[Case]:
    for dtype in (torch.float32, torch.float16):
        precision = str(dtype).removeprefix("torch.")
        for layout, label in (
            (torch.channels_last, "channels-last"),
            (torch.contiguous_format, "NCHW"),
        ):
            for layer in CONVOLUTIONS:
                bind = partial(bind_convolution, layer, dtype, layout)
                yield Case(f"Convolution, {label}, {precision}", layer.format_name(), bind)
        for batch_size, query_count in ATTENTIONS:
            name = f"batch {batch_size}, {query_count or 'encoder'} queries"
            bind = partial(bind_attention, batch_size, query_count, dtype)
            yield Case(f"Attention, {precision}", name, bind)
        for shape in AGGREGATIONS:
            bind = partial(bind_aggregation, shape, dtype)
            yield Case(f"DCNv3/v4, {precision}", format_shape(shape), bind)
        for operator, poolings in POOLINGS.items():
            for pooling in poolings:
                bind = partial(bind_pooling, pooling, operator.startswith("PS"), dtype)
                yield Case(f"{operator}, {precision}", f"{pooling[3]} offset groups", bind)


def profile_kernels(step: Callable[[], object], repeats: int = 5) -> dict[str, float]:
    """Return the microseconds per step of each GPU kernel."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(repeats):
            step()
        torch.cuda.synchronize()
    durations: dict[str, float] = defaultdict(float)
    for event in profiler.profiler.kineto_results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA:
            durations[event.name()] += event.duration_ns() / 1e3 / repeats
    return durations


def measure_step(step: Callable[[], object], repeats: int = 8) -> Measurement:
    step()
    torch.cuda.reset_peak_memory_stats()
    allocated, wall_times = torch.cuda.memory_allocated(), []
    for _ in range(3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            step()
        torch.cuda.synchronize()
        wall_times.append((time.perf_counter() - start) / repeats * 1e6)
    peak_mb = (torch.cuda.max_memory_allocated() - allocated) / 2**20
    return Measurement(sum(profile_kernels(step).values()), median(wall_times), peak_mb)


def format_measurement(measurement: Measurement | None) -> str:
    return " / ".join(f"{value:.0f}" for value in measurement) if measurement else "-"


def benchmark_operators() -> None:
    results: dict[str, dict[str, dict[str, Measurement]]] = defaultdict(dict)
    for case in iterate_cases():
        with torch.device("cuda"):
            contenders = case.bind_contenders()
        row = results[case.operator][case.name] = {}
        for name, contender in contenders.items():
            try:
                row[name] = measure_step(contender.create_step())
            except Exception as error:
                if name == "mmdeform":
                    raise
                print(f"Skipped {name} for {case.operator}, {case.name}: {str(error)[:120]}")
    print("With backward. Each cell is GPU µs / wall µs / peak MB.")
    for operator, rows in results.items():
        names = list({name: None for row in rows.values() for name in row})
        cells = [
            [key, *(format_measurement(row.get(n)) for n in names)] for key, row in rows.items()
        ]
        print_table([operator, *names], cells)
        for index, clock in enumerate(["GPU time", "wall time"]):
            report_goals(
                f"{operator}, {clock}",
                [{n: m[index] for n, m in row.items()} for row in rows.values()],
            )


def report_goals(title: str, rows: list[dict[str, float]]) -> None:
    """Print the speed-ups and their goals. `rows` has one {contender: time} dict per shape."""
    peer_times = [[t for name, t in row.items() if name not in ("mmdeform", CUDNN)] for row in rows]
    if speedups := [min(times) / row["mmdeform"] for times, row in zip(peer_times, rows) if times]:
        report_ratio(
            f"{title}: speed-up over the fastest peer", geometric_mean(speedups), minimum=2
        )
        report_ratio(f"{title}: lowest speed-up", min(speedups), minimum=1)
    if CUDNN in rows[0] and "float16" in title:
        ratio = geometric_mean(row["mmdeform"] / row[CUDNN] for row in rows)
        report_ratio(f"{title}: time relative to cuDNN", ratio, maximum=2)


def benchmark_models() -> None:
    import baselines  # Imports mmdet, which the operators' benchmark does not need.

    rows = []
    for name, configs, size in baselines.GPU_MODELS:
        for precision in ("float32", "bfloat16"):
            steps = [
                baselines.create_step(config, size, True, 2, "cuda", precision)
                for config in configs
            ]
            for step in 3 * steps:
                step()
            baseline, deformable = (measure_step(step, repeats=5) for step in steps)
            rows.append([f"{name}, {precision}", *map(format_measurement, (baseline, deformable))])
            ratio = deformable.wall_us / baseline.wall_us
            report_ratio(
                f"{rows[-1][0]}: training step relative to the baseline", ratio, maximum=1.1
            )
    print_table(["GPU µs / wall µs / peak MB", "Baseline", "Deformable"], rows)


def main() -> None:
    parts = dict(operators=benchmark_operators, models=benchmark_models)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts, help="default: both")
    selected = parser.parse_args().parts or parts
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark requires a CUDA GPU")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for part in selected:
        # Peers multiply in cuBLAS, so enable TF32 there, as cuDNN does by default. Models keep the
        # defaults.
        torch.backends.cuda.matmul.allow_tf32 = part == "operators"
        parts[part]()


if __name__ == "__main__":
    main()
