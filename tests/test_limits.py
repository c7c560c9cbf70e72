"""The cores that a process may use."""

import os

import pytest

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
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    return set_up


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
