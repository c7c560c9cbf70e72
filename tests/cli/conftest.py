"""Running a command in this process."""

import json
import sys
from typing import NamedTuple

import pytest
import torch

from prefetch import cli
from prefetch.cli import check, datasets
from prefetch.cli.check import values


class Result(NamedTuple):
    status: int
    output: str
    errors: str

    @property
    def document(self):
        return json.loads(self.output)

    def named(self, field):
        return {item["name"]: item for item in self.document[field]}


@pytest.fixture(autouse=True)
def one_thread():
    """Torch's threads wait for one another, which takes very long on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def tiny_model(monkeypatch):
    """One layer in the place of whichever model is named."""
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.Flatten()
    monkeypatch.setattr("torchvision.models.get_model", lambda name: torch.nn.Sequential(*layers))


@pytest.fixture
def little_data(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cli-photos"))
    monkeypatch.setattr(datasets, "JPEG_COUNT", 8)
    monkeypatch.setattr(values, "SIZE", 24)
    monkeypatch.setattr(values, "BATCH_SIZE", 2)
    monkeypatch.setattr(values, "BATCHES", 1)
    monkeypatch.setattr(values, "SHAPES", [(2, 3, 9, 11)])


@pytest.fixture
def only_checks(monkeypatch):
    """`only_checks(*names)` leaves the others out of `prefetch check`."""
    checks = check._checks

    def select(*names):
        def selected(*arguments):
            return {name: run for name, run in checks(*arguments).items() if name in names}

        monkeypatch.setattr(check, "_checks", selected)

    return select


@pytest.fixture
def prefetch(capsys, monkeypatch, little_data):
    """`prefetch("bench --json", path)`: the words of the first argument, then the others."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # `bench` turns it on

    def run(words, *more):
        status = cli.main([*words.split(), *map(str, more)])
        return Result(status, *capsys.readouterr())

    return run
