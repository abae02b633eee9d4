"""Keeping a server's resident memory near to what it uses."""

import ctypes
import os
import platform

_MALLOC_OPTIONS = {"MALLOC_TRIM_THRESHOLD_": -1, "MALLOC_MMAP_THRESHOLD_": -3}
_THRESHOLD = 2**22


def return_freed_memory() -> None:
    """Give large blocks back to the system. glibc would keep hundreds of megabytes of old bodies.

    It holds for the rest of the process, so only modekit's own processes call it. The user's own
    variables win.
    """
    if platform.libc_ver()[0] == "glibc" and not _MALLOC_OPTIONS.keys() & os.environ.keys():
        for option in _MALLOC_OPTIONS.values():
            ctypes.CDLL(None).mallopt(option, _THRESHOLD)
