"""Select the device of a run."""

import contextlib
from collections.abc import Iterator

import torch
from mmengine.device import get_device, utils

from ..errors import UserError


def resolve_device(name: str | None) -> torch.device:
    """Return the device `name`.

    Raise `UserError` if a tensor cannot be created on the device. If `name` is None, the device is
    CUDA if available, and otherwise the CPU.
    """
    try:
        device = torch.device(name or get_device())
        torch.zeros(1, device=device).cpu()
    except (AssertionError, ImportError, RuntimeError) as error:
        cause = str(error).split(". ")[0].splitlines()[0]
        if "device string" in cause:
            cause = "expected a name such as cpu, cuda or cuda:1"
        raise UserError(f"cannot use the device {name}: {cause[:120]}") from None
    return device


@contextlib.contextmanager
def use_device(name: str | None) -> Iterator[None]:
    """Within the block, make mmengine use the device `name`, or its default if `name` is None."""
    with contextlib.ExitStack() as stack:
        if name is not None:
            device = resolve_device(name)
            if device.index is not None and device.type != "cpu":
                stack.enter_context(torch.get_device_module(device).device(device))
            stack.callback(setattr, utils, "DEVICE", utils.DEVICE)
            utils.DEVICE = device.type
        yield
