"""Run by test_runtime.py: use the library, and print which global state differs after each step, as JSON."""

import csv
import ctypes
import json
import logging
import os
import platform
import random
import signal
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from transformers.utils import logging as transformers_logging

# Importing these sets environment variables or warnings filters, in any program.
DEPENDENCIES = ("torch._dynamo", "transformers.modeling_utils", "transformers.generation.utils", "matplotlib.figure")


class MallocInfo(ctypes.Structure):
    _fields_ = (("before", ctypes.c_int * 3), ("mmap_count", ctypes.c_int), ("after", ctypes.c_int * 6))


def is_large_block_mmapped():
    """Whether a 31 MB block gets its own mapping, as it does under the default M_MMAP_THRESHOLD of glibc."""
    if platform.libc_ver()[0] != "glibc":
        return None
    libc = ctypes.CDLL(None)
    libc.mallinfo.restype = MallocInfo
    libc.malloc.restype = ctypes.c_void_p
    mmap_count = libc.mallinfo().mmap_count
    libc.malloc(31 << 20)  # Not freed, so that the threshold stays below this size.
    return libc.mallinfo().mmap_count > mmap_count


def take_snapshot():
    tqdm_hook = transformers_logging.set_tqdm_hook(None)
    transformers_logging.set_tqdm_hook(tqdm_hook)
    loggers = [logging.getLogger(name) for name in ("", "unmask", "transformers")]
    return {
        **{f"environment {name}": value for name, value in os.environ.items()},
        **{f"warnings filter {entry}": True for entry in warnings.filters},
        "csv_field_limit": csv.field_size_limit(),
        "python_rng": random.getstate(),
        "numpy_rng": np.random.get_state()[1].tolist(),
        "torch_rng": torch.get_rng_state().tolist(),
        "cudnn_attention": torch.backends.cuda.cudnn_sdp_enabled(),
        "matmul_precision": torch.get_float32_matmul_precision(),
        "default_dtype": torch.get_default_dtype(),
        "grad_enabled": torch.is_grad_enabled(),
        "thread_count": torch.get_num_threads(),
        "loggers": [(logger.level, list(logger.handlers), logger.propagate) for logger in loggers],
        "progress_bars": (transformers_logging.is_progress_bar_enabled(), tqdm_hook),
        "signal_handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
    }


def main(work_directory, *model_directories):
    for name in DEPENDENCIES:
        import_module(name)
    logging.getLogger("transformers").setLevel(logging.NOTSET)
    expected = take_snapshot()
    changes = {}

    def record_changes(step_name):
        actual = take_snapshot()
        changes[step_name] = sorted(key for key in expected | actual if expected.get(key) != actual.get(key))

    import unmask
    from unmask.text.stories import stories

    import_module("unmask.workflows.train")
    record_changes("import")
    if is_large_block_mmapped() is False:
        changes["import"].append("malloc")

    models = [unmask.load(directory, "cpu") for directory in model_directories]
    record_changes("load")
    with ThreadPoolExecutor(3) as executor:
        list(executor.map(lambda directory: unmask.load(directory, "cpu"), model_directories))
    record_changes("concurrent load")
    for model in models:
        model.generate("Mia", length=2)
        model.score(["Mia walked."])
    record_changes("sample")

    data_file = Path(work_directory, "stories.csv")
    data_file.write_text("text\n" + "".join(f'"{story}"\n' for story in stories(100) if '"' not in story))
    unmask.train(data_file, Path(work_directory, "model"), from_=model_directories[0], steps=2, device="cpu")
    record_changes("train")
    print(json.dumps(changes))


if __name__ == "__main__":
    main(*sys.argv[1:])
