"""A backbone from the timm library."""

from collections.abc import Sequence
from typing import Any

from mmdet.registry import MODELS
from mmdet.utils import OptMultiConfig
from mmengine.model import BaseModule
from torch import Tensor

from ..errors import UserError
from ..nn.common import StateDict
from .classifiers import freeze_batch_norm_statistics


@MODELS.register_module()
class TimmBackbone(BaseModule):
    """A backbone that wraps a timm model. Its layers are named `model.<name in timm>`.

    Args:
        model_name: a name from `timm.list_models()`. Weights come from `init_cfg`.
        out_indices: indices of the stages to return; negative values count from the end.
        drop_path_rate: stochastic depth rate, for models that support it.
        norm_eval: freeze the running statistics of BatchNorm, as mmdet's ResNet does.
    """

    def __init__(
        self,
        model_name: str,
        out_indices: Sequence[int] = (-4, -3, -2, -1),
        drop_path_rate: float | None = None,
        norm_eval: bool = True,
        init_cfg: OptMultiConfig = None,
    ) -> None:
        super().__init__(init_cfg)
        try:
            import timm
        except ImportError as error:
            raise UserError(f"TimmBackbone needs timm ({error}). Run `pip install timm`") from None
        # `create_model` also accepts URLs and directories, which a checkpoint must not select.
        if not timm.is_model(model_name) or ":" in model_name:
            raise UserError(f"model_name must be in timm.list_models(), got {model_name!r}")
        model: Any = timm.create_model(model_name, drop_path_rate=drop_path_rate)
        if not hasattr(model, "forward_intermediates"):
            raise UserError(f"model_name={model_name!r} has no `forward_intermediates` in timm")
        self.model = model
        self.out_indices = model.prune_intermediate_layers(list(out_indices), prune_norm=True)
        self.norm_eval = norm_eval

    def adapt_weights(self, state: StateDict) -> None:
        """Prefix the keys of a timm checkpoint in `state` with "model.", in place."""
        for key in state.keys() & self.model.state_dict().keys():
            state[f"model.{key}"] = state.pop(key)

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        return tuple(
            self.model.forward_intermediates(
                image, indices=self.out_indices, intermediates_only=True
            )
        )

    def train(self, mode: bool = True) -> "TimmBackbone":
        super().train(mode)
        if self.norm_eval:
            freeze_batch_norm_statistics(self)
        return self
