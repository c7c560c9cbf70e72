"""The saved files are from real runs. Programs read such files: a field may be added, but
removing or changing one needs a new version."""

import json
from pathlib import Path

import pytest

from prefetch.cli import bench, check

COMMANDS = {"bench": bench, "check": check}


def saved(command, version=1):
    return json.loads(Path(__file__).with_name(f"{command}_{version}.json").read_text())


def assert_has_the_fields(new, old, where):
    if old is None or new is None:  # not measured
        return
    assert type(new) is type(old), where
    if isinstance(old, dict):
        for key in old:
            assert_has_the_fields(new[key], old[key], f"{where}.{key}")
    elif isinstance(old, list):
        for ours, theirs in zip(new, old, strict=False):
            assert_has_the_fields(ours, theirs, where)


def assert_keeps_its_format(command, new):
    latest = saved(command, COMMANDS[command].VERSION)
    assert (new["format"], new["version"]) == (latest["format"], latest["version"])
    assert_has_the_fields(new, saved(command), command)


def test_bench_keeps_its_format(prefetch, monkeypatch):
    monkeypatch.setattr("prefetch.cli.bench.report.save_plot", lambda document, file: None)
    options = "--size 8 --batch-size 1 --workers 0 --rounds 2 --seconds 0.005 --plot plot.svg"
    assert_keeps_its_format("bench", prefetch(f"bench --json --device cpu {options}").document)


def test_a_saved_bench_is_shown_as_plain_text(capsys):
    document = saved("bench")
    COMMANDS["bench"].show(document)
    output = capsys.readouterr().out
    assert output.isascii() and "\x1b" not in output and "CPU figures" in output
    for row in document["rows"]:
        line = next(line for line in output.splitlines() if line.startswith(f"{row['name']} "))
        assert (row["reason"] or f"{row['median']:,.0f}") in line


@pytest.mark.parametrize(
    ("version", "totals"),
    [(1, "2 passed, 0 failed, 5 skipped"), (2, "4 passed, 0 failed, 1 skipped, 2 inconclusive")],
)
def test_a_saved_check_is_shown(capsys, version, totals):
    document = saved("check", version)
    COMMANDS["check"].show(document)
    assert capsys.readouterr().out.endswith(f"{totals}\n")
    assert COMMANDS["check"].exit_status(document) == 0
