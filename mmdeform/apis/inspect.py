"""Compute a model's theoretical receptive fields, and measure its fields on datasets and images."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from mmdet.registry import DATASETS, MODELS
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DefaultScope
from tqdm import tqdm

from ..analysis import ImageView, ReceptiveField, receptive_fields
from ..analysis.offset_statistics import OffsetStatistics, compute_offset_statistics
from ..config import read_config, wrap_config_errors
from ..datasets.base import is_image_loading_transform
from ..engine import builders
from ..errors import DataError, UserError
from ..evaluation.formatting import format_table
from ..inference.predictor import Predictor
from ..utils.output_files import OutputWriter
from ..visualization import tables
from ..visualization.report.fields import render_fields_section, replace_fields_section
from ..visualization.report.rendering import render_page
from .data_options import DataOptions

MAX_REPORT_IMAGES = 20


@dataclasses.dataclass
class Inspection:
    fields: dict[str, ReceptiveField]
    statistics: OffsetStatistics = dataclasses.field(default_factory=OffsetStatistics)
    report: Path | None = None

    def to_dict(self) -> dict[str, dict[str, object]]:
        """Return the output of `mmdeform inspect --json`, as a dict keyed by layer name."""
        layers = {name: field.to_dict() for name, field in self.fields.items() if field.parts}
        for name, groups in self.statistics.dilation.items():
            layers[name]["effective_dilation"] = groups
        if self.statistics.spread:
            layers[self.statistics.spread_layer]["spread_by_size"] = self.statistics.spread
        return layers

    def format_tables(self, depth: int | None) -> str:
        """Return the console output. `depth` limits the nesting level of the listed layers."""
        texts = [format_table(tables.FIELDS_TITLE, tables.build_fields_table(self.fields, depth))]
        if dilation := self.statistics.dilation:
            texts.append(format_table(tables.DILATION_TITLE, tables.build_dilation_table(dilation)))
        if spread := self.statistics.spread:
            texts.append(
                f"Over {spread['objects']} objects, the spread of the sampling points of "
                f"{self.statistics.spread_layer} (median {spread['median_spread']:.0f} px) has a "
                f"rank correlation of {spread['spearman']:.2f} with the object size."
            )
        return "\n".join(texts)


def inspect_config(
    config: str, shape: Sequence[int], cfg_options: Mapping[str, object] | None = None
) -> Inspection:
    """Return the theoretical receptive fields of `config`'s model for the input size `shape`."""
    cfg = read_config(config, cfg_options)
    with DefaultScope.overwrite_default_scope("mmdet"), wrap_config_errors(config):
        model = MODELS.build(builders.prepare_model_config(cfg, pretrained=False))
        return Inspection(receptive_fields(revert_sync_batchnorm(model), (3, *shape)))


def inspect_checkpoint(
    predictor: Predictor,
    name: str,
    shape: Sequence[int],
    images: Sequence[Path],
    data: DataOptions,
    out: Path | None = None,
) -> Inspection:
    """Return the receptive fields of `predictor.model`, and write a report for `images`.

    The offsets are measured on the val split of `data`. If `out` is the report of a training or
    test run, only the receptive field section of `out` is replaced.
    """
    if len(images) > MAX_REPORT_IMAGES:
        raise UserError(f"A report has at most {MAX_REPORT_IMAGES} images, got {len(images)}")
    run_writers = map(OutputWriter, ("train", "test"))
    run_writer = next((writer for writer in run_writers if out and writer.owns_file(out)), None)
    writer = run_writer or OutputWriter("inspect")
    path = writer.require_writable(out) if out else writer.find_writable_path(Path("report.html"))
    with wrap_config_errors(name):
        result = Inspection(receptive_fields(predictor.model, (3, *shape)))
    if data.has_dataset:
        result.statistics = compute_offset_statistics(_iterate_val_views(predictor, data))
        if not result.statistics.dilation:
            raise UserError(f"--data requires a deformable convolution, but {name} has none")
    if images:
        views = ((image.name, predictor.view(image)) for image in tqdm(images, disable=None))
        section = render_fields_section(
            views, predictor.classes, dilation=result.statistics.dilation, model_name=name
        )
        if run_writer:
            writer.write_file(path, replace_fields_section(path.read_bytes(), section))
        else:
            writer.write_file(path, render_page(f"Receptive fields: {name}", [section]))
        result.report = path
    return result


def _iterate_val_views(predictor: Predictor, data: DataOptions) -> Iterator[ImageView]:
    sources = data.find_sources(prefer_masks=False)
    if "val" not in sources:
        raise DataError("The dataset has no val split. Pass its annotations with --val-ann")
    dataset_config = dict(
        sources["val"].to_config(),
        test_mode=True,
        bit_depth=predictor.bit_depth,
        intensity_range=predictor.intensity_range,
        exif=data.exif,
        pipeline=[*filter(is_image_loading_transform, predictor.pipeline), *predictor.transforms],
    )
    with DefaultScope.overwrite_default_scope("mmdet"):
        dataset = DATASETS.build(dataset_config)
    for index in tqdm(range(len(dataset)), unit="image", disable=None):
        yield ImageView.from_packed(predictor.model, dataset[index])
