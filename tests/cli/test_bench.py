import importlib.util
import sys
import threading
import time

import pytest
import torch
from PIL import Image
from torch.utils.data import BatchSampler, DataLoader

from prefetch import Normalize, cli
from prefetch.cli import bench
from prefetch.cli.bench import report, timeline
from prefetch.cli.bench.rows import RIVALS, ByHand, Loop, baseline
from prefetch.cli.timing import Timing, time_loop
from prefetch.cli.workload import Workload
from prefetch.transfer.stream import SideStream
from tests.cli import loaders
from tests.support import worker_pids

BENCH = "bench --json --rounds 1 --seconds 0.005"
LOADERS = ["plain", "baseline", "prefetch", "optimize"]
SMALL = "--size 32 --batch-size 2"
QUICK = f"{BENCH} --device cpu {SMALL} --source decoded --model none --workers 0"


def statuses(result):
    return {name: row["status"] for name, row in result.named("rows").items()}


def measured(result):
    assert result.status == 0, result.output + result.errors
    return [name for name, status in statuses(result).items() if status == "measured"]


def test_jpegs_feed_a_model(prefetch, device, request):
    if device.type == "sim":
        request.getfixturevalue("tiny_model")
    result = prefetch(f"{BENCH} {SMALL} --model squeezenet1_1 --workers 0 --device {device}")
    assert measured(result) == [*LOADERS, "cached", "ceiling"]
    document, rows = result.document, result.named("rows")
    assert document["hardware"]["device"] == str(device) and document["values_checked"]
    assert document["workload"]["source"] == "jpeg" and document["workload"]["batch_size"] == 2
    for row in rows.values():
        assert row["ratio"] == pytest.approx(row["median"] / rows["baseline"]["median"])
        assert row["speedup"] == pytest.approx(row["median"] / rows["plain"]["median"])
        assert row["cpu_seconds_per_batch"] > 0 and row["peak_host_bytes"] > 0


@pytest.mark.parametrize(
    ("options", "able"),
    [
        ("--source decoded --dtype bfloat16 --channels-last", ["timm", "torchdata", "accelerate"]),
        ("--source detection", ["torchdata", "accelerate"]),
    ],
    ids=["decoded", "detection"],
)
def test_rivals_do_the_same_work_or_say_why_not(prefetch, device, options, able):
    result = prefetch(
        f"{BENCH} {SMALL} {options} --rivals --model none --workers 0 --device {device}"
    )
    installed = [name for name in able if importlib.util.find_spec(name)]
    assert {*LOADERS, *installed} <= set(measured(result))
    for row in result.document["rows"]:
        assert row["status"] == "measured" or (row["status"] == "unavailable" and row["reason"])
    assert set(statuses(result)) >= {"timm", "spdl", "torchdata", "torchtnt", "accelerate"}


def test_torchdatas_thread_ends_with_its_row(monkeypatch):
    pytest.importorskip("torchdata")
    options, reading = cli.parse(QUICK.split()), threading.Event()
    readers = []
    hand = ByHand(Workload(options, lambda text, done: None))

    def slow_loader():
        yield hand.work.sample
        readers.append(threading.current_thread())
        reading.set()
        time.sleep(0.7)  # longer than torchdata waits for its thread
        yield hand.work.sample

    monkeypatch.setattr(hand, "loader", slow_loader)
    batches = RIVALS["torchdata"](hand)[0].start()
    next(batches)
    assert reading.wait(10)
    batches.close()
    assert not readers[0].is_alive()


def test_a_detectors_images_feed_a_model(prefetch, tiny_model):
    result = prefetch(f"{QUICK} --source detection --model squeezenet1_1")
    assert "ceiling" in measured(result)


