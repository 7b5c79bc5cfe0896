"""Write `report.html` at the end of every run."""

from pathlib import Path

from markupsafe import Markup
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.model import BaseTTAModel
from mmengine.runner import BaseLoop, Runner

from ...analysis import ImageView
from ...config import get_config_name
from ...tracing.model_state import preserve_model_state
from ...visualization.report.detection import render_detection_section
from ...visualization.report.fields import render_fields_section
from ...visualization.report.rendering import render_page, render_template
from ...visualization.report.segmentation import render_segmentation_section
from ...visualization.report.training import render_training_section
from ..work_dir import get_output_location
from .common import log_hook_errors, unwrap_model
from .history import get_history, get_run_cost
from .metrics import get_evaluation_result

_CANDIDATE_IMAGE_COUNT = 20


@HOOKS.register_module()
class ReportHook(Hook):
    """A hook that writes `report.html`. A section that fails is omitted, with a warning."""

    priority = "LOWEST"

    def after_train(self, runner: Runner) -> None:
        self._write_report(runner, f"Training of {get_config_name(runner.cfg)}", is_training=True)

    def after_test(self, runner: Runner) -> None:
        name = Path(runner.cfg.get("load_from") or "a model").name
        self._write_report(runner, f"Test of {name}", is_training=False)

    def _write_report(self, runner: Runner, title: str, is_training: bool) -> None:
        if runner.rank != 0:
            return
        result, curves = get_evaluation_result(runner), get_history(runner).curves
        loop, sections = runner.val_loop if is_training else runner.test_loop, []
        with log_hook_errors(self, runner):
            sections.append(_render_metrics_section(runner, is_training))
        with log_hook_errors(self, runner):
            if is_training and curves:
                sections.append(render_training_section(curves))
        with log_hook_errors(self, runner):
            if result.detection:
                sections.append(render_detection_section(result.detection))
        with log_hook_errors(self, runner):
            if result.segmentation:
                sections.append(render_segmentation_section(result.segmentation))
        with log_hook_errors(self, runner):
            if loop is not None and not isinstance(runner.model, BaseTTAModel):
                sections.append(_render_example_fields(runner, loop))
        with log_hook_errors(self, runner):
            writer, directory = get_output_location(Path(runner.work_dir), is_training)
            page = render_page(title, sections)
            path = writer.write_default_file(directory / "report.html", page)
            runner.logger.info(f"Report: {path}")


def _render_metrics_section(runner: Runner, is_training: bool) -> Markup:
    return render_template(
        "metrics",
        result=get_evaluation_result(runner),
        cost=get_run_cost(runner),
        device=str(next(unwrap_model(runner).parameters()).device),
        step_count=runner.iter if is_training else None,
        no_offsets=runner.cfg.get("no_offsets"),
    )


def _render_example_fields(runner: Runner, loop: BaseLoop) -> Markup:
    """Return the receptive field section for one image of the dataset of `loop`.

    An image with at least two objects is preferred.
    """
    dataset, model = loop.dataloader.dataset, unwrap_model(runner)
    index = max(
        range(min(len(dataset), _CANDIDATE_IMAGE_COUNT)),
        key=lambda index: min(2, len(dataset.get_data_info(index).get("instances", ()))),
    )
    with preserve_model_state(model):
        view = ImageView.from_packed(model, dataset[index])
    if not view.maps:
        return Markup()
    name = Path(view.sample.get("img_path", "")).name
    classes = loop.evaluator.dataset_meta["classes"]
    return render_fields_section([(name, view)], classes, 1 if view.deformable_layers else 0)
