"""Tunes the C library's memory allocator, where it is glibc's. For processes that fedbeam owns."""

import ctypes
import sys
from collections.abc import Callable

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def release_memory() -> None:
    """Returns freed memory to the system. Compiling leaves much."""
    if trim := _glibc("malloc_trim"):
        trim(0)


def keep_freed_memory() -> None:
    """Has glibc serve large blocks from its heap, and keep them, for the rest of the process.

    Left to adapt its thresholds, it can make a plan's steps a third slower.
    """
    if tune := _glibc("mallopt"):
        tune(_M_TRIM_THRESHOLD, 128 << 20)
        tune(_M_MMAP_THRESHOLD, 32 << 20)


def _glibc(name: str) -> Callable[..., int] | None:
    """A function of the C library, or None where it has none of that name."""
    return getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None
