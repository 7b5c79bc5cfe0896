"""Build the configs in the docs, and run the Python examples and the tutorial's commands."""

import contextlib
import json
import re
import shlex
import shutil

import mmdet.registry
import pytest
import torch
import torchvision
from helpers import build_model, read_json, run_successfully
from mmengine.optim import build_optim_wrapper
from mmengine.registry import Registry
from operator_helpers import ROOT
from PIL import Image

import mmdeform
from mmdeform.analysis.offset_ablation import find_deformable_layers
from mmdeform.config import read_config

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def find_code_blocks(language, pages=PAGES):
    return [
        pytest.param(block, id=f"{page.stem}-{number}")
        for page in pages
        for number, block in enumerate(
            re.findall(f"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)
        )
    ]


def run_page_commands(name):
    for block in find_code_blocks("sh", [ROOT / "docs" / name]):
        run_successfully(*shlex.split(block.values[0], comments=True)[1:])


CONFIGS = [block for block in find_code_blocks("python") if block.values[0].startswith("_base_")]


@pytest.mark.parametrize("text", CONFIGS)
def test_configs_build(text, tmp_path):
    (tmp_path / "example.py").write_text(text)
    model = build_model(tmp_path / "example.py")
    assert find_deformable_layers(model)
    assert build_optim_wrapper(model, read_config(str(tmp_path / "example.py")).optim_wrapper)


@pytest.fixture(scope="module")
def tutorial_directory(shapes, tmp_path_factory):
    """Run the tutorial's commands with random backbone weights, and return their directory."""
    directory = tmp_path_factory.mktemp("reader")
    shutil.copytree(shapes, directory / "my_data")
    for name in ("train/0003.png", "train/0004.png"):
        (directory / "my_photos").mkdir(exist_ok=True)
        Image.open(shapes / name).save(
            directory / "my_photos" / ("first.jpg" if "3" in name else "second.jpg")
        )
    content = read_json(file := directory / "my_data/annotations/instances_train.json")
    content["images"] = content["images"][:2]
    content["annotations"] = [entry for entry in content["annotations"] if entry["image_id"] <= 2]
    file.write_text(json.dumps(content))
    torch.save(
        torchvision.models.resnet18(zero_init_residual=True).state_dict(),
        directory / "imagenet.pth",
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setattr(
            "huggingface_hub.hf_hub_download", lambda *names: str(directory / "imagenet.pth")
        )
        run_page_commands("your-data.md")
    return directory


@pytest.fixture(scope="module")
def exported_model(tutorial_directory):
    pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")
    with contextlib.chdir(tutorial_directory):
        run_page_commands("export.md")


def test_tutorial_writes_predictions(tutorial_directory):
    assert len(read_json(tutorial_directory / "my_predictions/predictions.json")["images"]) == 2
    assert len(list(tutorial_directory.glob("my_run/shown/*.jpg"))) == 5


@pytest.mark.parametrize(
    "code", [block for block in find_code_blocks("python") if block not in CONFIGS]
)
def test_python_examples_run(code, tutorial_directory, monkeypatch, request):
    if "onnx" in code:
        request.getfixturevalue("exported_model")
    monkeypatch.chdir(tutorial_directory)
    exec(code, {})


def test_every_registered_name_is_listed():
    mmdeform.register_all_modules()
    registries = [value for value in vars(mmdet.registry).values() if isinstance(value, Registry)]
    package_names = {
        name
        for r in registries
        for name, item in r.module_dict.items()
        if item.__module__.startswith("mmdeform")
    }
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    assert (
        len(package_names) > 20
        and {name for name in package_names if f"`{name}`" not in page} == set()
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
