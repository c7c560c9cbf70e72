"""How many cores and how much memory this process may use, also inside a container."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def cores() -> int:
    """The cores that this process may run on, or fewer if its CPU quota is lower."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        counts += (math.ceil(quota / period) for quota, period in _limits("cpu", *names))
    return min((count for count in counts if count and count > 0), default=1)


def cores_for_this_rank() -> int:
    """This rank's share of `cores`, if a launcher has started several on this machine."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return math.ceil(cores() / max(int(ranks) if ranks.isdecimal() else 1, 1))


def memory_limits() -> list[int]:
    """The cgroups' memory limits in bytes. There are none outside a container."""
    names = "memory.max", "memory.high", "memory.limit_in_bytes"
    return [limit for name in names for (limit,) in _limits("memory", name)]


def _limits(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for this process's cgroup (v1 or v2) and each one above it."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            top, own = _CGROUPS / (controllers and controller), Path(group.lstrip("/"))
            for level in (own, *own.parents):
                with suppress(OSError, ValueError):  # There is no such file, or it says "max".
                    texts = [(top / level / name).read_text() for name in names]
                    yield [int(word) for text in texts for word in text.split()]
