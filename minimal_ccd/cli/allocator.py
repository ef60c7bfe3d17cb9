"""Settings of the whole process, which the command may change and a library may not."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


def keep_freed_memory() -> None:
    """glibc returns each large tensor to the system, so each layer faults its pages in anew."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # The most that it takes.
        mallopt(_M_TRIM_THRESHOLD, 512 * 2**20)


@contextmanager
def no_cycle_collection() -> Iterator[None]:
    """For imports and tables: millions of objects that stay, which the collector would keep
    walking, until the process has ended.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()
