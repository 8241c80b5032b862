"""Runs a function in a child process with limits on CPU time and memory.

A short pattern or schema can need exponential time and memory, so the host process never interprets either.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from unmask.errors import UnmaskError

MAX_CPU_SECONDS = 10
MAX_MEMORY_BYTES = 1 << 30
# Wall-clock time. It is longer than the CPU limit so that the load on the machine does not decide what compiles.
TIMEOUT_SECONDS = 60

Result = TypeVar("Result")


def run_in_worker(function: Callable[[], Result], subject: str) -> Result:
    """Return the result of the picklable `function`, or raise its `UnmaskError`. Errors name `subject`."""
    command = [sys.executable, "-P", "-m", __name__, str(MAX_CPU_SECONDS), str(MAX_MEMORY_BYTES)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    try:
        process = subprocess.run(
            command, input=pickle.dumps(function), capture_output=True, env=environment, timeout=TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise UnmaskError(f"The {subject} did not compile within {TIMEOUT_SECONDS} seconds. Simplify it.") from None
    if process.returncode == 0:
        result: Result | UnmaskError = pickle.loads(process.stdout)
        if isinstance(result, UnmaskError):
            raise result
        return result
    stderr = process.stderr.decode(errors="replace")
    last_line = stderr.strip().rpartition("\n")[2][:200]
    if sys.platform != "win32" and process.returncode == -signal.SIGXCPU:
        raise UnmaskError(f"The {subject} needs over {MAX_CPU_SECONDS} seconds of CPU time to compile. Simplify it.")
    if "MemoryError" in stderr:
        raise UnmaskError(f"The {subject} needs over {MAX_MEMORY_BYTES >> 20:,} MiB of memory to compile. Simplify it.")
    if "RecursionError" in stderr:
        raise UnmaskError(f"The {subject} is nested too deeply.")
    raise UnmaskError(f"The {subject} could not be compiled (exit status {process.returncode}): {last_line}")


def _set_resource_limits(cpu_seconds: int, memory_bytes: int) -> None:
    if sys.platform == "win32":
        return
    import resource

    limits = {resource.RLIMIT_CPU: cpu_seconds, resource.RLIMIT_AS: memory_bytes, resource.RLIMIT_CORE: 0}
    for kind, limit in limits.items():
        with suppress(ValueError):  # the hard limit is already lower, or the system does not support this kind
            resource.setrlimit(kind, (limit, resource.getrlimit(kind)[1]))


def main() -> None:
    _set_resource_limits(int(sys.argv[1]), int(sys.argv[2]))
    function = pickle.load(sys.stdin.buffer)
    try:
        result = function()
    except UnmaskError as error:
        result = UnmaskError(str(error).encode(errors="backslashreplace").decode())
    pickle.dump(result, sys.stdout.buffer)


if __name__ == "__main__":
    main()
