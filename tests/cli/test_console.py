"""Console output that does not depend on a command's results."""

import sys

from helpers import capture_error, run_python


def test_console_has_no_syntax_warning_or_leak_report(trained_work_dir, tmp_path):
    """Check the output when mmdet has no cached bytecode, so that compiling it emits warnings."""
    arguments = ["test", str(trained_work_dir / "epoch_4.pth"), "--work-dir", str(tmp_path)]
    result = run_python(f"""
import pathlib, sys
from mmdeform.cli import run_program
try:
    run_program(*{arguments!r})
finally:
    path = sys.modules["mmdet.models.backbones.trident_resnet"].__file__
    compile(pathlib.Path(path).read_text(), path, "exec")
""")
    assert result.returncode == 0, result.stderr
    assert "SyntaxWarning" not in result.stderr and "nanobind" not in result.stderr
    assert str(tmp_path) in result.stdout.splitlines()[-1]


def test_export_names_missing_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    message = capture_error("export", "model.pth")
    assert "pip install" in message and "onnxruntime" in message
    assert ("Python 3.12 to 3.14" in message) == (sys.version_info >= (3, 15))
