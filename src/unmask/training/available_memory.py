"""How much more memory this process can allocate, and which limit decides that."""

import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil
import torch

PROCESS_CGROUP_FILE = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


class AvailableMemory(NamedTuple):
    byte_count: int
    limit_name: str


def get_available_memory(device: torch.device) -> AvailableMemory:
    """An upper bound on what can still be allocated on `device`. An Apple GPU shares the host's memory."""
    if device.type != "cuda":
        available = min(_iterate_host_limits())
        return available._replace(byte_count=max(0, available.byte_count))
    device_index = torch.cuda.current_device() if device.index is None else device.index
    free_bytes, total_bytes = torch.cuda.mem_get_info(device_index)
    allowed_bytes = int(total_bytes * torch.cuda.get_per_process_memory_fraction(device_index))
    usable_bytes = min(free_bytes + torch.cuda.memory_reserved(device_index), allowed_bytes)
    return AvailableMemory(usable_bytes - torch.cuda.memory_allocated(device_index), f"the free memory of {device}")


def _iterate_host_limits() -> Iterator[AvailableMemory]:
    """Memory that other processes hold counts as available, since they may release it."""
    process = psutil.Process()
    usage = process.memory_info()
    anonymous_bytes = usage.rss - getattr(usage, "shared", 0)  # file-backed pages can be evicted
    swap_bytes = psutil.swap_memory().total
    yield AvailableMemory(psutil.virtual_memory().total + swap_bytes - anonymous_bytes, "this machine's memory")
    if sys.platform != "linux":
        return
    for limit in _iterate_cgroup_limits(swap_bytes):
        yield AvailableMemory(limit - anonymous_bytes, "the cgroup memory limit")
    for resource, used_bytes, name in (
        (psutil.RLIMIT_AS, usage.vms, "ulimit -v"),
        (psutil.RLIMIT_DATA, usage.data, "ulimit -d"),
    ):
        soft_limit, _ = process.rlimit(resource)
        if soft_limit != psutil.RLIM_INFINITY:
            yield AvailableMemory(soft_limit - used_bytes, name)


def _iterate_cgroup_limits(swap_bytes: int) -> Iterator[int]:
    """The limits on memory plus swap of this process's cgroup and its ancestors, for cgroup v1 and v2."""
    try:
        memberships = PROCESS_CGROUP_FILE.read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group_name = membership.split(":", 2)
        group = PurePosixPath(group_name.lstrip("/"))
        for ancestor in (group, *group.parents):
            if not controllers:
                directory = CGROUP_ROOT / ancestor
                if (limit := _read_limit(directory / "memory.max")) is not None:
                    swap_limit = _read_limit(directory / "memory.swap.max")
                    yield limit + (swap_bytes if swap_limit is None else min(swap_bytes, swap_limit))
            elif "memory" in controllers.split(","):
                directory = CGROUP_ROOT / "memory" / ancestor
                if (limit := _read_limit(directory / "memory.limit_in_bytes")) is not None:
                    yield limit + swap_bytes
                if (limit := _read_limit(directory / "memory.memsw.limit_in_bytes")) is not None:
                    yield limit


def _read_limit(path: Path) -> int | None:
    """None if the file is missing or says "max"."""
    try:
        return int(path.read_text())
    except (OSError, ValueError):
        return None
