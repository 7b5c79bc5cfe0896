"""Run an mmdet tool on a compiled mmcv. Usage: `run_mmdet_tool.py train CONFIG`."""

import importlib
import runpy
import sys
from pathlib import Path
from types import ModuleType

import mmcv

mmcv.__version__ = "2.1.0"  # mmdet rejects 2.2.0, the only release with a current build.
# mmengine's checkpoints need mmdeform's allowlist. An empty package module skips the other patches.
sys.modules["mmdeform"] = ModuleType("mmdeform")
sys.modules["mmdeform"].__path__ = [str(Path(__file__).parents[2] / "mmdeform")]
importlib.import_module("mmdeform.compat.mmengine_patches").allow_history_unpickling(mmcv)

import mmdet  # noqa: E402

sys.stdout.reconfigure(line_buffering=True)
del sys.argv[0]
runpy.run_path(
    str(Path(mmdet.__file__).parent / f".mim/tools/{sys.argv[0]}.py"), run_name="__main__"
)
