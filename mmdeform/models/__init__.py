"""Backbones, necks, heads and detectors, registered in mmdet's `MODELS`."""

from ..nn import DCNv3, DCNv4, DeformConv, DeformRoIPool, PSRoIPool, make_deformable
from .classifiers import FCNVGG16, FCNAlexNet, FCNGoogLeNet
from .conv5_neck import Conv5Neck
from .deformable import DeformRoIExtractor
from .fcn import FCN, DetectorWithFCN
from .fcn_head import FCNSegHead
from .iou_aware import IoUAware2FCBBoxHead
from .rfcn import RFCN, RFCNHead, RFCNRoIHead
from .roi_head import RefiningRoIHead
from .rpn import Conv4RPNHead, LeanRPNHead
from .timm_backbone import TimmBackbone

__all__ = [
    "FCN",
    "FCNVGG16",
    "RFCN",
    "Conv4RPNHead",
    "Conv5Neck",
    "DCNv3",
    "DCNv4",
    "DeformConv",
    "DeformRoIExtractor",
    "DeformRoIPool",
    "DetectorWithFCN",
    "FCNAlexNet",
    "FCNGoogLeNet",
    "FCNSegHead",
    "IoUAware2FCBBoxHead",
    "LeanRPNHead",
    "PSRoIPool",
    "RFCNHead",
    "RFCNRoIHead",
    "RefiningRoIHead",
    "TimmBackbone",
    "make_deformable",
]
