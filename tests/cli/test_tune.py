import pytest
import torch

import prefetch as package
from prefetch import PrefetchLoader
from prefetch.cli import timing, tune
from prefetch.cli.sources import difference
from prefetch.cli.tune import Search
from tests.cli import loaders

TUNE = "tune --json --device cpu --source decoded --size 8 --batch-size 2 --model none"


def have_cores(monkeypatch, count):
    for module in (tune, timing):
        monkeypatch.setattr(module, "cores", lambda: count)


@pytest.fixture
def short_trials(monkeypatch):
    """Real trials of one batch each, so that no test depends on how much fits into a budget."""
    rate = Search._rate
    monkeypatch.setattr(Search, "_rate", lambda self, settings, seconds: rate(self, settings, 0))


@pytest.fixture
def speeds(monkeypatch):
    """Has the search see the rate that a function of the settings gives, on 16 cores."""

    def use(rate):
        def time_loop(*_, **__):
            return timing.Timing(rate(*opened.pop()), 0)

        def open_loader(self, settings):
            opened.append(settings)
            return PrefetchLoader([], "cpu")

        opened = []
        have_cores(monkeypatch, 16)
        monkeypatch.setattr(Search, "_open", open_loader)
        monkeypatch.setattr(timing, "time_loop", time_loop)

    return use


@pytest.mark.parametrize(
    ("rate", "best"),
    [
        (lambda workers, factor, depth: min(workers, 8) + min(factor or 0, 4) + depth, (8, 4, 4)),
        (lambda workers, factor, depth: 100 + workers / 8, (0, None, 2)),
    ],
    ids=["the cheapest of the fastest", "a small gain changes nothing"],
)
def test_the_search(prefetch, speeds, rate, best):
    speeds(rate)
    document = prefetch(f"{TUNE} --workers 0").document
    assert document["complete"] and len(document["trials"]) > 5
    assert tuple(document["best"][name] for name in ("workers", "prefetch_factor", "depth")) == best


def test_a_lucky_trial_is_not_recommended(prefetch, speeds):
    luck = {(4, 2, 2): 200}
    speeds(lambda *settings: luck.pop(settings, 100))
    document = prefetch(f"{TUNE} --workers 0").document
    assert not luck and document["best"] == document["trials"][0]


def pasted(lines, loader):
    names = {"torch": torch, "prefetch": package, "PrefetchLoader": PrefetchLoader}
    names["loader"] = loader
    exec("\n".join(lines), names)
    return names["loader"]


@pytest.mark.parametrize("workers", [0, 2])
def test_the_printed_lines_change_the_settings_and_not_the_data(
    prefetch, speeds, monkeypatch, workers
):
    speeds(lambda count, factor, depth: 100 + 100 * (count == workers))
    have_cores(monkeypatch, 2)
    torch.set_num_threads(2)
    make = loaders.shuffled_and_collated
    result = prefetch(f"tune --device cpu --dtype float16 --channels-last {loaders.option(make)}")
    assert result.status == 0 and "chosen" in result.output
    with pasted(result.output.rpartition("\n\n")[2].splitlines(), inner := make()) as loader:
        batches = list(loader)
    assert difference(batches, list(make())) is None and batches[0][0].is_contiguous()
    assert (inner.num_workers, torch.get_num_threads()) == (workers, 1 if workers else 2)


@pytest.mark.usefixtures("short_trials")
def test_photos_are_tuned_under_optimize_and_no_device_is_named(prefetch, monkeypatch):
    have_cores(monkeypatch, 1)
    document = prefetch(f"tune --json --device cpu {loaders.option(loaders.photos)}").document
    assert document["optimize"] and document["sample_seconds"]["decoding"] > 0
    depth = document["best"]["depth"]
    assert document["lines"][-1] == f"loader = prefetch.optimize(loader, depth={depth})"
    with pasted(document["lines"], loaders.photos()) as loader:
        assert len(list(loader)) == 4 and loader.stats.paths["decode"][:2] == "on"


@pytest.mark.usefixtures("short_trials")
def test_only_depth_is_searched_without_a_dataloader(prefetch, device):
    result = prefetch(f"tune --json --device {device} {loaders.option(loaders.text)}")
    assert {trial["workers"] for trial in result.document["trials"]} == {0}
    assert not any("num_workers" in line for line in result.document["lines"])


def test_workers_inside_another_loader_are_counted_and_left_alone(prefetch, speeds):
    speeds(lambda *settings: 100)
    trials = prefetch(f"tune --json {loaders.option(loaders.with_workers_inside)}").document[
        "trials"
    ]
    assert [(trial["workers"], trial["prefetch_factor"]) for trial in trials] == [(1, None)] * 3


def test_the_budget_ends_a_trial(prefetch):
    result = prefetch(f"tune --budget 0.1 {loaders.option(loaders.slow_after_the_start)}")
    assert result.status == 2 and "--budget 0.1 is too short" in result.errors