@pytest.mark.parametrize(
    ("loader", "unit", "checked"),
    [
        (loaders.images, "images", True),
        (loaders.with_its_own_generator, "images", True),
        (loaders.text, "batches", True),
        (loaders.refilled, "batches", True),
        (loaders.unrepeatable, "batches", False),
    ],
)
def test_the_users_loader(prefetch, loader, unit, checked):
    result = prefetch(f"{BENCH} --device cpu {loaders.option(loader)}")
    assert measured(result) == LOADERS
    assert result.document["workload"]["unit"] == unit
    assert result.document["values_checked"] == checked


IN_THREES = BatchSampler(range(6), 3, drop_last=False)


def batched(samples, batch_size, **options):
    return lambda: DataLoader(samples, batch_size, **options)


@pytest.mark.parametrize(
    ("make", "size", "unit"),
    [
        (batched(torch.zeros(64, 80, 100), 64), 64, "samples"),
        (batched(torch.zeros(6, 8, 10, dtype=torch.uint8), 3), 3, "samples"),
        (batched(torch.zeros(6, 8, 10), 1, batch_sampler=IN_THREES), 3, "samples"),
        (batched(torch.zeros(5, 8, 10), 64), 5, "samples"),
        (batched(torch.zeros(4, 3, 5, 8, 8), 2), 2, "samples"),
        (lambda: [torch.zeros(4, 80, 100)], None, "batches"),
        (batched(torch.zeros(4, 3, 8, 8), 2, collate_fn=lambda s: (s, 0)), 2, "images"),
        (batched(torch.zeros(4, 3, 8, 8), None), 1, "images"),
    ],
    ids=[
        "audio",
        "three clips",
        "a batch sampler",
        "a short epoch",
        "video",
        "no DataLoader",
        "a list",
        "unbatched",
    ],
)
def test_a_rate_counts_what_a_batch_holds(prefetch, monkeypatch, make, size, unit):
    monkeypatch.setattr(loaders, "make", make, raising=False)
    monkeypatch.setattr(bench, "ROWS", {"plain": bench.ROWS["plain"]})
    monkeypatch.setattr("prefetch.cli.timing.time_loop", lambda *_: Timing(10, 0))
    document = prefetch(f"{BENCH} --device cpu --loader {loaders.__name__}:make").document
    work = document["workload"]
    assert (work["batch_size"], work["unit"], work["normalizes"]) == (size, unit, False)
    assert document["rows"][0]["median"] == 10 * (size or 1)


def test_wrong_batches_of_ours_fail_the_run(prefetch, monkeypatch):
    normalize = Normalize.__call__
    monkeypatch.setattr(Normalize, "__call__", lambda self, x: normalize(self, x) + 0.001)
    result = prefetch(QUICK)
    ours = result.named("rows")["prefetch"]
    assert (result.status, ours["status"], ours["median"]) == (1, "wrong", None)
    assert statuses(result)["baseline"] == "measured"


def altered(change):
    def row(hand):
        (loop,) = baseline(hand)
        return [Loop("altered", lambda: (change(*batch) for batch in loop.start()))]

    return row


def test_a_rival_that_goes_wrong_is_listed_and_the_rest_go_on(prefetch, monkeypatch):
    def crash(images, labels):
        raise RuntimeError("no /home/someone/secret/file.so")

    monkeypatch.setitem(sys.modules, "timm", None)
    others = {
        "labels": altered(lambda images, labels: (images, labels + 1)),
        "dtype": altered(lambda images, labels: (images.half(), labels)),
        "crash": altered(crash),
        "timm": RIVALS["timm"],
    }
    monkeypatch.setattr("prefetch.cli.bench.RIVALS", others)
    result = prefetch(f"{QUICK} --rivals")
    assert measured(result) == LOADERS
    assert [statuses(result)[name] for name in others] == [
        "wrong",
        "wrong",
        "failed",
        "unavailable",
    ]
    assert result.named("rows")["crash"]["reason"] == "RuntimeError: no file.so"


