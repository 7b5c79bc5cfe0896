import errno
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import capture_error, read_json, run_command, run_successfully, run_training
from PIL import Image
from pycocotools.coco import COCO

from mmdeform import Predictor
from mmdeform.inference.input_files import find_input_files
from mmdeform.visualization.labels import format_class_legend


def test_predictions_match_validation_predictions(trained_work_dir, tmp_path):
    command = (
        "predict",
        trained_work_dir / "epoch_4.pth",
        trained_work_dir / "data/val",
        "--out",
        tmp_path,
    )
    run_successfully(*command, "--score-thr", 0, "--batch-size", 1)
    saved, expected = (
        COCO(tmp_path / "predictions.json"),
        read_json(trained_work_dir / "predictions.json"),
    )
    assert [category["name"] for category in saved.cats.values()] == ["ring", "star", "cross"]
    assert [{key: entry[key] for key in expected[0]} for entry in saved.anns.values()] == expected
    result = Predictor(trained_work_dir / "epoch_4.pth")(trained_work_dir / "data/val/0001.png")
    expected_scores = [entry["score"] for entry in expected if entry["image_id"] == 1]
    assert result.pred_instances.scores.tolist() == expected_scores
    assert "predictions.json already exists" in capture_error(*command)


def test_batched_results_match_single_image_results(trained_work_dir):
    predictor = Predictor(trained_work_dir / "epoch_4.pth", batch_size=3)
    images = [Image.open(path) for path in sorted((trained_work_dir / "data/val").iterdir())[:5]]
    images[1] = images[1].crop((0, 0, 128, 70))
    with mock.patch.object(predictor.model, "test_step", wraps=predictor.model.test_step) as step:
        results = predictor(images)
    assert [len(call.args[0]["inputs"]) for call in step.call_args_list] == [2, 1, 2]
    for image, result in zip(images, results):
        expected = predictor(image).pred_instances.bboxes[:3]
        torch.testing.assert_close(result.pred_instances.bboxes[:3], expected, atol=0.01, rtol=0)


def test_predict_skips_unreadable_images(trained_work_dir, tmp_path):
    (tmp_path / "broken.jpg").write_text("not an image")
    Image.new("RGB", (900, 1)).save(tmp_path / "thin.png")
    inputs = tmp_path, tmp_path / "missing.png", trained_work_dir / "data/val/0001.png"
    result = run_command(
        "predict", trained_work_dir / "epoch_4.pth", *inputs, "--out", tmp_path / "out"
    )
    assert result.status == 1 and result.err.count("skipped ") == 3
    assert all(name in result.err for name in ("broken.jpg", "missing.png", "thin.png", "900×1"))
    assert len(read_json(tmp_path / "out/predictions.json")["images"]) == 1


def test_predict_deduplicates_output_names(trained_work_dir, tmp_path):
    for index in (1, 2):
        (tmp_path / str(index)).mkdir()
        shutil.copy(trained_work_dir / f"data/val/000{index}.png", tmp_path / f"{index}/photo.png")
    run_successfully(
        "predict", trained_work_dir / "epoch_4.pth", tmp_path, "--out", tmp_path / "out"
    )
    paths = [image["picture"] for image in read_json(tmp_path / "out/predictions.json")["images"]]
    assert paths == ["pictures/photo.jpg", "pictures/photo_2.jpg"]
    assert len({(tmp_path / "out" / path).read_bytes() for path in paths}) == 2


def test_full_disk_keeps_predictions(trained_work_dir, tmp_path, monkeypatch):
    write_bytes = Path.write_bytes

    def write_to_disk_with_three_files(path, content):
        if len(list(tmp_path.glob("pictures/*.jpg"))) >= 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    monkeypatch.setattr(Path, "write_bytes", write_to_disk_with_three_files)
    message = capture_error(
        "predict",
        trained_work_dir / "epoch_4.pth",
        trained_work_dir / "data/val",
        "--out",
        tmp_path,
    )
    assert "No space left" in message
    images = read_json(tmp_path / "predictions.json")["images"]
    assert ["picture" in image for image in images] == [True, True, False, False]


def write_tampered_checkpoint(trained_work_dir, directory, edit):
    """Save a checkpoint after `edit(meta, code)`. Running `code` creates `directory/executed`."""
    checkpoint = torch.load(trained_work_dir / "epoch_4.pth", weights_only=True)
    edit(checkpoint["meta"], f"open({str(directory / 'executed')!r}, 'w')")
    torch.save(checkpoint, directory / "tampered.pth")
    return directory / "tampered.pth"


def create_model_edit(**changes):
    def edit(meta, code):
        for key, create_value in changes.items():
            meta["mmdeform"]["config"]["model"][key] = create_value(code)

    return edit


