"""Metrics that only save the predictions, for `mmdeform test --out`."""

import pickle
from pathlib import Path

from mmdet.evaluation import DumpDetResults

from ..utils.atomic_write import encode_json
from ..utils.output_files import OutputWriter
from .detections import DetectionMetric, EvaluatedImage, convert_to_coco_results


class DumpCOCOResults(DetectionMetric):
    """A metric that writes the detections to `path` in COCO's results format."""

    default_prefix = "coco"

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = OutputWriter("test").require_writable(path)

    def compute_metrics(self, results: list[EvaluatedImage]) -> dict[str, float]:
        OutputWriter("test").write_file(self.path, encode_json(convert_to_coco_results(results)))
        return {}


class DumpPickle(DumpDetResults):
    """A metric that pickles the data samples to `path`, for mmdet's analysis tools."""

    default_prefix = "pickle"

    def __init__(self, path: Path) -> None:
        super().__init__(str(OutputWriter("test").require_writable(path)))

    def compute_metrics(self, results: list[dict[str, object]]) -> dict[str, float]:
        OutputWriter("test").write_file(Path(self.out_file_path), pickle.dumps(results, protocol=2))
        return {}
