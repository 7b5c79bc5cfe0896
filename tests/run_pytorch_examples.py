"""Run the examples of docs/pytorch.md. CI calls this where no OpenMMLab package is installed."""

import importlib.util
import re
from pathlib import Path

installed = [
    name for name in ("mmdet", "mmcv", "mmengine", "cv2") if importlib.util.find_spec(name)
]
assert not installed, f"this check requires an environment without {installed}"
page = (Path(__file__).parents[1] / "docs/pytorch.md").read_text("utf-8")
examples = re.findall("```python\n(.*?)```", page, re.S)
assert examples
for example in examples:
    exec(example, {})
print(f"Ran {len(examples)} examples.")
