"""The startup hook and the patching finder, each in a new process."""

import os

import pytest
from helpers import run_python
from operator_helpers import ROOT

PRINT_PATCH_STATUS = "print(mmengine.Config._get_cfg_path.__module__.startswith('mmdeform'))"


def get_stdout(code, **environment):
    python_path = os.pathsep.join(map(str, [ROOT, ROOT / "startup"]))
    result = run_python(
        code, env=os.environ | dict(PYTHONPATH=python_path) | environment, timeout=120
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@pytest.mark.parametrize(
    "imports, disabled, expected",
    [("mmengine", "", "True"), ("mmengine", "1", "False"), ("mmengine, mmdeform", "1", "True")],
)
def test_startup_hook_applies_patches_unless_disabled(imports, disabled, expected):
    code = f"import {imports}; {PRINT_PATCH_STATUS}"
    assert get_stdout(code, MMDEFORM_NO_IMPORT_HOOK=disabled) == expected


def test_find_spec_imports_nothing_and_keeps_hook_active():
    code = f"""
import importlib.util, sys
module_names = set(sys.modules)
assert importlib.util.find_spec("mmdet") and set(sys.modules) == module_names
import mmengine
{PRINT_PATCH_STATUS}"""
    assert get_stdout(code) == "True"


@pytest.mark.parametrize("file_name", ["__init__.py", "import_hook.py", "mmengine_patches.py"])
def test_import_does_not_deadlock_while_another_thread_imports_mmdeform(file_name):
    code = f"""
import faulthandler, sys, threading, time
faulthandler.dump_traceback_later(60, exit=True)
started = threading.Event()
def delay_execution(event, args):
    path = args[0].co_filename if event == "exec" else ""
    if "mmdeform" in path and path.endswith({file_name!r}):
        started.set()
        time.sleep(0.3)
sys.addaudithook(delay_execution)
threading.Thread(target=__import__, args=["mmdeform"]).start()
started.wait()
import mmengine
{PRINT_PATCH_STATUS}"""
    assert get_stdout(code) == "True"


def test_finder_without_find_spec_is_skipped():
    code = f"""
import sys
sys.meta_path.insert(1, object())
import mmengine
{PRINT_PATCH_STATUS}"""
    assert get_stdout(code) == "True"