def test_rounds_alternate_and_an_interrupt_keeps_the_finished_ones(prefetch, monkeypatch):
    order, time_loop = [], Loop.time

    def recorded(loop, *arguments):
        order.append(loop.description)
        if len(order) == 10:
            raise KeyboardInterrupt
        return time_loop(loop, *arguments)

    monkeypatch.setattr(Loop, "time", recorded)
    result = prefetch(f"{QUICK} --rounds 5")
    assert order[::4] == [row["settings"] for row in result.document["rows"][1:4]]
    assert result.status == 130 and result.document["interrupted"]
    assert [len(row["rates"]) for row in result.document["rows"]] == [2, 2, 2, 2, 0, 0]


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"),
    [
        ([110, 111], [100, 101], "faster"),
        ([90, 91], [100, 101], "slower"),
        ([101.5], [100], "tie"),
        ([99, 120, 121], [98, 100, 101], "tie"),
    ],
)
def test_verdicts(ours, theirs, verdict):
    assert report.verdict(ours, theirs) == verdict


def test_the_warm_up_is_left_out_of_the_rate(monkeypatch):
    clock = [0.0]

    def step(seconds):
        clock[0] += seconds

    monkeypatch.setattr("prefetch.cli.timing.perf_counter", lambda: clock[0])
    steps = iter([50, 50, *[0.25] * 20])
    timing = time_loop(steps, step, torch.device("cpu"), seconds=1, workers=3, warm_up=2)
    assert timing.batches_per_second == 4 and len(list(steps)) == 14


def test_timing_stops_at_a_limit():
    batches = iter(range(100))
    options = {"seconds": 1000, "workers": 3, "warm_up": 2, "limit": 12}
    time_loop(batches, lambda _: None, torch.device("cpu"), **options)
    assert next(batches) == 11


def test_the_plot_has_a_timeline_of_each_stage(prefetch, device, tiny_model, tmp_path):
    pytest.importorskip("matplotlib")
    file, start = tmp_path / "plot.png", time.perf_counter()
    before = worker_pids()
    result = prefetch(f"{QUICK} --workers 1 --model resnet18 --device {device} --plot", file)
    assert worker_pids() <= before
    assert Image.open(file).height > 800
    assert list(result.document["timeline"]) == list(report.TIMELINES)
    for lanes in result.document["timeline"].values():
        assert len(lanes["compute"]) == timeline.STEPS and len(lanes["read"]) == 1
        assert bool(lanes["copy"]) == (device.type != "cpu")
        assert all(0 <= a <= b < time.perf_counter() - start for a, b in lanes["compute"])


def test_the_timeline_shows_copies_beside_the_step_only_when_prefetching(
    prefetch, sim, monkeypatch, tmp_path
):
    monkeypatch.setattr(report, "save_plot", lambda document, file: None)
    monkeypatch.setattr("prefetch.cli.workload.Workload.step", lambda *_: torch.sim.sleep(5000))
    sim.copy_ms = 1000  # virtual, and long beside any pause of a busy machine
    result = prefetch(f"{QUICK} --device sim --plot", tmp_path / "plot.png")

    def overlap(lanes):
        pairs = ((copy, step) for copy in lanes["copy"] for step in lanes["compute"])
        return any(min(a[1], b[1]) - max(a[0], b[0]) > 1e-6 for a, b in pairs)

    timelines = result.document["timeline"]
    assert overlap(timelines["prefetch"]) and not overlap(timelines["baseline"])


def test_checking_a_row_does_not_hide_a_race(prefetch, sim, monkeypatch):
    monkeypatch.setattr(SideStream, "hand_over", lambda *arguments, **options: None)
    with sim.expect_race("unordered access"):
        prefetch(f"{QUICK} --device sim")


def test_a_rival_is_shown_at_the_loop_with_the_best_median():
    lucky, steady = Loop("", iter, rates=[9, 1, 1]), Loop("", iter, rates=[2, 3, 3])
    assert bench.Row("rival", loops=[lucky, steady]).best is steady
