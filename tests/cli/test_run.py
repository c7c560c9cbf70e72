"""`prefetch run`, which replaces its process, and so is started as a program."""

import json
import os
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader
from torchvision import transforms as T

from prefetch import optimize
from prefetch.cli import run
from prefetch.cli.startup import sitecustomize
from prefetch.vision.attach import script
from prefetch.vision.attach.scope import Scope
from prefetch.vision.options import Options
from tests.ranks import _torchrun
from tests.support import ROOT
from tests.vision.datasets import assert_equal, seeded_epoch
from tests.vision.pipelines import folder, write_photos

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows cannot replace a process")

TRAIN = """
import json, sys
FACTS = [sys.argv, __name__, sys.path[0], "torch" in sys.modules, sys.stdout.write_through]
import hashlib, random, numpy, torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms as T

def digest(**options):
    torch.manual_seed(0)
    steps = T.Compose([T.RandomResizedCrop(8), T.ToTensor()])
    loader = DataLoader(datasets.ImageFolder(sys.argv[1], steps), 2, True, **options)
    return hashlib.sha1(b"".join(x.numpy().tobytes() for x, _ in loader)).hexdigest()

def rank():
    print(digest(), flush=True)

if __name__ == "__main__":
    random.seed(0), numpy.random.seed(0)
    list(DataLoader(range(4)))
    FACTS += [digest(num_workers=1), random.random(), numpy.random.rand(), torch.rand(1).item()]
    print(json.dumps([*FACTS, "rich" in sys.modules, sys.modules["sitecustomize"].OWN]), flush=True)
    process = torch.multiprocessing.get_context("spawn").Process(target=rank)
    process.start()
    process.join()
    sys.exit(3)
"""


def python(root, *arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(root)])}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *arguments], cwd=root, env=environment, **pipes)


def test_the_script_and_its_ranks_run_as_they_do_alone(tmp_path):
    (write_photos(tmp_path) / "train.py").write_text(TRAIN)
    (tmp_path / "sitecustomize.py").write_text("OWN = True")
    words = ["train.py", "folder", "--cache", "--", "-m", "two words"]
    plain = python(tmp_path, "-u", *words)
    ours = python(tmp_path, "-u", "-m", "prefetch", "run", "--threads=2", *words)
    (expected, _), (output, summary) = (each.communicate(timeout=200) for each in (plain, ours))
    assert (output, ours.returncode) == (expected, 3), summary
    assert json.loads(output.splitlines()[0])[3:5] == [False, True]
    for workers in (0, 1):
        assert summary.count(f"ImageFolder, num_workers={workers}: 4 batches, and the loop") == 1
    assert summary.count("threads     on: 2 in each") == 2
    assert "range, num_workers=0: left alone" in summary and "no DataLoader" not in summary


def test_a_module_under_torchrun_with_spawned_workers(tmp_path):
    code = """
import torch
from torchvision import datasets, transforms as T

if __name__ == "__main__":
    torch.manual_seed(0)
    images = datasets.ImageFolder("folder", T.Compose([T.RandomResizedCrop(8), T.ToTensor()]))
    loader = torch.utils.data.DataLoader(images, 4, num_workers=1, multiprocessing_context="spawn")
    torch.save(list(loader), "batches.pt")
"""
    (write_photos(tmp_path) / "train.py").write_text(code)
    process = python(tmp_path, *_torchrun(1), "-m", "prefetch", "run", "-m", "train")
    output, summary = process.communicate(timeout=200)
    assert (output, process.returncode) == ("", 0), summary
    assert summary.count("prefetch") == 1 and "decode      on" in summary
    assert "prefetch (rank 0): ImageFolder, num_workers=1: 2 batches" in summary
    images = folder(tmp_path, T.Compose([T.RandomResizedCrop(8), T.ToTensor()]))
    expected = seeded_epoch(DataLoader(images, 4, num_workers=1))
    assert_equal(torch.load(tmp_path / "batches.pt"), expected)


def test_a_script_that_calls_prefetch_itself_is_told_so(capsys):
    with Scope(Options()).open() as scope:
        list(optimize(DataLoader(range(2)), "cpu"))
        script._say_if_unused(scope)
        list(DataLoader(range(2)))
        script._say_if_unused(scope)
    assert capsys.readouterr().err.count("the script calls prefetch itself") == 1


def test_a_module_gets_its_arguments_and_signals(tmp_path):
    code = """
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
print(sys.argv[1:], __spec__.name, flush=True)
time.sleep(20)
"""
    (tmp_path / "waits.py").write_text(code)
    with python(tmp_path, "-m", "prefetch", "run", "-m", "waits", "-h", "--", "x") as process:
        assert process.stdout.readline() == "['-h', '--', 'x'] waits\n"
        process.terminate()
        assert "no DataLoader has started" in process.stderr.read()
    assert process.returncode == 7


def test_a_scripts_own_module_of_our_name_is_named_and_not_run(tmp_path, monkeypatch, capsys):
    (tmp_path / "prefetch.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "prefetch")
    monkeypatch.setattr(sitecustomize, "_has_started", False)
    sitecustomize._new_iterator(object)
    assert f"{tmp_path / 'prefetch.py'} hides it" in capsys.readouterr().err


def test_the_options_reach_the_scripts_process(prefetch, monkeypatch, tmp_path):
    class Replaced(Exception):
        pass

    def replace(program, command, environment):
        raise Replaced(json.loads(environment["PREFETCH_RUN"]))

    monkeypatch.setattr(run.os, "execve", replace)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Replaced) as caught:
        prefetch("run --fidelity close --cache-dir c --cache-size 2kB --skip-unreadable 4 a.py")
    assert list(caught.value.args[0].values()) == ["close", str(tmp_path / "c"), 2000, None, 4]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("run", "needs a script"),
        ("run -m", "needs a script"),
        ("run --threads 0 a.py", "from 1 up"),
        ("run --cache-size 1GB a.py", "without --cache"),
        ("run --cache --cache-size much a.py", "such as 40GB"),
        ("run --cache-dir pyproject.toml a.py", "must be a folder"),
    ],
)
def test_bad_input(prefetch, monkeypatch, words, complaint):
    monkeypatch.delattr(run.os, "execve")
    monkeypatch.chdir(ROOT)
    result = prefetch(words)
    assert result.status == 2 and complaint in result.errors
