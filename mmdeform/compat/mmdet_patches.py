"""Patches to mmdet's version check, device selection, evaluation and heads."""

import functools
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

from .import_hook import run_after_import, run_around_import

if TYPE_CHECKING:
    from torch import Tensor, nn


@run_around_import("mmdet")
def bypass_mmcv_version_check() -> Iterator[None]:
    """Report mmcv 2.2.0 as 2.1.0 while importing mmdet, which rejects that compatible version."""
    import mmcv

    version = mmcv.__version__
    mmcv.__version__ = "2.1.0" if version == "2.2.0" else version
    try:
        yield
    finally:
        mmcv.__version__ = version


@run_after_import("mmdet")
def patch_mps_device(mmdet: ModuleType) -> None:
    """Make mmengine select the CPU instead of `mps`, which mmdet's detectors do not support."""
    from mmengine.device import utils

    if utils.DEVICE == "mps":
        utils.DEVICE = "cpu"


@run_after_import("mmdet.evaluation.functional.mean_ap")
def patch_evaluation_pool(mean_ap: ModuleType) -> None:
    """Evaluate VOC mAP in threads where the start method is not "fork".

    A spawned worker imports torch and reruns the user's script. If a worker exits, the pool hangs.
    """
    import multiprocessing
    from multiprocessing.pool import Pool, ThreadPool

    def create_pool(worker_count: int) -> Pool:
        method = multiprocessing.get_start_method(allow_none=True)
        is_fork = (method or multiprocessing.get_all_start_methods()[0]) == "fork"
        return (multiprocessing.Pool if is_fork and worker_count > 1 else ThreadPool)(worker_count)

    vars(mean_ap)["Pool"] = create_pool


@run_after_import("mmdet.models.dense_heads.ssd_head")
def patch_ssd_prediction(ssd_head: ModuleType) -> None:
    """Set `loss_cls=None` on `SSDHead`, because mmdet 3.3.0 reads that attribute in prediction."""
    upstream_init = ssd_head.SSDHead.__init__

    @functools.wraps(upstream_init)
    def init_head(self: "nn.Module", *args: object, **kwargs: object) -> None:
        upstream_init(self, *args, **kwargs)
        if not hasattr(self, "loss_cls"):
            vars(self)["loss_cls"] = None

    ssd_head.SSDHead.__init__ = init_head


@run_after_import("mmdet.models.roi_heads.mask_heads.fcn_mask_head")
def patch_mask_pasting(mask_head: ModuleType) -> None:
    """Make mask pasting on a CPU accept a box outside the image, which QueryInst can predict."""
    upstream_paste = mask_head._do_paste_mask

    def paste_masks(
        masks: "Tensor", boxes: "Tensor", img_h: int, img_w: int, skip_empty: bool = True
    ) -> "tuple[Tensor, tuple[slice, ...]]":
        if skip_empty:  # This option pastes only the intersection of the boxes with the image.
            start = boxes[:, :2].amin(0).clamp(min=0)
            stop = boxes[:, 2:].amax(0).minimum(boxes.new_tensor([img_w, img_h]))
            skip_empty = bool((start <= stop).all())
        return upstream_paste(masks, boxes, img_h, img_w, skip_empty)

    vars(mask_head)["_do_paste_mask"] = paste_masks


@run_after_import("mmdet.models.roi_heads.roi_extractors")
def patch_half_precision_rois(extractors: ModuleType) -> None:
    """Promote RoI features to float32, because mmdet casts the RoIs to the features' dtype.

    bfloat16 rounds a coordinate near 1000 by up to 2 pixels. In float16 the area of a box larger
    than 256×256 overflows, which selects an incorrect FPN level.
    """
    import torch

    upstream_forward = extractors.SingleRoIExtractor.forward

    def forward(
        self: "nn.Module", feats: "Sequence[Tensor]", *args: object, **kwargs: object
    ) -> "Tensor":
        feats = [feat.to(torch.promote_types(feat.dtype, torch.float32)) for feat in feats]
        return upstream_forward(self, feats, *args, **kwargs)

    extractors.SingleRoIExtractor.forward = forward
