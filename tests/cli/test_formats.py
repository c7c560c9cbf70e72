"""The saved files are from real runs. Programs read such files: a field may be added, but
removing or changing one needs a new version."""

import json
import sys
from pathlib import Path

import pytest

from prefetch import optimize
from prefetch.cli import bench, cache, check, display, tune
from prefetch.cli.bench import rows
from tests.cli import loaders

COMMANDS = {"bench": bench, "cache": cache, "check": check, "tune": tune}
NOT_EVERYWHERE = ("cuda", "triton", *([] if sys.platform == "linux" else ["peak_host_bytes"]))
SMALL = "--json --device cpu --size 8 --batch-size 1 --workers 0"


def saved(command, version=1):
    return json.loads(Path(__file__).with_name(f"{command}_{version}.json").read_text())


def assert_has_the_fields(new, old, where):
    """Each field of `old` is in `new`. If it had a value, it has one of that type."""
    name = where.rpartition(".")[2]
    if old is None or (new is None and name in NOT_EVERYWHERE):
        return
    assert type(new) is type(old), where
    if name == "sample_seconds":  # Its keys name the stages of one loader.
        new, old = list(new.values()), list(old.values())
    elif name in ("rows", "checks"):
        new, old = ({item["name"]: item for item in items} for items in (new, old))
    if isinstance(old, dict):
        for key in old:
            assert key in new, f"{where}.{key}"
            assert_has_the_fields(new[key], old[key], f"{where}.{key}")
    elif isinstance(old, list) and old:
        assert new, where
        for item in new:
            assert_has_the_fields(item, old[0], f"{where}[]")


def assert_keeps_its_format(command, new, old=None):
    latest = saved(command, COMMANDS[command].VERSION)
    assert (new["format"], new["version"]) == (latest["format"], latest["version"])
    assert_has_the_fields(new, old or saved(command), command)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda document: document.update(rows=[]),
        lambda document: document.update(timeline=None),
        lambda document: document["rows"].pop(),
        lambda document: document["rows"][1].pop("reason"),
        lambda document: document["rows"][1].update(median=None),
        lambda document: document["rows"][1].update(rates=[]),
        lambda document: document["rows"][1]["rates"].append("fast"),
    ],
)
def test_a_lost_or_changed_field_is_noticed(spoil):
    assert_keeps_its_format("bench", document := saved("bench"))
    spoil(document)
    with pytest.raises(AssertionError):
        assert_keeps_its_format("bench", document)


def test_bench_keeps_its_format(prefetch, monkeypatch, tiny_model):
    monkeypatch.setattr("prefetch.cli.bench.report.save_plot", lambda document, file: None)
    # One rival that is measured and one that is not stand for all.
    monkeypatch.setattr(bench, "RIVALS", {"torch": bench.ROWS["baseline"], "spdl": rows.spdl})
    monkeypatch.setitem(sys.modules, "spdl", None)
    options = "--model resnet18 --rivals --rounds 2 --seconds 0.005 --plot plot.svg"
    new = prefetch(f"bench {SMALL} {options}").document
    first, later = saved("bench"), saved("bench", "1_with_optimize")
    timm, spdl = first["rows"][4:6]
    first["rows"][4:] = [timm | {"name": "torch"}, spdl | {"version": None}]
    assert_keeps_its_format("bench", new, first)
    assert later["rows"].pop()["name"] == "ceiling"  # That run had no model.
    assert_keeps_its_format("bench", new, later)


def test_tune_keeps_its_format(prefetch, monkeypatch):
    rate = tune.Search._rate
    monkeypatch.setattr(tune.Search, "_rate", lambda self, settings, _: rate(self, settings, 0))
    monkeypatch.setattr(tune.Search, "_worker_counts", lambda self: [])
    old = saved("tune")
    old["best"]["prefetch_factor"] = None  # as there are no workers here
    assert_keeps_its_format("tune", prefetch(f"tune {SMALL}").document, old)


def test_cache_keeps_its_format(prefetch, tmp_path):
    list(optimize(loaders.photos(), "cpu", cache=tmp_path))
    assert_keeps_its_format("cache", prefetch("cache --json", tmp_path).document)


def test_a_saved_bench_is_shown_as_plain_text(capsys):
    document = saved("bench")
    display.show(bench.render(document))
    output = capsys.readouterr().out
    assert output.isascii() and "\x1b" not in output and "CPU figures" in output
    for row in document["rows"]:
        line = next(line for line in output.splitlines() if line.startswith(f"{row['name']} "))
        assert (row["reason"] or f"{row['median']:,.0f}") in line


def test_a_saved_tune_is_shown_with_lines_that_stay_whole(capsys):
    document = saved("tune")
    document["lines"].append("# " + "long " * 300 + "end")
    display.show(tune.render(document))
    assert capsys.readouterr().out.splitlines()[-4:] == document["lines"]


@pytest.mark.parametrize(
    ("version", "totals"),
    [(1, "2 passed, 0 failed, 5 skipped"), (2, "4 passed, 0 failed, 1 skipped, 2 inconclusive")],
)
def test_a_saved_check_is_shown(capsys, version, totals):
    document = saved("check", version)
    display.show(check.render(document))
    assert capsys.readouterr().out.endswith(f"{totals}\n")
    assert COMMANDS["check"].exit_status(document) == 0
