import functools
import http.server
import shutil
import threading

import operator_helpers  # noqa: F401  Imported first to configure Triton and the threads.
import pytest
import torch

# isort: split
from helpers import run_training
from hypothesis import settings
from mmengine.registry import init_default_scope

from mmdeform.datasets.synthetic import write_shapes

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def reset_scope_and_seed():
    init_default_scope("mmdet")
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def disable_reports(request, monkeypatch):
    """Disable reports, which take longer to render than the training runs of most tests."""
    if not request.node.get_closest_marker("with_reports"):
        monkeypatch.setattr("mmdeform.engine.hooks.ReportHook._write_report", lambda *a, **k: None)


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    write_shapes(root, dict(train=8, val=5))
    return root


@pytest.fixture
def shapes_copy(shapes, tmp_path):
    """Return a copy of the `shapes` dataset that the test may edit."""
    return shutil.copytree(shapes, tmp_path / "shapes")


@pytest.fixture(scope="session")
def trained_work_dir(tmp_path_factory):
    """Return the work directory of a run that detects objects. Its dataset is in `data`."""
    work_dir = tmp_path_factory.mktemp("trained")
    write_shapes(work_dir / "data", dict(train=160, val=11))
    result = run_training(
        work_dir / "data", work_dir, "train_cfg.max_epochs=4", "train_cfg.val_interval=2"
    )
    (work_dir / "console.txt").write_text(result.out)
    return work_dir


@pytest.fixture
def server_url(tmp_path, monkeypatch):
    """Serve `tmp_path` on the loopback interface, with an empty download cache."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
