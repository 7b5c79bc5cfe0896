"""Configure test-time augmentation as mmdet's `test.py --tta` does."""

from mmengine.config import Config

from ..errors import UserError
from .task import Task
from .traversal import get_dataset_configs

_META_KEYS = tuple("img_id img_path ori_shape img_shape scale_factor flip flip_direction".split())


def enable_tta(cfg: Config) -> None:
    """Enable test-time augmentation in `cfg`, with `cfg.tta_model` and `cfg.tta_pipeline`.

    If these keys are not set, the augmentation is a horizontal flip.
    """
    task = Task.from_model_config(cfg.model)
    if "tta_model" not in cfg and (task.instance_masks or task.pixel_labels):
        raise UserError("--tta merges only boxes, but this model predicts masks")
    tta_cfg = dict(nms=dict(type="nms", iou_threshold=0.5), max_per_img=100)
    wrapper = cfg.get("tta_model") or dict(type="DetTTAModel", tta_cfg=tta_cfg)
    cfg.model = dict(wrapper, module=cfg.model)
    flips = [dict(type="RandomFlip", prob=1.0), dict(type="RandomFlip", prob=0.0)]
    packing = [dict(type="PackDetInputs", meta_keys=_META_KEYS)]
    augmentation = dict(type="TestTimeAug", transforms=[flips, packing])
    for dataset in get_dataset_configs(cfg, "test"):
        dataset["pipeline"] = cfg.get("tta_pipeline") or [*dataset["pipeline"][:-1], augmentation]
