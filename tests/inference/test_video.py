import contextlib
import errno
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from helpers import capture_error, read_json, run_command, run_successfully
from PIL import Image

from mmdeform import Predictor
from mmdeform.inference.input_files import find_input_files
from mmdeform.inference.video import Frame, VideoReader, VideoWriter

MILLISECOND = Fraction(1, 1000)


def generate_frames(count, shape=(48, 64, 3)):
    return np.random.default_rng(0).integers(256, size=(count, *shape), dtype=np.uint8)


def write_video(path, frames, codec="ffv1", pix_fmt="bgr0", rotation=None, **open_kwargs):
    """Write `frames` at 10 frames per second. The default codec is lossless."""
    path.parent.mkdir(exist_ok=True)
    with av.open(path, "w", **open_kwargs) as container:
        height, width = frames[0].shape[:2]
        stream = container.add_stream(codec, 10, width=width, height=height, pix_fmt=pix_fmt)
        if rotation:
            stream.set_display_rotation(rotation)
        for pixels in frames:
            source_format = "rgb24" if pixels.ndim == 3 else pix_fmt
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, source_format)))
        container.mux(stream.encode())
    return path


def read_with_opencv(path):
    """Return the frames' timestamps in milliseconds, and their RGB pixels."""
    capture, timestamps, frames = cv2.VideoCapture(str(path)), [], []
    while capture.grab():
        timestamps.append(capture.get(cv2.CAP_PROP_POS_MSEC))
        frames.append(capture.retrieve()[1][..., ::-1])
    return timestamps, frames


@pytest.mark.parametrize("codec", ["h264", "mpeg4"])
def test_writer_preserves_timestamps_colors_and_aspect_ratio(codec, tmp_path, monkeypatch):
    if codec == "mpeg4":
        monkeypatch.setattr(av, "codecs_available", set())
    timestamps, color = [0, 15, 30, 500, 700], (200, 40, 90)
    with contextlib.closing(VideoWriter(path := tmp_path / "clip.mp4")) as writer:
        for timestamp in timestamps:
            source = Frame(None, timestamp * MILLISECOND, 15 * MILLISECOND, Fraction(4, 3))
            writer.write_frame(Image.new("RGB", (63, 47), color), source)
    assert read_with_opencv(path)[0] == pytest.approx(timestamps)
    with av.open(path) as container:
        stream = container.streams.video[0]
        assert (stream.codec_context.name, stream.width, stream.height) == (codec, 64, 48)
        assert container.duration / av.time_base == pytest.approx(0.715)
    frames = list(VideoReader(path))
    assert [frame.timestamp / MILLISECOND for frame in frames] == timestamps
    assert frames[0].pixel_aspect_ratio == Fraction(4, 3)
    np.testing.assert_allclose(frames[-1].pixels[20, 20], color, atol=4)


@pytest.mark.parametrize("rotation", [90, 180, 270])
def test_reader_rotates_frames_like_opencv(rotation, tmp_path):
    path = write_video(tmp_path / "clip.mov", generate_frames(2), "png", "rgb24", rotation)
    np.testing.assert_array_equal(list(VideoReader(path))[1].pixels, read_with_opencv(path)[1][1])


@pytest.mark.parametrize("suffix", ["avi", "h264", "ts"])
def test_timestamps_start_at_zero_and_are_in_display_order(suffix, tmp_path):
    frames = np.repeat(generate_frames(1), 12, 0)  # Static content makes x264 use B-frames.
    path = write_video(tmp_path / f"clip.{suffix}", frames, "libx264", "yuv420p")
    assert [10 * frame.timestamp for frame in VideoReader(path)] == list(range(12))


def test_reader_applies_mirroring_and_rotates_aspect_ratio(tmp_path):
    pixels = generate_frames(1)[0]
    with av.open(path := tmp_path / "clip.mov", "w") as container:
        stream = container.add_stream("png", 10, width=64, height=48, pix_fmt="rgb24")
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(90, hflip=True)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")) + stream.encode())
    (frame,) = VideoReader(path)
    assert frame.pixel_aspect_ratio == Fraction(1, 2)
    np.testing.assert_array_equal(frame.pixels, np.rot90(pixels)[:, ::-1])


@pytest.mark.parametrize("bit_depth", [12, 16])
def test_reader_returns_raw_values_of_high_bit_depth_gray_video(bit_depth, tmp_path):
    frames = np.random.default_rng(0).integers(1 << bit_depth, size=(2, 48, 64), dtype=np.uint16)
    path = write_video(tmp_path / "clip.mkv", frames, pix_fmt=f"gray{bit_depth}le")
    np.testing.assert_array_equal([frame.pixels for frame in VideoReader(path)], frames)


@pytest.mark.parametrize("suffix", ["avi", "mkv", "mp4"])
def test_reader_reports_truncated_file(suffix, tmp_path):
    options = dict(movflags="faststart") if suffix == "mp4" else {}
    path = tmp_path / f"clip.{suffix}"
    write_video(path, generate_frames(30), "mpeg4", "yuv420p", container_options=options)
    assert len(list(reader := VideoReader(path))) == 30 and reader.error is None
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert 5 < len(list(reader := VideoReader(path))) < 30 and reader.error


