"""Time whole deformable models against their non-deformable baselines."""

import copy
from collections.abc import Callable

import torch
from mmdet.registry import MODELS
from mmdet.testing import demo_mm_inputs
from mmengine import MMLogger, init_default_scope
from mmengine.optim import build_optim_wrapper
from timing import measure_interleaved, print_table, report_ratio

from mmdeform.config import read_config
from mmdeform.config.task import set_class_count
from mmdeform.utils.memory import retain_freed_memory

FASTER_RCNN = (
    "mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py",
    "mmdet::dcn/faster-rcnn_r50-dconv-c3-c5_fpn_1x_coco.py",
)
RFCN, SMALL_RFCN = ("rfcn", "rfcn_dcn"), ("small/rfcn", "small/rfcn_dcn")
# Name, the two configs, the image size, and whether to train. All have COCO's 80 classes.
CPU_MODELS = [
    ("Faster R-CNN, training step", FASTER_RCNN, (480, 640), True),
    ("Faster R-CNN, inference", FASTER_RCNN, (480, 640), False),
    ("R-FCN, training step", RFCN, (600, 800), True),
    ("R-FCN, inference", RFCN, (600, 800), False),
    ("Small R-FCN, training step", SMALL_RFCN, (256, 256), True),
]
GPU_MODELS = [("Faster R-CNN", FASTER_RCNN, (800, 1344)), ("R-FCN", RFCN, (600, 1000))]


def create_step(
    config: str,
    size: tuple[int, int],
    training: bool,
    batch_size: int | None = None,
    device: str = "cpu",
    precision: str = "float32",
) -> Callable[[], object]:
    """Return a function that runs a training or test step of the model in `config`.

    The model has random weights, and offsets of about one pixel.
    """
    torch.manual_seed(0)
    cfg = read_config(config, {"optim_wrapper.optimizer.lr": 0, "model.backbone.init_cfg": None})
    set_class_count(cfg.model, 80)
    model = MODELS.build(cfg.model)
    model.init_weights()
    model.to(device).train(training)
    for name, parameter in model.named_parameters():
        if name.endswith("conv_offset.bias"):
            torch.nn.init.normal_(parameter)
        elif name.endswith(("bn2.weight", "bn3.weight")):  # Zero would make gradients zero too.
            torch.nn.init.constant_(parameter, 0.5)
    if precision != "float32":
        cfg.optim_wrapper.update(type="AmpOptimWrapper", dtype=precision)
    optimizer = build_optim_wrapper(model, cfg.optim_wrapper)
    batch_size = batch_size or cfg.train_dataloader.batch_size
    batch = demo_mm_inputs(batch_size, [[3, *size]] * batch_size, num_items=[8] * batch_size)
    batch = model.data_preprocessor.cast_data(batch)

    @torch.set_grad_enabled(training)
    def run_step() -> object:
        data = copy.deepcopy(batch)
        return model.train_step(data, optimizer) if training else model.test_step(data)

    return run_step


def main() -> None:
    retain_freed_memory()  # As the commands do.
    rows = []
    for name, configs, size, training in CPU_MODELS:
        batch_size = None if configs == SMALL_RFCN else 1
        steps = [create_step(config, size, training, batch_size) for config in configs]
        baseline, deformable = measure_interleaved(*steps, seconds=12, max_repeats=15)
        rows.append([name, f"{size[1]}×{size[0]}", f"{baseline:.2f}", f"{deformable:.2f}"])
        report_ratio(f"{name}: time relative to the baseline", deformable / baseline, maximum=1.15)
    print_table(["Seconds", "Image", "Baseline", "Deformable"], rows)


init_default_scope("mmdet")
MMLogger.get_instance("benchmark", log_level="ERROR")
if __name__ == "__main__":
    main()
