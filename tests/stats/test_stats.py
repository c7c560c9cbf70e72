"""Verdicts come from loops on a clock that the test drives, or on the simulator's timeline."""

import json
import time

import pytest
import torch

from prefetch import PrefetchLoader, Timer
from prefetch.stats.advice import advise
from prefetch.stats.figures import Figures
from prefetch.stats.summary import Ranks
from tests.support import filled, numbered_loader


class Clock:
    now = 0.0

    def spend(self, seconds, result=None):
        self.now += seconds
        return result


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in ("stats.meter", "stats.timer", "engine.iterator"):
        monkeypatch.setattr(f"prefetch.{module}.perf_counter", lambda: clock.now)
    return clock


def run(clock, read, transform, step, epochs=1):
    class Source:
        def __iter__(self):
            clock.spend(100)
            return (clock.spend(read, number) for number in range(11))

    loader = PrefetchLoader(Source(), "cpu", transform=lambda batch: clock.spend(transform, batch))
    for _ in range(epochs):
        for _ in loader:
            clock.spend(step)
    return loader.stats


@pytest.mark.parametrize(
    ("costs", "bottleneck", "advice"),
    [
        ((3, 1, 4), "loader", "background=True"),
        ((1, 3, 4), "copy", "transform= cheaper"),
        ((1, 1, 100), "compute", "speed up the step"),
    ],
)
def test_the_verdict_on_the_cpu(costs, bottleneck, advice, clock):
    read, transform, step = costs
    stats = run(clock, *costs)
    assert stats.bottleneck == bottleneck and advice in " ".join(str(stats).split())
    assert (stats.read_seconds, stats.transform_seconds) == (11 * read, 11 * transform)
    assert (stats.step_seconds, stats.startup_seconds) == (11 * step, 100 + read + transform)
    waited = 10 * (read + transform)
    assert stats.wait_fraction == pytest.approx(waited / (waited + 11 * step))
    assert f"{1 + waited / (11 * step):.2f}x" in str(stats)


def test_epochs_add_up_in_constant_memory(clock):
    stats = run(clock, 1, 1, 1, epochs=5)
    assert (stats.epoch, stats.batches, stats.total.batches) == (4, 11, 55)
    logged = json.loads(json.dumps(stats.as_dict()))
    assert (logged["step_seconds"], logged["total_step_seconds"]) == (11, 55)
    assert len(stats._meters) == 1


def test_before_the_first_batch():
    stats = PrefetchLoader([1], "cpu").stats
    assert (stats.batches, stats.wait_fraction, stats.bottleneck) == (0, 0, None)
    assert str(stats) == "No batch has been read yet." and stats.gather().straggler is None


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    ("read", "copy", "step", "bottleneck"),
    [(60, 1, 2, "loader"), (0, 80, 5, "copy"), (0, 10, 80, "compute"), (20, 1, 80, "compute")],
)
def test_the_verdict_on_a_device(read, copy, step, bottleneck, background, sim):
    """In the last two the host waits nearly all the time, but for a busy device."""
    sim.real_time, sim.copy_ms = True, copy
    source = (time.sleep(read / 1000) or filled(number) for number in range(8))
    loader = PrefetchLoader(source, "sim", background=background)
    for _ in loader:
        torch.sim.sleep(step)
    torch.sim.synchronize()
    assert loader.stats.bottleneck == bottleneck
    assert loader.stats.bytes == 8 * filled(0).nbytes


@pytest.mark.gpu
@pytest.mark.real_gpu("a step takes no time on dry CUDA")
@pytest.mark.parametrize(("read", "step", "bottleneck"), [(30, 1, "loader"), (5, 30, "compute")])
def test_the_verdict_on_cuda(read, step, bottleneck, delay):
    loader = PrefetchLoader((time.sleep(read / 1000) or filled(1) for _ in range(30)), "cuda")
    for _ in loader:
        delay(step)
    assert loader.stats.bottleneck == bottleneck


