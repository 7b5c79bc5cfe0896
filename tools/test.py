#!/usr/bin/env python3
"""The same as `mmdeform test`."""

from mmdeform.cli import run_program

if __name__ == "__main__":
    run_program("test")
