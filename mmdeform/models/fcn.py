"""Models with an FCN head: a semantic segmentor, and a two-stage detector that also segments."""

import contextlib
from collections.abc import Iterator

from mmdet.models.detectors import BaseDetector, TwoStageDetector
from mmdet.registry import MODELS
from mmdet.structures import OptSampleList, SampleList
from mmdet.utils import ConfigType
from torch import Tensor, nn

from .fcn_head import FCNSegHead
from .feature_grid import get_output_grids


def _build_head(head: ConfigType, backbone: nn.Module) -> FCNSegHead:
    return MODELS.build(dict(head, grids=head.get("grids") or get_output_grids(backbone)))


@MODELS.register_module()
class FCN(BaseDetector):
    """A semantic segmentor. Predictions are in each sample's `pred_sem_seg`."""

    def __init__(self, backbone: ConfigType, seg_head: ConfigType, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.backbone = MODELS.build(backbone)
        self.seg_head = _build_head(seg_head, self.backbone)

    def extract_feat(self, batch_inputs: Tensor) -> tuple[Tensor, ...]:
        return self.backbone(batch_inputs)

    def _forward(self, batch_inputs: Tensor, batch_data_samples: OptSampleList = None) -> Tensor:
        return self.seg_head(self.extract_feat(batch_inputs), batch_inputs.shape[2:])

    def loss(self, batch_inputs: Tensor, batch_data_samples: SampleList) -> dict[str, Tensor]:
        return self.seg_head.loss(self._forward(batch_inputs), batch_data_samples)

    def predict(
        self, batch_inputs: Tensor, batch_data_samples: SampleList, rescale: bool = True
    ) -> SampleList:
        self.seg_head.predict(self._forward(batch_inputs), batch_data_samples, rescale)
        return batch_data_samples


@MODELS.register_module()
class DetectorWithFCN(TwoStageDetector):
    """A two-stage detector with a segmentation head, `seg_head`, on the same backbone features.

    The classes of `seg_head` are the background, followed by the detector's classes.
    """

    def __init__(self, seg_head: ConfigType, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.seg_head = _build_head(seg_head, self.backbone)

    @contextlib.contextmanager
    def _capture_backbone_outputs(self) -> Iterator[list[Tensor]]:
        features: list[Tensor] = []
        with self.backbone.register_forward_hook(lambda *call: features.extend(call[2])):
            yield features

    def loss(self, batch_inputs: Tensor, batch_data_samples: SampleList) -> dict[str, Tensor]:
        with self._capture_backbone_outputs() as features:
            losses = super().loss(batch_inputs, batch_data_samples)
        logits = self.seg_head(features, batch_inputs.shape[2:])
        return losses | self.seg_head.loss(logits, batch_data_samples)

    def predict(
        self, batch_inputs: Tensor, batch_data_samples: SampleList, rescale: bool = True
    ) -> SampleList:
        with self._capture_backbone_outputs() as features:
            samples = super().predict(batch_inputs, batch_data_samples, rescale)
        self.seg_head.predict(self.seg_head(features, batch_inputs.shape[2:]), samples, rescale)
        return samples
