"""Allocator settings."""

import ctypes
import platform


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, since a fresh tensor otherwise page-faults on every step.

    This changes the whole process, so only our own commands and workers call it.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 512 << 20)
        mallopt(mmap_threshold, 32 << 20)
