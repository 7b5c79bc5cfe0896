"""Run each CPU benchmark in a separate process, and list every ratio with its goal."""

import argparse
import sys
from pathlib import Path

from processes import start_process

PARTS = (
    "operators weighted_sums runtimes integrations baselines upstream_tools evaluation commands "
    "data_loading analysis time_to_accuracy"
).split()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of: {', '.join(PARTS)} (default: all)")
    parts, summary, failed = parser.parse_args().parts or PARTS, [], False
    if unknown := set(parts) - set(PARTS):
        parser.error(f"unknown part {', '.join(unknown)}; choose from {', '.join(PARTS)}")
    for part in parts:
        print(f"## {part}", flush=True)
        with start_process(sys.executable, "-u", Path(__file__).with_name(f"{part}.py")) as process:
            for line in process.stdout:
                print(line, end="", flush=True)
                if " (goal " in line or line.startswith("Skipped"):
                    summary.append(f"{part}: {line.strip()}")
        if process.returncode:
            summary.append(f"{part}: FAILED")
            failed = True
    print("\n## Summary", *summary, sep="\n")
    return failed


if __name__ == "__main__":
    sys.exit(main())
