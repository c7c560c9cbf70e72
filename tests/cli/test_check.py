from collections import OrderedDict, defaultdict
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from prefetch import Normalize, PrefetchLoader
from prefetch.cli.check import streams
from prefetch.cli.errors import WrongResult
from prefetch.cli.sources import DataSource, difference
from prefetch.transfer.stream import SideStream
from prefetch.vision import kernels
from tests import dry_cuda
from tests.cli import loaders
from tests.cli.test_formats import assert_keeps_its_format

RACES = ["race: late side stream", "race: late consumer"]
NEED_STREAMS = [*RACES, "copy bandwidth"]
OF_OPTIMIZE = ["image kernels", "table lookup", "optimize", "cache"]
YOURS = ["your loader", "your loader, optimized", "your loader, cached"]
GUARDS = [("hand_over", streams.late_side_stream), ("_guard_memory", streams.late_consumer)]


@pytest.fixture(autouse=True)
def _fresh_streams_and_less_work_for_the_simulator(request, monkeypatch):
    if request.node.get_closest_marker("simulated"):
        request.getfixturevalue("sim").copy_ms = 1000
        monkeypatch.setattr(streams, "DELAY_MATRIX", (2, 2))
        monkeypatch.setattr(streams, "BATCHES", 8)
        monkeypatch.setattr(streams, "COPY_BYTES", 1_000_000)
    # An idle stream may still guard the batches of an earlier test.
    monkeypatch.setattr("prefetch.transfer.stream._idle", defaultdict(list))


@pytest.fixture(autouse=True)
def _less_work_for_tritons_interpreter(monkeypatch):
    if dry_cuda.active():
        monkeypatch.setattr(streams, "BATCHES", 3)
        monkeypatch.setattr(streams, "SHAPE", (1, 3, 16, 16))


@pytest.fixture
def only_the_users_loader(only_checks):
    only_checks(*YOURS)


@pytest.fixture
def kernels_off():
    """The check that is skipped where a kernel is not in use, as without Numba."""
    return ["image kernels"] if kernels.wait() else []


def having(status, result):
    return [name for name, check in result.named("checks").items() if check["status"] == status]


def test_what_needs_a_gpu_is_skipped_on_the_cpu(prefetch, kernels_off):
    result = prefetch("check --json --device cpu")
    assert result.status == 0
    assert_keeps_its_format("check", result.document)
    passed = ["loader with workers", "normalization", *OF_OPTIMIZE]
    assert having("passed", result) == [name for name in passed if name not in kernels_off]
    assert having("skipped", result) == ["Triton kernel", *NEED_STREAMS, *kernels_off, *YOURS]
    for path in ("decode", "cache", *([] if kernels_off else ["resize", "kernels"])):
        assert result.document["paths"][path].startswith("on"), path
    assert result.document["paths"]["side_stream"].startswith("off")
    assert result.document["copy_gigabytes_per_second"] == {}


def test_an_accelerator_passes(prefetch, accelerator, monkeypatch, kernels_off):
    if accelerator.type == "sim":  # it would report the controls' races, and only those are wanted
        monkeypatch.setattr(streams, "without_the_wait", lambda device: 7)
        monkeypatch.setattr(streams, "without_record_stream", lambda device: 5)
    result = prefetch(f"check --json --device {accelerator} {loaders.option(loaders.text)}")
    assert result.status == 0, result.output
    assert having("inconclusive", result) == (RACES if dry_cuda.active() else [])
    assert all("unguarded control" in result.named("checks")[race]["detail"] for race in RACES)
    skipped = [] if accelerator.type == "cuda" else ["Triton kernel"]
    assert having("skipped", result) == [*skipped, *kernels_off, "your loader, cached"]
    assert result.document["paths"]["side_stream"] == "on"
    if accelerator.type == "sim":  # a megabyte in a virtual second
        assert 0.0005 < result.document["copy_gigabytes_per_second"]["pinned"] < 0.0011


@pytest.mark.parametrize("fault", [lambda x: x * 1.00001, lambda x: x * torch.nan, lambda x: 1 / 0])
def test_wrong_normalization_fails(prefetch, monkeypatch, only_checks, fault):
    only_checks("loader with workers", "normalization")
    normalize = Normalize.__call__
    monkeypatch.setattr(Normalize, "__call__", lambda self, x: fault(normalize(self, x)))
    result = prefetch("check --json --device cpu")
    assert result.status == 1
    assert having("failed", result) == ["loader with workers", "normalization"]


