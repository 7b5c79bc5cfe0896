"""Decode and encode videos with PyAV, preserving timestamps and the display aspect ratio."""

import contextlib
from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import Colorspace
from PIL import Image

from ..errors import DataError

# FFmpeg would also decode images and text files as video, and open the files or URLs in a playlist.
_DEMUXERS = "asf,avi,dv,flv,h264,hevc,ivf,m4v,matroska,mov,mpeg,mpegts,mpegvideo,mxf,nut,ogg,rm"
_INPUT_OPTIONS = dict(format_whitelist=f"{_DEMUXERS},yuv4mpegpipe", protocol_whitelist="file")
_IMAGE_BRANDS = "avif", "avis", "heic", "heix", "mif1", "msf1"  # Images in an MP4 container.
_DEFAULT_FRAME_RATE = 25
_MAX_TICKS_PER_SECOND = 60_000  # The MPEG-4 encoder accepts at most 65,535.


class Frame(NamedTuple):
    pixels: np.ndarray  # [H, W, 3] RGB or [H, W] gray; uint8, or uint16 from a 16-bit stream.
    timestamp: Fraction  # Seconds since the first frame.
    duration: Fraction
    pixel_aspect_ratio: Fraction


@contextlib.contextmanager
def _open_video(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    try:
        container = av.open(path.absolute(), "r", container_options=_INPUT_OPTIONS)
    except av.FFmpegError as error:
        raise DataError(f"{path}: cannot be read as a video ({error.strerror})") from None
    with container:
        streams = [
            stream
            for stream in container.streams.video
            if stream.codec_context and av.stream.Disposition.attached_pic not in stream.disposition
        ]
        if not streams or not streams[0].width:
            raise DataError(f"{path}: contains no video stream that FFmpeg can decode")
        yield container, streams[0]


def is_video(path: Path) -> bool:
    """Return whether the content of `path` is a video, regardless of its suffix."""
    if not path.is_file():
        return False
    try:
        with _open_video(path) as (container, _):
            return container.metadata.get("major_brand") not in _IMAGE_BRANDS
    except DataError:
        return False


class VideoReader:
    """An iterable of the decodable frames of the video at `path`, in display orientation.

    After iteration, `error` describes the first corrupt or missing data, or is None if the file is
    intact.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.error: str | None = None

    def __iter__(self) -> Iterator[Frame]:
        with _open_video(self.path) as (container, stream):
            default_duration = Fraction(1) / (stream.guessed_rate or _DEFAULT_FRAME_RATE)
            time_base = Fraction(1) * (stream.time_base or 0)
            previous: Frame | None = None
            for frame in self._decode_frames(container, stream):
                # AVI stores no presentation timestamps, so `pts` is out of order with B-frames.
                ticks = frame.dts if container.format.name == "avi" else frame.pts
                timestamp = (ticks or 0) * time_base
                if previous is None:
                    start_time, display_matrix = timestamp, _read_display_matrix(frame)
                    aspect_ratio = Fraction(1) * (stream.sample_aspect_ratio or 1)
                    aspect_ratio = aspect_ratio if display_matrix[0, 0] else 1 / aspect_ratio
                timestamp -= start_time
                if previous and timestamp <= previous.timestamp:  # Absent, or reset in the stream.
                    timestamp = previous.timestamp + previous.duration
                pixels = _apply_display_matrix(_convert_to_array(frame), display_matrix)
                duration = frame.duration * time_base or default_duration
                yield (previous := Frame(pixels, timestamp, duration, aspect_ratio))
            if previous is None:
                raise DataError(f"{self.path}: contains no decodable video frame")

    def _decode_frames(
        self, container: InputContainer, stream: av.VideoStream
    ) -> Iterator[av.VideoFrame]:
        end_time = 0.0
        try:
            for packet in container.demux():
                if packet.pts is not None and packet.time_base:
                    packet_end = (packet.pts + (packet.duration or 0)) * packet.time_base
                    end_time = max(end_time, float(packet_end))
                if packet.is_corrupt:
                    self.error = self.error or "a packet is corrupt or truncated"
                if packet.stream_index == stream.index:
                    try:
                        yield from stream.decode(packet)
                    except av.InvalidDataError:
                        self.error = self.error or "a frame cannot be decoded"
        except av.FFmpegError as error:
            self.error = self.error or error.strerror
        # The Matroska demuxer signals truncation as a normal end of file.
        duration = (container.duration or 0) / av.time_base
        if "matroska" in container.format.name and end_time < 0.95 * duration - 0.5:
            self.error = f"the video stream ends at {end_time:.1f} s of {duration:.1f} s"


def _read_display_matrix(frame: av.VideoFrame) -> np.ndarray:
    """Return the 2×2 integer matrix of `frame` that maps stored (x, y) to displayed (x, y).

    The matrix multiplies a row vector.
    """
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return np.eye(2, dtype=int)
    matrix = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2]
    return np.sign(matrix) * (abs(matrix) == abs(matrix).max(1, keepdims=True))


def _apply_display_matrix(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    x_step, y_step = np.where(matrix.sum(0) < 0, -1, 1)
    return (pixels if matrix[0, 0] else pixels.swapaxes(0, 1))[::y_step, ::x_step]


def _convert_to_array(frame: av.VideoFrame) -> np.ndarray:
    """Return `frame` as a uint8 RGB array, or as a uint16 array of raw values.

    uint16 is used for grayscale frames with more than 8 bits, and for 16-bit color frames.
    """
    bit_depth = frame.format.components[0].bits
    if bit_depth > 8 and frame.format.name.startswith("gray"):
        return np.right_shift(frame.to_ndarray(format="gray16le"), max(0, 16 - bit_depth))
    return frame.to_ndarray(format="rgb48le" if bit_depth == 16 else "rgb24")


class VideoWriter:
    """A writer of MP4 files. The codec is H.264, or MPEG-4 Part 2 if FFmpeg lacks libx264."""

    def __init__(self, path: Path) -> None:
        self._container = av.open(path.absolute(), "w", format="mp4")
        self._stream: av.VideoStream | None = None
        self._time_base = Fraction(1, _MAX_TICKS_PER_SECOND)
        self._last_pts = -1
        self._pending_durations: deque[int] = deque()

    def write_frame(self, image: Image.Image, source: Frame) -> None:
        """Encode `image` with the timing of `source`. The first image sets the video's size."""
        # yuv420p requires even dimensions.
        padded = Image.new("RGB", [length + length % 2 for length in image.size], "white")
        padded.paste(image)
        stream = self._stream = self._stream or self._add_stream(padded.size, source)
        frame = av.VideoFrame.from_image(padded).reformat(
            stream.width, stream.height, "yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG"
        )
        self._last_pts = max(self._last_pts + 1, round(source.timestamp / self._time_base))
        frame.pts, frame.time_base = self._last_pts, self._time_base
        self._pending_durations.append(max(1, round(source.duration / self._time_base)))
        self._encode_frame(stream, frame)

    def close(self) -> None:
        """Flush the encoder and finalize the file. Raise `av.FFmpegError` on failure."""
        with self._container:
            if self._stream:
                self._encode_frame(self._stream, None)

    def _add_stream(self, size: tuple[int, int], source: Frame) -> av.VideoStream:
        frame_rate = max(Fraction(1), 1 / source.duration).limit_denominator(1001)  # Nominal.
        if "libx264" in av.codecs_available:
            options = dict(crf="20", preset="veryfast")
            stream = self._container.add_stream("libx264", frame_rate, options)
        else:
            stream = self._container.add_stream("mpeg4", frame_rate, dict(qmin="3", qmax="3"))
        stream.width, stream.height = size
        stream.pix_fmt = "yuv420p"
        context = stream.codec_context
        context.time_base = stream.time_base = self._time_base
        context.sample_aspect_ratio = source.pixel_aspect_ratio
        context.colorspace = context.color_primaries = context.color_trc = Colorspace.ITU709
        context.max_b_frames = 0  # Packets are then in the order of `_pending_durations`.
        return stream

    def _encode_frame(self, stream: av.VideoStream, frame: av.VideoFrame | None) -> None:
        for packet in stream.encode(frame):
            packet.duration = self._pending_durations.popleft()
            self._container.mux(packet)
