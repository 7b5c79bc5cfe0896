"""Run prediction on image files, video files and directories, and save the results."""

import dataclasses
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from ..inference.input_files import InputFiles
from ..inference.job import PredictionJob
from ..inference.predictor import Predictor
from ..inference.result_writer import create_output_directory


@dataclasses.dataclass
class PredictionSummary:
    output_directory: Path
    image_count: int  # Includes video frames.
    error_count: int
    class_counts: Counter[str]  # Object counts by class; pixel counts for a segmentor.


def predict_files(
    predictor: Predictor,
    inputs: InputFiles,
    output_directory: Path | None,
    log: Callable[[str], None],
) -> PredictionSummary:
    """Save the predictions for `inputs`, and call `log` for each file that fails.

    The default `output_directory` is the first unused name of `predictions`, `predictions_2`, ...
    """
    directory = create_output_directory(output_directory)
    job = PredictionJob(predictor, directory, log)
    job.predict_files(inputs)
    writer = job.writer
    return PredictionSummary(directory, len(writer.images), job.error_count, writer.class_counts)
