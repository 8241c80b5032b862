"""Process-wide settings. The library restores those that it changes; only `configure_process` changes any for good.

The command imports this module before it parses its arguments, so it must not import PyTorch.
"""

import ctypes
import logging
import os
import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

ONEDNN_CACHE_VARIABLES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
ONEDNN_CACHE_CAPACITY = 128

# Parameter numbers of mallopt(3).
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
TRIM_THRESHOLD_BYTES = 512 << 20
MMAP_THRESHOLD_BYTES = 32 << 20

MODEL_IO_LOCK = threading.RLock()
"""Serializes loading and saving, during which transformers and this library replace and restore global state."""


def configure_process() -> None:
    """Tune this process for training and sampling on a CPU, as the `unmask` command does.

    The settings cannot be undone. Call it before the first matrix multiplication, when oneDNN sizes its caches.

    - oneDNN caches 128 bf16 kernels instead of 1,024, unless its environment variables are already set. Nearly every
      batch has new shapes, so the larger caches only retain 1 to 2 GB.
    - glibc's malloc retains up to 512 MB of freed blocks of up to 32 MB each. Otherwise every step page-faults its
      tensors in again, which can take a quarter of its time.
    """
    for variable in ONEDNN_CACHE_VARIABLES:
        os.environ.setdefault(variable, str(ONEDNN_CACHE_CAPACITY))
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES)
        libc.mallopt(M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES)


@contextmanager
def preserve_log_level(logger_name: str) -> Iterator[None]:
    """Restore the logger's own level on exit, including NOTSET."""
    logger = logging.getLogger(logger_name)
    level = logger.level
    try:
        yield
    finally:
        logger.setLevel(level)


class ReferenceCountedContext:
    """Shares a context manager between threads: the first to enter enters it, and the last to exit exits it.

    If overlapping calls each saved and restored a global setting, one would restore the other's temporary value.
    """

    def __init__(self, create_context: Callable[[], AbstractContextManager[object]]) -> None:
        self._create_context = create_context
        self._exit_stack = ExitStack()
        self._lock = threading.Lock()
        self._reference_count = 0

    def __enter__(self) -> None:
        with self._lock:
            if self._reference_count == 0:
                self._exit_stack.enter_context(self._create_context())
            self._reference_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if self._reference_count == 0:
                self._exit_stack.close()