@pytest.mark.parametrize("depth", [0, 2])
def test_a_transforms_time_on_the_device(depth, sim):
    def transform(batch):
        torch.sim.sleep(1000)
        return batch

    list(loader := PrefetchLoader([filled(1)] * 4, "sim", transform=transform, depth=depth))
    torch.sim.synchronize()
    assert loader.stats.transform_seconds == pytest.approx(4, rel=0.05)


def test_statistics_add_no_synchronization_and_sample_few_events(sim):
    loader = PrefetchLoader(range(400), "sim")
    for _ in loader:
        torch.sim.sleep(1000)
    waits = len(sim.syncs)
    assert loader.stats.step_seconds == pytest.approx(400, rel=0.2) and str(loader.stats)
    assert len(sim.syncs) == waits <= 2 * 401  # for each turn: an earlier step and an earlier copy
    records = sum(call.name == "Event.record" for call in sim.calls)
    assert records < 400 * 6


def test_paths_say_why_they_are_off():
    loader = PrefetchLoader(numbered_loader(), "cpu")
    list(loader)
    assert "num_workers above 0" in loader.stats.paths["shared_buffers"]
    assert "without workers" in str(loader.stats)
    assert max(map(len, str(loader.stats).splitlines())) <= 80
    loader = PrefetchLoader(numbered_loader(num_workers=1), "cpu", max_value=1)
    list(loader)
    assert [state[:2] for state in loader.stats.paths.values()] == ["of", "on", "on", "on"]


def test_stages_show_in_the_profiler():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        list(PrefetchLoader([filled(1)], "cpu", max_value=1))
    names = {event.name for event in profile.events()}
    assert {f"prefetch.{stage}" for stage in ("read", "stage", "copy", "transform")} <= names


@pytest.mark.parametrize(
    ("times", "straggler"),
    [
        ([(0, 10), (6, 4)], 1),
        ([(1, 9), (0, 5)], 0),
        ([(0, 5), (0, 9)], 1),
        ([(3, 5), (3, 5)], None),
    ],
)
def test_the_straggler(times, straggler):
    ranks = Ranks([Figures(1, loader_wait_seconds=wait, step_seconds=step) for wait, step in times])
    assert ranks.straggler == straggler
    assert str(ranks).endswith("none" if straggler is None else f"rank {straggler}")


def test_timer_accumulates_and_counts_nested_regions_once(clock):
    timer = Timer("cpu")
    for _ in range(2):
        with timer, timer:
            clock.spend(2)
        clock.spend(10)
    assert timer.seconds == 4


def test_timer_measures_the_device_and_waits_only_when_read(sim):
    timer = Timer("sim")
    for _ in range(3):
        torch.sim.sleep(50_000)
        with timer:
            torch.sim.sleep(2000)
    assert not sim.syncs and timer.seconds == pytest.approx(6)


def test_timer_waits_for_a_start_on_another_stream(sim):
    timer = Timer("sim")
    with torch.sim.stream(torch.sim.Stream()):
        torch.sim.sleep(5)
        timer.__enter__()
    torch.sim.sleep(25)
    timer.__exit__()
    assert timer.seconds == pytest.approx(0.020, abs=0.005)


def test_the_start_up_has_the_time_in_iter_but_not_the_time_until_next(monkeypatch):
    now = [0.0]
    for module in ("prefetch.engine.iterator", "prefetch.stats.meter"):
        monkeypatch.setattr(f"{module}.perf_counter", lambda: now[0])

    class SlowToStart:
        def __iter__(self):
            now[0] += 2
            return iter(range(3))

    loader = PrefetchLoader(SlowToStart(), "cpu")
    batches = iter(loader)
    now[0] += 100
    assert list(batches) == [0, 1, 2]
    assert loader.stats.startup_seconds == 2


def test_an_empty_loop_is_promised_no_gain_of_thousands(clock):
    assert "most to gain    over 20x" in str(run(clock, 30, 0, 0.001))


def test_advice_names_no_transform_that_was_not_given():
    loader = PrefetchLoader([torch.zeros(1, 3, 2, 2, dtype=torch.uint8)], "cpu", mean=0.5, std=0.5)
    figures = Figures(9, step_seconds=1, copy_wait_seconds=1, transform_seconds=1)
    assert advise(figures, loader.stats._paths) == "normalize fewer or smaller images"
