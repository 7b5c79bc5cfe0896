"""Run a Python script with mmdeform's replacements for compiled deformable extensions."""

import argparse
import os
import runpy
import sys
from pathlib import Path

from .registration import register_extensions


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m mmdeform.integrations", description=__doc__)
    parser.add_argument("script", metavar="SCRIPT", help="path of the script")
    parser.add_argument("args", metavar="ARGS", nargs="*", default=[], help="arguments of SCRIPT")
    script = parser.parse_args(sys.argv[1:2]).script
    if not Path(script).is_file():
        parser.error(f"SCRIPT must be an existing file, got {script!r}")
    register_extensions()
    os.environ["MMDEFORM_REGISTER_EXTENSIONS"] = "1"  # Child processes read this at startup.
    del sys.argv[0]
    if not sys.flags.safe_path:
        # Match the import path of `python SCRIPT`.
        sys.path[0] = str(Path(script).resolve().parent)
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
