"""Time loading and validating a COCO train2017-sized file, against mmdet's `CocoDataset`."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from timing import print_table, report_ratio

IMAGES, BOXES, CLASSES = 118_000, 860_000, [f"class {number}" for number in range(80)]


def generate_dataset(root: Path, fraction: float) -> None:
    """Write a dataset of `fraction` times COCO's size to `root`, with 12-point polygons.

    The image files are empty, because the images of a dataset this large are not opened.
    """
    rng, images, boxes = np.random.default_rng(0), round(fraction * IMAGES), round(fraction * BOXES)
    (root / "images").mkdir(parents=True)
    for id in range(images):
        (root / f"images/{id:012d}.jpg").touch()
    numbers = rng.uniform(2, 200, (boxes, 28)).round(2).tolist()
    assignments = zip(
        rng.integers(images, size=boxes).tolist(), rng.integers(80, size=boxes).tolist()
    )
    content = dict(
        images=[
            dict(id=i, file_name=f"{i:012d}.jpg", width=640, height=480) for i in range(images)
        ],
        categories=[dict(id=id, name=name) for id, name in enumerate(CLASSES)],
        annotations=[
            dict(id=id, image_id=image, category_id=category, iscrowd=0)
            | dict(bbox=row[:4], area=row[2] * row[3], segmentation=[row[4:]])
            for id, (row, (image, category)) in enumerate(zip(numbers, assignments))
        ],
    )
    (root / "train.json").write_text(json.dumps(content))


def measure_loading(loader: str, root: str) -> None:
    """Print the seconds that `loader` takes to load `root`, and the peak memory increase in MB."""
    from mmdet.datasets import CocoDataset

    from mmdeform.datasets import DetectionDataset
    from mmdeform.datasets.split import DataRequirements

    settings = dict(data_root=root, ann_file="train.json", data_prefix=dict(img="images"))
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    if loader == "mmdet":
        CocoDataset(**settings, metainfo=dict(classes=CLASSES))
    else:
        assert not DetectionDataset(**settings).split.collect_errors(DataRequirements())
    peak_growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(json.dumps([time.perf_counter() - start, peak_growth / 1024]))


def run_subprocess(*args: object) -> str:
    """Run this script in a new process, so that each measurement has its own peak memory."""
    return subprocess.check_output([sys.executable, __file__, *map(str, args)], text=True)


def main() -> None:
    results = []
    with tempfile.TemporaryDirectory() as directory:
        for fraction, loaders in ((1, ["mmdet", "mmdeform"]), (0.1, ["mmdeform"])):
            run_subprocess("generate", root := Path(directory, str(fraction)), fraction)
            results += [
                [k, fraction, *json.loads(run_subprocess(k, root).splitlines()[-1])]
                for k in loaders
            ]
    rows = [
        [loader, fraction, f"{seconds:.1f}", f"{size:.0f}"]
        for loader, fraction, seconds, size in results
    ]
    print_table(["Loader", "Fraction of COCO's size", "Seconds", "Peak MB"], rows)
    peer, actual, tenth = results
    for column, name in ((2, "Time"), (3, "Memory")):
        report_ratio(f"{name} relative to CocoDataset", actual[column] / peer[column], maximum=1)
        report_ratio(
            f"{name} for a tenth of the file, relative to the full file",
            tenth[column] / actual[column],
            maximum=0.13,
        )


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    elif sys.argv[1] == "generate":
        generate_dataset(Path(sys.argv[2]), float(sys.argv[3]))
    else:
        measure_loading(*sys.argv[1:])
