"""Run `train` and `test` on one config of each mmdet model family, with tiny synthetic data.

This script is not part of CI. It prints one line per family. Arguments select the families.
"""

import argparse
import contextlib
import gc
import io
import json
import shutil
import tempfile
import time
from pathlib import Path

import mmdet
from mmengine.config import Config

import mmdeform
from mmdeform.config import read_config, walk_config_nodes
from mmdeform.config.traversal import LOADERS
from mmdeform.datasets.synthetic import write_shapes

CONFIGS = Path(mmdet.__file__).parent / ".mim" / "configs"
NOT_FAMILIES = "_base_", "common", "misc"
# The smallest backbones come first.
BACKBONES = "r18", "tiny", "-t_", "mobilenet", "400MF", "w18", "r50"
CONFIG_BY_FAMILY = dict(
    cascade_rpn="cascade-rpn_faster-rcnn_r50-caffe_fpn_1x_coco.py",
    dcn="faster-rcnn_r50-dconv-c3-c5_fpn_1x_coco.py",
    deepsort="deepsort_faster-rcnn_r50_fpn_8xb2-4e_mot17train_test-mot17test.py",
    detectors="detectors_cascade-rcnn_r50_1x_coco.py",
    hrnet="faster-rcnn_hrnetv2p-w18-1x_coco.py",
    libra_rcnn="libra-faster-rcnn_r50_fpn_1x_coco.py",
    pisa="faster-rcnn_r50_fpn_pisa_1x_coco.py",
    qdtrack="qdtrack_faster-rcnn_r50_fpn_8xb2-4e_mot17halftrain_test-mot17halfval.py",
    res2net="faster-rcnn_res2net-101_fpn_2x_coco.py",
    solo="solo_r50_fpn_1x_coco.py",
    sort="sort_faster-rcnn_r50_fpn_8xb2-4e_mot17train_test-mot17test.py",
    strongsort="strongsort_yolox_x_8xb4-80e_crowdhuman-mot20train_test-mot20test.py",
)
# Maximum box counts, reduced to shorten a training step.
MAX_COUNTS = dict(max_per_img=20, max_num=20, max_proposals=20, num=16)
# Some families need an input larger than 128 pixels. None keeps the config's size.
SIZES = dict(nas_fpn=256, fpg=256, yolox=160, ddq=512, dino=512, v3det=512)
SIZES |= dict.fromkeys(["centernet", "cornernet", "centripetalnet", "ssd"])


def select_config(family: Path) -> Path:
    def get_sort_key(file: Path) -> tuple[int, int]:
        rank = next((n for n, word in enumerate(BACKBONES) if word in file.name), len(BACKBONES))
        return rank, len(file.name)

    if family.name in CONFIG_BY_FAMILY:
        return family / CONFIG_BY_FAMILY[family.name]
    return min(sorted(family.rglob("*.py")), key=get_sort_key)


def read_reduced_config(file: Path) -> Config:
    """Return the config in `file`, with random weights and a single training step."""
    cfg = read_config(file)
    for node in walk_config_nodes(cfg.model):
        if isinstance(node.get("init_cfg"), dict) and "checkpoint" in node["init_cfg"]:
            node["init_cfg"] = None
        for name in ("pretrained", "teacher_ckpt"):
            if node.get(name):
                node[name] = None
        if teacher := node.get("teacher_config"):
            node["teacher_config"] = read_config(CONFIGS.parent / teacher).to_dict()
            node["teacher_config"]["model"]["backbone"]["init_cfg"] = None
            for teacher_node in walk_config_nodes(node["teacher_config"]["model"]):
                if "num_classes" in teacher_node:
                    teacher_node["num_classes"] = 3
    limits = [cfg.model.get("train_cfg"), cfg.model.get("test_cfg")]
    for node in walk_config_nodes([] if cfg.model.type == "QueryInst" else limits):
        node.update({name: min(node[name], n) for name, n in MAX_COUNTS.items() if node.get(name)})
    for loader in filter(None, map(cfg.get, LOADERS.values())):
        loader.update(num_workers=0, persistent_workers=False)
    cfg.train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=1)
    if cfg.get("train_dataloader"):
        cfg.train_dataloader.sampler = dict(type="DefaultSampler")
    cfg.default_hooks.checkpoint = dict(type="CheckpointHook", interval=1, save_optimizer=False)
    cfg.default_hooks.report = cfg.param_scheduler = cfg.load_from = None
    cfg.log_processor = None
    return cfg


def copy_with_single_class(data: Path) -> Path:
    copy = shutil.copytree(data, data.with_name("one_class"))
    for file in copy.glob("annotations/*.json"):
        content = json.loads(file.read_text())
        content["categories"] = [dict(id=1, name="shape")]
        for annotation in content["annotations"]:
            annotation["category_id"] = 1
        file.write_text(json.dumps(content))
    return copy


def train_and_evaluate(file: Path, data: Path, work_dir: Path) -> None:
    flags = dict(data=data, size=SIZES.get(file.parent.name, 128))
    if file.parent.name == "crowddet":
        flags["data"] = copy_with_single_class(data)
    result = mmdeform.train(read_reduced_config(file), work_dir=work_dir, batch_size=2, **flags)
    metrics = mmdeform.evaluate(
        result.checkpoint, read_reduced_config(file), work_dir=work_dir, **flags
    )
    assert metrics.keys() == result.metrics.keys()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*")
    names = parser.parse_args().families or sorted(path.name for path in CONFIGS.iterdir())
    with tempfile.TemporaryDirectory() as directory:
        data, work_dir = Path(directory, "data"), Path(directory, "run")
        write_shapes(data, dict(train=2, val=1))
        for name in [name for name in names if name not in NOT_FAMILIES]:
            file, started, status = select_config(CONFIGS / name), time.perf_counter(), "ok"
            try:
                with contextlib.redirect_stdout(io.StringIO()):
                    train_and_evaluate(file, data, work_dir)
            except Exception as error:
                status = f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[-300:]}"
            seconds = time.perf_counter() - started
            print(f"{file.relative_to(CONFIGS)} ({seconds:.0f} s): {status}", flush=True)
            shutil.rmtree(work_dir, ignore_errors=True)
            gc.collect()


if __name__ == "__main__":
    main()
