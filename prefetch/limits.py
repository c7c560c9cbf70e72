"""How many cores and how much memory this process may use, also inside a container or a job."""

import functools
import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")

# Where torchrun, Accelerate and DeepSpeed, Open MPI, and MPICH give a machine's number of ranks.
_RANK_COUNTS = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_SLURM_TASKS = "SLURM_STEP_TASKS_PER_NODE"  # Only srun sets it. A batch script is one process.


def cores() -> int:
    """The cores that this process may run on, or fewer if its CPU quota is lower."""
    return min([len(_affinity(0)), *_cpu_quotas()])


def cores_for_this_rank() -> int:
    """This rank's share of the cores, if a launcher has started several on this machine."""
    ranks, variable = _ranks_on_this_machine()
    if ranks == 1:
        return cores()
    own, launchers = _affinity(0), _launchers_affinity(os.getpid(), variable)
    if own == launchers:
        return math.ceil(cores() / ranks)
    # The rank is bound to cores, which others may still share, as those of a socket.
    available = len(launchers if own < launchers else _all_cores())
    shared = min(available, _number("SLURM_CPUS_ON_NODE") or available, *_cpu_quotas())
    return min(len(own), math.ceil(shared / ranks))


def _ranks_on_this_machine() -> tuple[int, str]:
    """Their number, and a variable that their environments have and their launcher's lacks."""
    from prefetch.device import rank_and_world_size  # which imports torch

    for variable in _RANK_COUNTS:
        if ranks := _number(variable):
            return ranks, variable
    world_size = max(rank_and_world_size()[1], _number("WORLD_SIZE"))
    if tasks := _slurm_tasks_by_node():
        ranks_per_task = max(world_size // sum(tasks), 1)  # A task may start ranks of its own.
        return tasks[min(_number("SLURM_NODEID"), len(tasks) - 1)] * ranks_per_task, _SLURM_TASKS
    if world_size == 1 or re.match(r"localhost$|127\.|::1$", os.environ.get("MASTER_ADDR", "")):
        return world_size, "LOCAL_RANK"
    return _count_ranks(os.getpid(), world_size), "LOCAL_RANK"


def _slurm_tasks_by_node() -> list[int]:
    """Slurm writes [2, 2, 2, 1] as "2(x3),1"."""
    runs = re.findall(r"([1-9]\d*)(?:\(x(\d+)\))?", os.environ.get(_SLURM_TASKS, ""))
    return [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]


@functools.cache
def _count_ranks(process: int, world_size: int) -> int:
    """The ranks here of a job that may span machines, whose launcher does not give their number."""
    import torch

    # Under Lightning, a machine's first rank starts the others.
    first_rank = os.getppid() if _number("LOCAL_RANK") else process
    with suppress(psutil.Error):
        children = psutil.Process(first_rank).children()
        others = {_environment(child).get("LOCAL_RANK") for child in children}
        if others := others - {None, "0"}:
            return min(1 + len(others), world_size)
    # `torch.multiprocessing.spawn` leaves no trace. Scripts start a rank for each GPU.
    return min(torch.cuda.device_count() or 1, world_size)


@functools.cache
def _launchers_affinity(process: int, variable: str) -> set[int]:
    """That of the nearest ancestor without `variable`. Those with it are wrappers of the rank."""
    with suppress(psutil.Error, OSError):
        for ancestor in psutil.Process(process).parents():
            if variable not in _environment(ancestor):
                return _affinity(ancestor.pid)
    return _affinity(0)


def _environment(process: psutil.Process) -> dict[str, str]:
    """The one that it started with. It is empty for another user's process, such as Slurm's."""
    with suppress(psutil.Error):
        return process.environ()
    return {}


def _affinity(process: int) -> set[int]:
    return set(os.sched_getaffinity(process)) if hasattr(os, "sched_getaffinity") else _all_cores()


def _all_cores() -> set[int]:
    return set(range(os.cpu_count() or 1))


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


@functools.cache  # A program may make a loader at each step.
def _cpu_quotas() -> list[int]:
    """The cgroups' quotas, in cores."""
    files = ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    limits = (limit for names in files for limit in _limits("cpu", *names))
    return [math.ceil(quota / period) for quota, period in limits if quota > 0]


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