@pytest.mark.usefixtures("only_the_users_loader")
@pytest.mark.parametrize(
    ("loader", "passed"),
    [
        (loaders.photos, YOURS),
        (loaders.photos_with_a_late_step, YOURS),
        (loaders.with_its_own_generator, YOURS[:2]),
        (loaders.refilled, YOURS[:2]),
        (loaders.unrepeatable, []),
        (loaders.photos_with_an_rng_of_their_own, []),
    ],
)
def test_the_users_loader(prefetch, loader, passed):
    result = prefetch(f"check --json --device cpu {loaders.option(loader)}")
    statuses = [result.named("checks")[name]["status"] for name in YOURS]
    assert statuses == ["passed" if name in passed else "skipped" for name in YOURS]
    assert result.status == 0


@pytest.mark.usefixtures("only_the_users_loader")
def test_a_loader_that_only_sometimes_repeats_itself_raises_no_alarm(prefetch):
    assert prefetch(f"check --device cpu {loaders.option(loaders.alternating)}").status == 0


def test_batches_in_the_order_of_arrival_never_count_as_repeated():
    for in_order in (True, False):
        make = partial(DataLoader, range(4), in_order=in_order)
        assert DataSource("", make, 4, is_users=True).is_repeatable == in_order


@pytest.mark.usefixtures("only_the_users_loader")
@pytest.mark.parametrize(
    ("fault", "detail"),
    [(lambda batches: batches[::-1], "batch 0.0 has other values"), (lambda b: b[:2], "2 batches")],
)
def test_batches_that_differ_from_the_users_fail(prefetch, monkeypatch, fault, detail):
    iterate = PrefetchLoader.__iter__
    monkeypatch.setattr(PrefetchLoader, "__iter__", lambda self: iter(fault([*iterate(self)])))
    result = prefetch(f"check --device cpu {loaders.option(loaders.images)}")
    line = next(line for line in result.output.splitlines() if line.startswith("your loader"))
    assert result.status == 1 and "failed" in line and detail in line


@pytest.mark.parametrize(("guard", "check"), GUARDS)
def test_each_race_check_provokes_its_race(sim, monkeypatch, guard, check):
    monkeypatch.setattr(SideStream, guard, lambda *arguments, **options: None)
    with sim.expect_race():
        check(torch.device("sim:0"))


@pytest.mark.parametrize(
    ("control", "race"),
    [
        (streams.without_the_wait, "unordered access"),
        (streams.without_record_stream, "freed memory reused early"),
    ],
)
def test_each_control_has_its_race_and_is_otherwise_right(sim, control, race):
    with sim.expect_race(race):
        assert control(torch.device("sim:0")) == 0  # a simulated race changes no value


@pytest.mark.gpu
@pytest.mark.real_gpu("nothing is late on dry CUDA")
@pytest.mark.parametrize(("guard", "check"), GUARDS)
def test_each_race_check_fails_on_cuda_without_its_guard(monkeypatch, guard, check):
    check(torch.device("cuda:0"))  # also loads the kernels, which synchronizes
    monkeypatch.setattr(SideStream, guard, lambda *arguments, **options: None)
    with pytest.raises(WrongResult):
        check(torch.device("cuda:0"))
    torch.cuda.synchronize()


@pytest.mark.simulated
@pytest.mark.parametrize("check", [streams.late_side_stream, streams.late_consumer])
def test_a_race_check_fails_on_wrong_values(monkeypatch, check):
    monkeypatch.setattr(Normalize, "__call__", lambda self, x: x.float().clamp(max=5))
    with pytest.raises(WrongResult, match="2 of 8 batches were wrong, first batch 6"):
        check(torch.device("sim:0"))


@pytest.mark.parametrize(
    ("got", "wanted", "found"),
    [
        ({"a": [torch.tensor(torch.nan)]}, {"a": [torch.tensor(torch.nan)]}, None),
        (torch.zeros(2, dtype=torch.float64), np.zeros(2), None),
        (torch.zeros(2), torch.zeros(2).double(), "batch has other values"),
        (torch.zeros(2), torch.zeros(1, 2), "batch has other values"),
        ([1], (1,), "batch is a list, not a tuple"),
        ({}, OrderedDict(), "batch is a dict, not a OrderedDict"),
        ({"a": 1}, {"a": 1, "b": 2}, "batch has the fields ['a'], not ['a', 'b']"),
        (
            loaders.Text(1, {"a": "x"}),
            loaders.Text(1, {"a": "y"}),
            "batch.extras.a has other values",
        ),
    ],
)
def test_differences(got, wanted, found):
    assert difference(got, wanted) == found
