"""Time the commands that have no peer implementation, on small and large inputs."""

import json
import shutil
import tempfile
from pathlib import Path

import cv2
from PIL import Image
from processes import MMDEFORM, run_command
from timing import print_table

from mmdeform.datasets.synthetic import IMAGE_SIZE, write_shapes


def write_video(images: Path, file: Path) -> Path:
    video = cv2.VideoWriter(
        str(file), cv2.VideoWriter.fourcc(*"MJPG"), 25, (IMAGE_SIZE, IMAGE_SIZE)
    )
    for image in sorted(images.iterdir()):
        video.write(cv2.imread(str(image)))
    video.release()
    return file


def copy_with_1200_classes(shapes: Path) -> Path:
    """Return a copy of the dataset `shapes`, reduced to 8 images, with 1,200 classes."""
    copy = shutil.copytree(shapes, shapes.with_name("many_classes"))
    for file in copy.glob("annotations/*.json"):
        content = json.loads(file.read_text())
        content["categories"] += [dict(id=id, name=f"class {id}") for id in range(4, 1201)]
        content["images"] = content["images"][:8]
        content["annotations"] = [box for box in content["annotations"] if box["image_id"] <= 8]
        file.write_text(json.dumps(content))
    return copy


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        few, many, run = (Path(directory, name) for name in ("few", "many", "run"))
        write_shapes(few, dict(train=16, val=4))
        write_shapes(many, dict(train=4000, val=200))
        one_epoch = "--epochs", 1
        run_command(*MMDEFORM, "train", "demo", "--data", few, "--work-dir", run, *one_epoch)
        model, image = run / "epoch_1.pth", few / "val/0001.png"
        video, large = write_video(many / "val", run / "clip.avi"), run / "large.jpg"
        Image.open(image).resize((10_000, 10_000)).save(large)
        cases = {
            "--help": ["--help"],
            "Start-up: inspect, the demo's table": ["inspect", "demo"],
            "check, 20 images": ["check", few],
            "check, 4,200 images": ["check", many],
            "predict, 1 image": ["predict", model, image, "--out", run / "one"],
            "predict, 200 images": ["predict", model, many / "val", "--out", run / "all"],
            "test, 200 images": ["test", "demo", model, "--data", many, "--work-dir", run / "test"],
            "inspect, rfcn_dcn_r101's table": ["inspect", "rfcn_dcn_r101"],
            "inspect, a report on 4 images": [
                "inspect",
                model,
                few / "val",
                "--out",
                run / "r.html",
            ],
            "inspect, dilation on 200 images": ["inspect", model, "--data", many],
            "export": ["export", model],
            "train, 2 steps": ["train", "demo", "--data", few, "--work-dir", run / "a", *one_epoch],
            "predict, a video of 200 frames": ["predict", model, video, "--out", run / "video"],
            "predict --tile 512, 10,000 pixels square": [
                *("predict", model, large, "--tile", 512, "--out", run / "tiles")
            ],
            "train small/rfcn_dcn, 1,200 classes, 4 steps": [
                *("train", "small/rfcn_dcn", "--data", copy_with_1200_classes(few), *one_epoch),
                *("--size", 384, "--work-dir", run / "many_classes"),
            ],
        }
        runs = {name: run_command(*MMDEFORM, *arguments) for name, arguments in cases.items()}
    rows = [[name, f"{run.seconds:.1f}", f"{run.megabytes:.0f}"] for name, run in runs.items()]
    print_table(["Command, on the demo model unless it names another", "Seconds", "Peak MB"], rows)


if __name__ == "__main__":
    main()
