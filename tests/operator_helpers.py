"""Helpers for the operators' tests, which need no OpenMMLab package."""

import functools
import inspect
import itertools
import os
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

if not torch.cuda.is_available():  # Triton reads this when it is imported.
    os.environ["TRITON_INTERPRET"] = "1"

if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):  # The workers share the cores.
    torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())

ROOT = Path(__file__).parents[1]
REFERENCE_DATA = Path(os.environ.get("MMDEFORM_REFERENCE_DATA", ROOT.parent / "shared"))
MAX_EXAMPLES = 30  # The `device` fixture lowers this for Triton.


def list_pairs(low, high):
    return list(itertools.product(range(low, high + 1), repeat=2))


def _create_strategy(choices):
    if isinstance(choices, dict):
        return st.fixed_dictionaries({k: _create_strategy(v) for k, v in choices.items()})
    return st.sampled_from(choices)


def given_choices(**choices):
    """Apply Hypothesis's `given` after fixture setup, so that fixtures can set `MAX_EXAMPLES`."""

    def decorate_test(test):
        @functools.wraps(test)
        def run_property(**fixtures):
            phases = [Phase.generate]
            options = dict(derandomize=True, deadline=None, database=None, phases=phases)

            @settings(max_examples=MAX_EXAMPLES, **options)
            @given(_create_strategy(choices))
            def run_example(example):
                torch.manual_seed(0)
                test(**fixtures, **example)

            run_example()

        parameters = inspect.signature(test).parameters
        fixtures = [parameter for name, parameter in parameters.items() if name not in choices]
        run_property.__signature__ = inspect.Signature(fixtures)
        return run_property

    return decorate_test


def append_gradients(output, *inputs):
    """Return `output` and the gradients of `inputs`, for a fixed non-uniform output gradient."""
    grad = torch.linspace(-1, 9, output.numel()).view(output.shape).sin().to(output)
    return output, *torch.autograd.grad(output, inputs, grad)


def get_reference_path(relative):
    path = REFERENCE_DATA / relative
    if not path.exists():
        pytest.skip(f"requires {relative} in MMDEFORM_REFERENCE_DATA")
    return path
