"""Run a command as a user would, and measure its time and peak memory."""

import os
import resource
import subprocess
import sys
import time
from typing import NamedTuple

MMDEFORM = sys.executable, "-m", "mmdeform"


class ProcessResult(NamedTuple):
    seconds: float
    core_seconds: float
    megabytes: float
    output: str


def start_process(*command: object) -> subprocess.Popen[str]:
    arguments = [str(word) for word in command]
    return subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def run_command(*command: object) -> ProcessResult:
    """Run `command`, and return its time, peak memory and output.

    A small intermediate process starts `command`, because a child inherits its parent's peak
    memory.
    """
    process = start_process(sys.executable, __file__, *command)
    output, _ = process.communicate()
    if process.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{output[-3000:]}")
    output, usage = output.rsplit("\n", 1)
    return ProcessResult(*map(float, usage.split()), output)


def require_environment_variable(variable: str, description: str) -> str:
    if not os.environ.get(variable):
        print(f"Skipped: set {variable} to {description}.")
        sys.exit()
    return os.environ[variable]


if __name__ == "__main__":
    start_time, status = time.perf_counter(), subprocess.call(sys.argv[1:])
    seconds, usage = time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"\n{seconds} {usage.ru_utime + usage.ru_stime} {usage.ru_maxrss / 1024}", end="")
    sys.exit(status)
