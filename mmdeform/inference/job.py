"""Run a `Predictor` on image and video files, continuing after a file that cannot be read."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from ..datasets.bit_depth import estimate_bit_depth
from ..datasets.image_io import open_image
from ..errors import DataError
from .input_files import InputFiles
from .predictor import Predictor
from .result_writer import ResultWriter
from .video import Frame, VideoReader

_MAX_BATCH_BYTES = 1 << 25


class PredictionJob:
    """A job that runs `predictor` on files, and writes the predictions to `directory`.

    `log` is called with each warning and error message.
    """

    def __init__(self, predictor: Predictor, directory: Path, log: Callable[[str], None]) -> None:
        self.predictor, self.log = predictor, log
        self.writer = ResultWriter(predictor, directory, self._report_error)
        self.error_count = 0
        self._batch: dict[Path, np.ndarray] = {}

    def predict_files(self, inputs: InputFiles) -> None:
        """Run prediction on `inputs`. Completed results are saved even if an exception occurs."""
        with contextlib.closing(self.writer):
            for path in tqdm(inputs.images, unit="image", disable=len(inputs.images) < 2 or None):
                with self._skip_on_error(path):
                    self._enqueue_image(path)
            self._predict_batch()
            for path in inputs.videos:
                with self._skip_on_error(path):
                    self._predict_video(path)

    def _report_error(self, message: str) -> None:
        self.error_count += 1
        self.log(message)

    @contextlib.contextmanager
    def _skip_on_error(self, path: Path) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            self._report_error(f"skipped {path}: {str(error).removeprefix(f'{path}: ')}")

    def _enqueue_image(self, path: Path) -> None:
        with open_image(path, self.predictor.max_pixels) as image:
            # The second frame of an MPO photo is a preview.
            if getattr(image, "is_animated", False) and image.format != "MPO":
                self.log(f"{path}: has several frames or pages; only the first frame is used")
        self._batch[path] = self.predictor.read(path)
        byte_count = sum(image.nbytes for image in self._batch.values())
        if len(self._batch) == self.predictor.batch_size or byte_count > _MAX_BATCH_BYTES:
            self._predict_batch()

    def _predict_batch(self) -> None:
        batch, self._batch = self._batch, {}
        results = {}
        if len(batch) > 1:
            # After an error, the loop below predicts each image separately to isolate the error.
            with contextlib.suppress(DataError):
                results = dict(zip(batch, self.predictor.stream(batch.values())))
        for path, image in batch.items():
            with self._skip_on_error(path):
                result = results[path] if results else self.predictor(image)
                self.writer.add_image(path, image, result)

    def _predict_video(self, path: Path) -> None:
        reader = VideoReader(path)
        bit_depth = 8 if self.predictor.intensity_range else _estimate_video_bit_depth(path)
        # `itertools.tee` would retain dozens of frames after both iterators have consumed them.
        pending_frames: deque[Frame] = deque()

        def enqueue_frame(frame: Frame) -> np.ndarray:
            pixels = self.predictor.read(frame.pixels, bit_depth)
            pending_frames.append(frame._replace(pixels=pixels))
            return pixels

        results = self.predictor.stream(map(enqueue_frame, reader))
        with tqdm(results, desc=path.name, unit="frame", disable=None) as progress:
            self.writer.add_video(path, ((pending_frames.popleft(), result) for result in progress))
        if reader.error:
            self._report_error(f"{path}: some frames are missing, because {reader.error}")


def _estimate_video_bit_depth(path: Path) -> int:
    """Return the largest bit depth of any frame of the video at `path`.

    For an 8-bit video, only the first frame is decoded.
    """
    frames = itertools.takewhile(lambda frame: frame.pixels.dtype != np.uint8, VideoReader(path))
    return max((estimate_bit_depth(frame.pixels) for frame in frames), default=8)
