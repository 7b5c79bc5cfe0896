"""Write the output directory of `predict`: `predictions.json`, visualizations, masks and videos."""

import contextlib
import errno
import io
import itertools
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path

import av
import numpy as np
from mmdet.structures import DetDataSample
from PIL import Image

from ..errors import UserError
from ..evaluation.detections import Detections
from ..utils.atomic_write import encode_json
from ..utils.output_files import OutputWriter, UniqueNames, create_unique_directory
from ..visualization.predictions import draw_prediction, encode_jpeg, get_segmentation_palette
from .predictor import Predictor
from .video import Frame, VideoWriter

_RESULTS_NAME = "predictions.json"
_DISK_FULL_ERRNOS = errno.ENOSPC, errno.EDQUOT
type ImageEntry = dict[str, str | int | float]


def create_output_directory(requested_directory: Path | None) -> Path:
    """Create and return `requested_directory`, or an unused default directory if it is None.

    Raise `UserError` if the directory already contains outputs of `predict`.
    """
    directory = requested_directory or create_unique_directory(Path("predictions"))
    for name in (_RESULTS_NAME, "masks", "pictures"):
        if (directory / name).exists():
            raise UserError(f"{directory / name} already exists; choose another --out")
    (directory / "pictures").mkdir(parents=True)  # Only one concurrent process can succeed.
    return directory


