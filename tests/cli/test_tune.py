import importlib

import pytest
import torch
from torch.utils.data import DataLoader

from prefetch import PrefetchLoader
from prefetch.cli import timing, tune
from prefetch.cli.tune import Search
from tests.cli import loaders
from tests.support import Numbered

TUNE = "tune --json --device cpu --source decoded --size 8 --batch-size 2 --model none"


def have_cores(monkeypatch, count):
    for module in (tune, timing):
        monkeypatch.setattr(module, "cores", lambda: count)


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


def test_the_printed_lines_run(prefetch, monkeypatch):
    have_cores(monkeypatch, 2)
    torch.set_num_threads(2)
    result = prefetch(f"{TUNE.replace('--json', '')} --workers 1 --budget 1.5 --dtype float16")
    assert result.status == 0 and "chosen" in result.output
    names = {"torch": torch, "DataLoader": DataLoader, "PrefetchLoader": PrefetchLoader}
    names["dataset"] = Numbered(2)
    exec(result.output.rpartition("\n\n")[2], names)
    ((images, _),) = names["loader"]
    assert images.dtype == torch.uint8 and len(images) == 2
    assert torch.get_num_threads() == (1 if names["loader"].num_workers else 2)


def test_photos_are_tuned_under_optimize_and_no_device_is_named(prefetch, monkeypatch):
    have_cores(monkeypatch, 1)
    command = f"tune --json --device cpu --budget 3 {loaders.option(loaders.photos)}"
    document = prefetch(command).document
    assert document["optimize"] and document["sample_seconds"]["decoding"] > 0
    assert (
        document["lines"][-1]
        == f"loader = prefetch.optimize(loader, depth={document['best']['depth']})"
    )
    names = {"torch": torch, "DataLoader": DataLoader, "dataset": loaders.photos().dataset}
    names["prefetch"] = importlib.import_module("prefetch")
    exec("\n".join(document["lines"]), names)
    assert len(list(names["loader"])) == 4 and names["loader"].stats.paths["decode"][:2] == "on"


def test_dropping_the_workers_names_the_arguments_that_must_go(prefetch, speeds, monkeypatch):
    speeds(lambda workers, factor, depth: 100 / (1 + workers))
    have_cores(monkeypatch, 4)
    *_, comment, line, _ = prefetch(f"{TUNE} --workers 2").document["lines"]
    assert line == "loader = DataLoader(dataset, batch_size=2, num_workers=0)"
    assert "not persistent_workers, prefetch_factor" in comment


def test_only_depth_is_searched_without_a_dataloader(prefetch, device):
    result = prefetch(f"tune --json --budget 0.8 --device {device} {loaders.option(loaders.text)}")
    assert {trial["workers"] for trial in result.document["trials"]} == {0}
    assert not any("DataLoader(" in line for line in result.document["lines"])


def test_workers_inside_another_loader_are_counted_and_left_alone(prefetch, speeds):
    speeds(lambda *settings: 100)
    trials = prefetch(f"tune --json {loaders.option(loaders.with_workers_inside)}").document[
        "trials"
    ]
    assert [(trial["workers"], trial["prefetch_factor"]) for trial in trials] == [(1, None)] * 3


def test_the_budget_ends_a_trial(prefetch):
    result = prefetch(f"tune --budget 0.1 {loaders.option(loaders.slow_after_the_start)}")
    assert result.status == 2 and "--budget 0.1 is too short" in result.errors
