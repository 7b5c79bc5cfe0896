"""Tune Python's garbage collector and glibc's allocator."""

import contextlib
import ctypes
import gc
import platform
from collections.abc import Iterator

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@contextlib.contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the garbage collector in a block that allocates many long-lived objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def retain_freed_memory() -> None:
    """Stop glibc from unmapping freed memory, to avoid page faults in every iteration."""
    if _glibc:
        _glibc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The maximum of glibc's dynamic threshold.
        _glibc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def release_freed_memory() -> None:
    """Return freed heap memory to the OS, to lower peak memory use before a large allocation."""
    if _glibc:
        _glibc.malloc_trim(0)