class ResultWriter:
    """A writer that saves prediction results in `directory`, without replacing any file.

    `close` writes `predictions.json`. If a visualization, mask or video cannot be written,
    `report_error` is called with a message, and the detections are kept. Only a full disk raises an
    exception.
    """

    def __init__(
        self, predictor: Predictor, directory: Path, report_error: Callable[[str], None]
    ) -> None:
        self.predictor, self.directory = predictor, directory
        self.score_threshold, self.report_error = predictor.score_threshold, report_error
        self.images: list[ImageEntry] = []
        self.class_counts: Counter[str] = Counter()  # Object counts; pixel counts for a segmentor.
        self._annotations: list[dict[str, object]] = []
        self._mask_classes: list[str] = []
        self._outputs, self._unique_names = OutputWriter("predict", replace=False), UniqueNames()

    def add_image(self, path: Path, image: np.ndarray, result: DetDataSample) -> None:
        name = self._unique_names(path)
        entry = self._add_entry(path, name, result)
        with self._report_write_errors(path, "visualization"):
            content = encode_jpeg(self.predictor.draw(image, result))
            entry["picture"] = self._write_file(f"pictures/{name}.jpg", content)

    def add_video(self, path: Path, results: Iterable[tuple[Frame, DetDataSample]]) -> None:
        """Record the frame `results` of the video at `path`, and encode the output video.

        After an interrupt, the output video contains the frames that were already encoded.
        """
        name, first_index = self._unique_names(path), len(self.images)
        video_path = self._outputs.find_writable_path(self.directory / "videos" / f"{name}.mp4")
        # Exceptions that end the loop are deferred, so that the video is finalized first.
        deferred_errors: list[BaseException] = []

        def add_entries() -> Generator[tuple[Frame, DetDataSample]]:
            try:
                for index, (frame, result) in enumerate(results):
                    fields = dict(frame=index, timestamp=float(frame.timestamp))
                    self._add_entry(path, f"{name}/{index:06}", result, **fields)
                    yield frame, result
            except (Exception, KeyboardInterrupt) as error:
                deferred_errors.append(error)

        frames = add_entries()
        if first_frame := list(itertools.islice(frames, 1)):
            with (
                self._report_write_errors(path, "video"),
                self._outputs.stage_file(video_path) as temporary_path,
                contextlib.closing(VideoWriter(temporary_path)) as video,
            ):
                try:
                    for frame, result in itertools.chain(first_frame, frames):
                        video.write_frame(self._draw_frame(frame, result), frame)
                except KeyboardInterrupt as error:
                    deferred_errors.append(error)
                    frames.close()
        for _ in frames:  # The frames that remain after an encoder failure.
            pass
        for entry in self.images[first_index:] if self._outputs.owns_file(video_path) else ():
            entry["video"] = video_path.relative_to(self.directory).as_posix()
        if deferred_errors:
            raise deferred_errors[0]

    def close(self) -> None:
        """Write `predictions.json`. If the disk is full, delete visualizations to free space."""
        if not self.images:
            with contextlib.suppress(OSError):  # Allows a retry with the same --out.
                (self.directory / "pictures").rmdir()
                self.directory.rmdir()
            return
        categories = [dict(id=id, name=name) for id, name in enumerate(self.predictor.classes, 1)]
        content = dict(info={}, images=self.images, annotations=self._annotations)
        content["categories"] = categories
        if self._mask_classes:
            content["mask_classes"] = self._mask_classes
        while True:
            try:
                self._write_file(_RESULTS_NAME, encode_json(content))
                return
            except OSError as error:
                entries = [entry for entry in self.images if "picture" in entry]
                if error.errno not in _DISK_FULL_ERRNOS or not entries:
                    raise
                for entry in entries[-1 - len(entries) // 10 :]:
                    path = self.directory / str(entry.pop("picture"))
                    path.unlink(missing_ok=True)
                    self.report_error(f"{path}: deleted to free disk space for {_RESULTS_NAME}")

    @contextlib.contextmanager
    def _report_write_errors(self, input_path: Path, output_type: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, UserError, av.FFmpegError) as error:
            # A failed video frees its space again, because its temporary file is deleted.
            if getattr(error, "errno", None) in _DISK_FULL_ERRNOS and output_type != "video":
                raise
            self.report_error(f"{input_path}: cannot write the {output_type}: {error}")

    def _draw_frame(self, frame: Frame, result: DetDataSample) -> Image.Image:
        """Draw `result` on `frame` with a legend of all classes, so the frame size is constant."""
        options = self.predictor.classes, self.score_threshold, self.predictor.tile
        return draw_prediction(frame.pixels, result, *options, whole_legend=True)

    def _add_entry(
        self, path: Path, name: str, result: DetDataSample, **fields: float
    ) -> ImageEntry:
        image_id, (height, width) = len(self.images) + 1, result.ori_shape
        entry = dict(id=image_id, file_name=str(path), width=width, height=height, **fields)
        annotations = self._create_annotations(result, image_id)
        self.images.append(entry)
        self._annotations += annotations
        if "pred_sem_seg" in result:
            with self._report_write_errors(path, "mask"):
                entry["mask"] = self._write_file(f"masks/{name}.png", self._encode_mask(result))
        return entry

    def _create_annotations(self, result: DetDataSample, image_id: int) -> list[dict[str, object]]:
        if "pred_instances" not in result:
            return []
        classes = self.predictor.classes
        instances = result.pred_instances[result.pred_instances.scores >= self.score_threshold]
        self.class_counts.update(classes[label] for label in instances.labels.tolist())
        detections = Detections.from_instances(instances, result.ori_shape)
        annotations = detections.to_coco(image_id, range(1, len(classes) + 1))
        return [
            dict(annotation, id=id, area=annotation["bbox"][2] * annotation["bbox"][3], iscrowd=0)
            for id, annotation in enumerate(annotations, len(self._annotations) + 1)
        ]

    def _encode_mask(self, result: DetDataSample) -> bytes:
        palette = get_segmentation_palette(self.predictor.classes, self.predictor.task.boxes)
        self._mask_classes = [name for name, _ in palette]
        mask, buffer = Image.fromarray(result.pred_sem_seg.sem_seg[0].numpy()), io.BytesIO()
        if not self.predictor.task.boxes:
            self.class_counts.update(dict(zip(self._mask_classes, mask.histogram())))
        mask.putpalette([channel for _, color in palette for channel in color])
        mask.save(buffer, "PNG")
        return buffer.getvalue()

    def _write_file(self, relative_path: str, content: bytes) -> str:
        """Write `content` to `relative_path`, and return the actual path relative to `directory`.

        The file name gets a numeric suffix if `relative_path` already exists.
        """
        path = self._outputs.write_default_file(self.directory / relative_path, content)
        return path.relative_to(self.directory).as_posix()
