import json
import re
import shutil

import pytest
import torch
from helpers import HTML_INJECTION, capture_error, evaluate_in_chromium, read_json, run_successfully

from mmdeform import Predictor

PROBE = """(() => {
  layerMenu.value = "backbone.layer4.1.conv2";
  layerMenu.dispatchEvent(new Event("change"));
  const box = canvas.getBoundingClientRect();
  const clientX = box.left + box.width * 80.5 / 128, clientY = box.top + box.height * 40.5 / 128;
  canvas.dispatchEvent(new PointerEvent("pointermove", { clientX, clientY }));
  return {
    status: statusLine.textContent, title: document.title, name: imageMenu.value,
    pixel: [...canvas.getContext("2d").getImageData(402, 202, 1, 1).data],
    points: traceSamplingPoints(images[0], images[0].layers[layerMenu.value], [5, 10])
      .map(p => p.position),
    captions: [...document.querySelectorAll("figcaption")].map(caption => caption.textContent),
  };
})()"""


def test_inspect_prints_table_and_json_for_config():
    assert re.search(
        r"backbone.layer4.1.conv2 +\| \d+ +\| 8 +\| 0 +\| deformable",
        run_successfully("inspect", "demo").out,
    )
    fields = json.loads(run_successfully("inspect", "demo", "--json", "--shape", 64, 96).out)
    assert fields["backbone.conv1"]["size"] == [7, 7]
    assert fields["backbone.conv1"]["shape"][2:] == [32, 48]
    assert "requires a checkpoint" in capture_error("inspect", "demo", "photo.jpg")


def test_inspect_measures_dilation_and_spread_on_dataset(trained_work_dir):
    fields = json.loads(
        run_successfully(
            "inspect",
            trained_work_dir / "epoch_4.pth",
            "--data",
            trained_work_dir / "data",
            "--json",
        ).out
    )
    groups = fields["backbone.layer4.1.conv1"]["effective_dilation"]
    assert sum(group["cells"] for group in groups.values()) == 11 * 16 * 16
    assert 0.5 < groups["small"]["mean"] < 4
    spread = fields["backbone.layer4.1.conv2"]["spread_by_size"]
    boxes = read_json(trained_work_dir / "data/annotations/instances_val.json")["annotations"]
    assert spread["objects"] == len(boxes) and spread["median_spread"] > 8


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_browser_sampling_points_match_python(trained_work_dir, tmp_path):
    checkpoint = torch.load(trained_work_dir / "epoch_4.pth", weights_only=True)
    checkpoint["meta"]["dataset_meta"]["classes"] = [
        f"</script>{HTML_INJECTION}{n}" for n in range(3)
    ]
    torch.save(checkpoint, tmp_path / "named.pth")
    image = shutil.copy(
        trained_work_dir / "data/val/0001.png", tmp_path / f"<!--<script>{HTML_INJECTION}.png"
    )
    run_successfully("inspect", tmp_path / "named.pth", image, "--out", tmp_path / "report.html")
    page = evaluate_in_chromium(tmp_path / "report.html", PROBE)
    assert page["status"].startswith("Cell (5, 10):") and "729 sampling points" in page["status"]
    assert page["pixel"] == [0, 255, 0, 255]
    assert page["title"] == "Receptive fields: named.pth" and page["name"] == image.name
    assert any(f"</script>{HTML_INJECTION}" in caption for caption in page["captions"])
    points, _ = (
        Predictor(tmp_path / "named.pth")
        .view(image)
        .sampling_points("backbone.layer4.1.conv2", (5, 10))
    )
    # The page quantizes displacements to 1/8 pixel, so a few points fall into an adjacent cell.
    assert ((torch.tensor(page["points"]) - points).abs().amax(1) < 0.25).float().mean() > 0.9
