"""The cores that a process may use."""

import os
from types import SimpleNamespace

import psutil
import pytest
import torch

from prefetch import limits
from prefetch.vision.plan.jobs import default_threads


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """16 cores, and the cgroup files that the test gives."""

    def set_up(groups, files):
        for name, text in (files | {"own": groups}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    monkeypatch.setattr(limits, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "environ", {})
    forget_the_machine()
    yield set_up
    forget_the_machine()


def forget_the_machine():
    for known in (limits._cpu_quotas, limits._count_ranks, limits._launchers_affinity):
        known.cache_clear()


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, 4),
        ("2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 16),
    ],
)
def test_a_quota_limits_the_cores(machine, groups, files, expected):
    machine(groups, files)
    assert limits.cores() == expected


@pytest.mark.parametrize(
    ("ranks", "workers", "expected"), [(1, 0, 8), (1, 4, 4), (1, 32, 1), (4, 0, 4), (4, 2, 2)]
)
def test_ranks_and_workers_share_the_cores(machine, monkeypatch, ranks, workers, expected):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert default_threads(workers) == expected


def process(pid, **environment):
    return SimpleNamespace(pid=pid, environ=lambda: environment)


TORCHRUN = {"LOCAL_WORLD_SIZE": "4"}
SRUN = {"SLURM_STEP_TASKS_PER_NODE": "4(x2),2", "SLURM_NODEID": "1", "SLURM_CPUS_ON_NODE": "16"}
LIGHTNING = {"WORLD_SIZE": "4", "LOCAL_RANK": "1", "MASTER_ADDR": "127.0.0.1"}


@pytest.mark.parametrize(
    ("environment", "own", "launchers", "expected"),
    [
        (LIGHTNING, range(16), range(16), 4),
        (SRUN, range(16), range(16), 4),
        (SRUN | {"SLURM_NODEID": "2"}, range(16), range(16), 8),
        ({"SLURM_TASKS_PER_NODE": "4"}, range(16), range(16), 16),  # sbatch, without srun
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "WORLD_SIZE": "2"}, range(16), range(16), 16),
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "WORLD_SIZE": "8"}, range(16), range(16), 4),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, range(16), range(16), 8),
        (TORCHRUN, range(4), range(16), 4),  # bound to cores of its own
        (TORCHRUN, range(8), range(16), 4),  # bound to a socket
        (TORCHRUN, range(4), range(4), 1),  # all of the job is bound
        (SRUN, range(4), range(16), 4),
        (SRUN | {"SLURM_CPUS_ON_NODE": "8"}, range(8), range(16), 2),
        (LIGHTNING, range(4, 8), range(4), 4),  # The first rank has started it, and is bound too.
    ],
)
def test_each_rank_gets_its_share(machine, monkeypatch, environment, own, launchers, expected):
    wrapper, launcher = process(1, **environment), process(2)
    monkeypatch.setattr(psutil.Process, "parents", lambda self: [wrapper, launcher])
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: launchers if pid == 2 else own)
    os.environ.update(environment)
    assert limits.cores_for_this_rank() == expected


def test_bound_ranks_share_a_quota(machine, monkeypatch):
    machine("0::/", {"cpu.max": "800000 100000"})
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16 if pid else 4))
    os.environ.update(TORCHRUN)
    assert limits.cores_for_this_rank() == 2


@pytest.mark.parametrize(("started", "gpus", "expected"), [("1", 8, 8), ("", 4, 4), ("", 0, 16)])
def test_ranks_on_other_machines_take_no_share(machine, monkeypatch, started, gpus, expected):
    children = [process(1), *(process(2, LOCAL_RANK=rank) for rank in started)]
    monkeypatch.setattr(psutil.Process, "children", lambda self: children)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    os.environ.update(WORLD_SIZE="8", LOCAL_RANK="0", MASTER_ADDR="first-node")
    assert limits.cores_for_this_rank() == expected
