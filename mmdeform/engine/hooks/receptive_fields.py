"""Visualize a model's receptive fields during training, without affecting the training."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner

from ...analysis.figures import draw_attention, draw_fields
from ...analysis.image_view import FieldCache, ImageView
from ...config import wrap_config_errors
from ...evaluation.formatting import format_table
from ...tracing.model_state import preserve_model_state
from ...utils.output_files import mark_generated_directory
from ...visualization.tables import FIELDS_TITLE, build_fields_table
from ..console import LOG_FILE_ONLY
from .common import log_hook_errors, unwrap_model

_MIN_IMAGES_PER_INTERVAL = 2000


@HOOKS.register_module()
class ReceptiveFieldHook(Hook):
    """A hook that logs the receptive field table, and renders the fields during training.

    Args:
        images: number of validation images to render, starting from the first.
        interval: iterations between renderings. The default is a tenth of the run, but at least
            2000 images per process. The final weights are always rendered.
        layer: name of the layer to render. The default is the backbone's last deformable layer.
    """

    priority = "LOWEST"  # Runs after the checkpoint of the same iteration is saved.

    def __init__(
        self, images: int = 2, interval: int | None = None, layer: str | None = None
    ) -> None:
        self.images, self.interval, self.layer = images, interval, layer
        self._field_cache = FieldCache()

    def _iterate_views(self, runner: Runner, count: int) -> Iterator[ImageView]:
        dataset = (runner.val_loop or runner.train_loop).dataloader.dataset
        model = unwrap_model(runner)
        for index in range(min(count, len(dataset))):
            with preserve_model_state(model):  # The pipeline may consume random numbers.
                view = ImageView.from_packed(model, dataset[index])
            view.use_field_cache(self._field_cache)
            yield view

    def before_train(self, runner: Runner) -> None:
        if runner.rank != 0:
            return
        view = None
        with log_hook_errors(self, runner):
            (view,) = self._iterate_views(runner, 1)
            title = f"{FIELDS_TITLE}, for input size {tuple(view.image.shape[2:])}"
            table = format_table(title, build_fields_table(view.fields))
            runner.logger.info(table, extra=LOG_FILE_ONLY)
        if view and self.layer:
            with wrap_config_errors("ReceptiveFieldHook"):  # Reject an unknown `layer` early.
                view.field(self.layer)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: dict, outputs: dict | None = None
    ) -> None:
        if self.interval is None:
            min_interval = _MIN_IMAGES_PER_INTERVAL // len(data_batch["inputs"])
            self.interval = max(runner.max_iters // 10, min_interval, 1)
        if self.every_n_train_iters(runner, self.interval) and not self.is_last_train_iter(runner):
            self._render_fields(runner, runner.iter + 1)

    def after_train(self, runner: Runner) -> None:
        self._render_fields(runner, runner.iter)

    def _render_fields(self, runner: Runner, step: int) -> None:
        if runner.rank != 0:
            return
        with log_hook_errors(self, runner):
            mark_generated_directory(Path(runner.log_dir, "vis_data", "vis_image"))
            for index, view in enumerate(self._iterate_views(runner, self.images)):
                boxes, _ = view.get_ground_truth()
                if view.maps:
                    image = np.asarray(draw_fields(view, boxes, self.layer))
                    runner.visualizer.add_image(f"receptive_fields_{index}", image, step)
                if view.attentions:
                    image = np.asarray(draw_attention(view, boxes))
                    runner.visualizer.add_image(f"attention_{index}", image, step)
