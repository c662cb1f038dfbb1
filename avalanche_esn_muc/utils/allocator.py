"""Control of glibc's allocator during training. Each function is a no-op with another C library."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# Parameter ids of mallopt(3).
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
TRAINING_THRESHOLDS = {M_TRIM_THRESHOLD: 2**30, M_MMAP_THRESHOLD: 2**28}
# By default glibc raises both thresholds up to these limits as large blocks are freed. It can neither report the
# current values nor resume that adjustment after a call of mallopt.
DEFAULT_THRESHOLDS = {M_TRIM_THRESHOLD: 2**26, M_MMAP_THRESHOLD: 2**25}

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Make `malloc` reuse large freed blocks within the context, which avoids page faults in each training step.

    On exit, the blocks are released and the thresholds are reset to `DEFAULT_THRESHOLDS`. Thresholds that the user has
    set through glibc's environment variables are never changed.
    """
    _set_thresholds(TRAINING_THRESHOLDS)
    try:
        yield
    finally:
        _set_thresholds(DEFAULT_THRESHOLDS)
        trim_malloc()


def trim_malloc() -> None:
    """Release freed blocks to the operating system."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def _set_thresholds(thresholds: dict[int, int]) -> None:
    is_user_configured = "_threshold=" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name in os.environ for name in ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_")
    )
    if _GLIBC and not is_user_configured:
        for parameter, value in thresholds.items():
            _GLIBC.mallopt(parameter, value)