class EvalOnUnpickle:
    def __init__(self, code):
        self.code = code

    def __reduce__(self):
        return eval, (self.code,)


def set_nms_type_to_code(meta, code):
    meta["mmdeform"]["config"]["model"]["test_cfg"]["rcnn"]["nms"]["type"] = code


def append_dotted_transform(meta, code):
    pipeline = meta["mmdeform"]["config"]["test_dataloader"]["dataset"]["pipeline"]
    pipeline.append(dict(type="timeit.timeit", stmt=code, number=1))


@pytest.mark.parametrize(
    "edit",
    [
        lambda meta, code: meta.update(extra=EvalOnUnpickle(code)),
        create_model_edit(neck=lambda code: dict(type="timeit.timeit", stmt=code, number=1)),
        create_model_edit(
            neck=lambda code: dict(
                type="Deformable", base_type="timeit.timeit", deform={}, stmt=code
            )
        ),
        create_model_edit(neck=lambda code: dict(type="CameraMotionCompensation", warp_mode=code)),
        create_model_edit(_scope_=lambda code: "this"),
        create_model_edit(teacher_config=lambda code: "teacher.py"),
        set_nms_type_to_code,
        append_dotted_transform,
    ],
)
def test_predict_rejects_code_in_checkpoint(edit, trained_work_dir, tmp_path):
    path = write_tampered_checkpoint(trained_work_dir, tmp_path, edit)
    message = capture_error(
        "predict", path, trained_work_dir / "data/val", "--out", tmp_path / "out"
    )
    assert "allowed registered name" in message or "objects other than tensors" in message
    assert not Path(tmp_path / "executed").exists()


def test_config_text_in_checkpoint_is_not_executed(trained_work_dir, tmp_path):
    path = write_tampered_checkpoint(
        trained_work_dir, tmp_path, lambda meta, code: meta.update(cfg=code, config=code)
    )
    run_successfully(
        "predict", path, trained_work_dir / "data/val/0001.png", "--out", tmp_path / "out"
    )
    run_training(
        trained_work_dir / "data",
        tmp_path / "w",
        "train_cfg.max_epochs=4",
        flags=["--resume", path],
    )
    assert not (tmp_path / "executed").exists()


def test_predict_reads_all_images_in_directory_and_reports_other_files(trained_work_dir, tmp_path):
    photos, image = tmp_path / "photos", Image.open(trained_work_dir / "data/val/0001.png")
    (photos / ".cache").mkdir(parents=True)
    for name in ("a.GIF", "b.ppm", "c.jfif", ".cache/d.png", f"{'e' * 250}.png"):
        image.save(photos / name)
    image.save(photos / "pages.tif", save_all=True, append_images=[image])
    (photos / "clip.wav").touch()
    (photos / "loop").symlink_to(photos)
    (photos / "linked").symlink_to(trained_work_dir / "data/val")
    result = run_successfully(
        "predict", trained_work_dir / "epoch_4.pth", photos, "--out", tmp_path / "out"
    )
    assert len(list(tmp_path.glob("out/pictures/*.jpg"))) == 5 + 11
    assert "clip.wav" in result.err and "pages.tif: has several frames" in result.err
    (tmp_path / "out").rename(photos / "out")
    assert len(find_input_files([photos]).images) == 5 + 11  # Excludes the visualizations.


def test_class_names_without_glyphs_are_drawn_as_ids(trained_work_dir):
    predictor, image = (
        Predictor(trained_work_dir / "epoch_4.pth"),
        trained_work_dir / "data/val/0001.png",
    )
    result, renderings = predictor(image), []
    for predictor.classes in (["环", "نجمة", "крест"], ["#1", "#2", "крест"]):
        renderings.append(predictor.draw(image, result, score_thr=0).tobytes())
    assert renderings[0] == renderings[1]
    assert "#2 is 环" in format_class_legend(["a", "环"])


def test_evaluation_without_config_ignores_stored_hooks(trained_work_dir, tmp_path):
    def edit(meta, code):
        stored = meta["mmdeform"]["config"]
        stored["custom_hooks"] = [dict(type="timeit.timeit", stmt=code, number=1)]
        stored["custom_imports"] = dict(imports=["no_such_module"])

    path = write_tampered_checkpoint(trained_work_dir, tmp_path, edit)
    run_successfully("test", path, "--data", trained_work_dir / "data", "--work-dir", tmp_path)
    assert not (tmp_path / "executed").exists()
    path = write_tampered_checkpoint(trained_work_dir, tmp_path, append_dotted_transform)
    assert "type='timeit.timeit'" in capture_error("test", path)