def test_videos_are_recognized_by_content(tmp_path):
    frames = generate_frames(20)
    videos = [
        write_video(tmp_path / "camera.dat", frames, "mpeg2video", "yuv420p", format="mpegts"),
        write_video(tmp_path / "misnamed.jpg", frames, format="matroska"),
        write_video(tmp_path / "no_suffix", frames, "mpeg4", "yuv420p", format="mp4"),
    ]
    images = [tmp_path / f"photo.{suffix}" for suffix in ("avif", "gif", "jpg", "png")]
    for path in images:
        Image.fromarray(frames[0]).save(path)
    (tmp_path / "notes.txt").write_text("FFmpeg can render text as video.\n" * 100)
    (tmp_path / "playlist.ffconcat").write_text("ffconcat version 1.0\nfile camera.dat\n")
    inputs = find_input_files([tmp_path], include_videos=True)
    assert (inputs.images, inputs.videos, len(inputs.skipped)) == (images, videos, 2)


def test_predict_writes_video_and_detections_per_frame(trained_work_dir, tmp_path):
    paths = sorted((trained_work_dir / "data/val").iterdir())[:5]
    frames = [np.asarray(Image.open(path)) for path in paths]
    write_video(tmp_path / "in/clip.AVI", frames)
    (tmp_path / "in/broken.mp4").write_text("not a video")
    result = run_command(
        "predict", trained_work_dir / "epoch_4.pth", tmp_path / "in", "--out", tmp_path / "out"
    )
    assert result.status == 1 and "broken.mp4: cannot be read as a video" in result.err
    saved = read_json(tmp_path / "out/predictions.json")
    assert [image["frame"] for image in saved["images"]] == [0, 1, 2, 3, 4]
    assert [image["timestamp"] for image in saved["images"]] == [0, 0.1, 0.2, 0.3, 0.4]
    expected = Predictor(trained_work_dir / "epoch_4.pth")(frames[4]).pred_instances.scores
    expected = expected[expected >= read_json(trained_work_dir / "metrics.json")["score_threshold"]]
    scores = [entry["score"] for entry in saved["annotations"] if entry["image_id"] == 5]
    assert scores and scores == pytest.approx(expected.tolist(), abs=1e-4)
    timestamps, _ = read_with_opencv(tmp_path / "out" / saved["images"][0]["video"])
    assert timestamps == pytest.approx([0, 100, 200, 300, 400])


def test_frames_of_16_bit_video_have_one_scale(trained_work_dir, tmp_path, caplog):
    frames = np.full((3, 48, 64), 800, np.uint16)
    frames[1, :8] = 4000  # Only this frame uses 12 bits.
    path = write_video(tmp_path / "clip.mkv", frames, pix_fmt="gray16le")
    checkpoint = trained_work_dir / "epoch_4.pth"
    run_successfully("predict", checkpoint, path, "--out", tmp_path, "--score-thr", 1)
    _, rendered_frames = read_with_opencv(tmp_path / "videos/clip.mp4")
    assert list(map(np.median, rendered_frames)) == pytest.approx([800 / 16] * 3, abs=4)
    assert caplog.text.count("trained on 8-bit images") == 1


def test_predict_does_not_overwrite_input_video(trained_work_dir, tmp_path):
    path = write_video(tmp_path / "videos/clip.mp4", generate_frames(2), "mpeg4", "yuv420p")
    expected_bytes = path.read_bytes()
    run_successfully("predict", trained_work_dir / "epoch_4.pth", path, "--out", tmp_path)
    assert path.read_bytes() == expected_bytes
    assert read_json(tmp_path / "predictions.json")["images"][0]["video"] == "videos/clip_2.mp4"
    assert find_input_files([tmp_path], include_videos=True).videos == [path]


def fail_on_third_frame(monkeypatch, error):
    write_frame = VideoWriter.write_frame

    def write_frame_or_raise(writer, image, source):
        if source.timestamp > 0.15:
            raise error
        write_frame(writer, image, source)

    monkeypatch.setattr(VideoWriter, "write_frame", write_frame_or_raise)


def test_encoder_failure_keeps_predictions_of_all_frames(trained_work_dir, tmp_path, monkeypatch):
    fail_on_third_frame(monkeypatch, OSError(errno.ENOSPC, "No space left on device"))
    path = write_video(tmp_path / "clip.mkv", generate_frames(6))
    message = capture_error(
        "predict", trained_work_dir / "epoch_4.pth", path, "--out", tmp_path / "out"
    )
    assert "clip.mkv: cannot write the video" in message
    images = read_json(tmp_path / "out/predictions.json")["images"]
    assert len(images) == 6 and not any("video" in image for image in images)
    assert not list((tmp_path / "out/videos").iterdir())


def test_interrupt_keeps_encoded_frames(trained_work_dir, tmp_path, monkeypatch):
    fail_on_third_frame(monkeypatch, KeyboardInterrupt())
    path = write_video(tmp_path / "clip.mkv", generate_frames(6))
    assert (
        run_command(
            "predict", trained_work_dir / "epoch_4.pth", path, "--out", tmp_path / "out"
        ).status
        == 130
    )
    images = read_json(tmp_path / "out/predictions.json")["images"]
    assert len(images) == 3
    assert len(read_with_opencv(tmp_path / "out" / images[0]["video"])[1]) == 2
