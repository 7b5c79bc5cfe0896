#!/usr/bin/env python3
"""The same as `mmdeform train`."""

from mmdeform.cli import run_program

if __name__ == "__main__":
    run_program("train")
