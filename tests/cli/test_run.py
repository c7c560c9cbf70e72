"""`prefetch run`, which replaces its process, and so is started as a program."""

import importlib.machinery
import json
import os
import subprocess
import sys

import numpy as np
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
    assert summary.count("threads        ") == 2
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
    assert summary.count("prefetch") == 1 and "decode         on" in summary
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


def outcome(root, *arguments):
    output, errors = (process := python(root, *arguments)).communicate(timeout=200)
    assert process.returncode == 0, errors
    return output, errors


def test_a_scripts_own_module_of_our_name_is_named_and_not_run(tmp_path, monkeypatch):
    (tmp_path / "prefetch.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "prefetch")
    assert f"{tmp_path / 'prefetch.py'} hides it" in sitecustomize._enable()


def test_a_library_of_ours_that_cannot_be_imported_leaves_the_script_alone(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, script.__name__, None)
    assert type(sitecustomize._Starter().new_iterator(object)) is object
    assert "it is off, as importing it failed with ModuleNotFound" in capsys.readouterr().err


@pytest.mark.parametrize(
    "command",
    [["-m", "prefetch"], ["-c", "from prefetch.cli import main; main()"]],
    ids=["python -m", "console script"],
)
def test_the_command_imports_no_library_and_leaves_the_script_its_cores(
    tmp_path, monkeypatch, command
):
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    (tmp_path / "cores.py").write_text("import psutil; print(psutil.Process().cpu_affinity())")
    output, imports = outcome(tmp_path, *command, "run", "--cache", "--cache-size=1GB", "cores.py")
    names = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "prefetch.cli.errors" in names and not names & {"torch", "numpy", "rich", "PIL"}
    assert output == outcome(tmp_path, "cores.py")[0]


def test_loaders_that_two_threads_start_together_are_both_covered(tmp_path):
    code = """
import threading, torch

def load(dataset):
    loader = torch.utils.data.DataLoader(dataset)
    together.wait()
    list(loader)

together = threading.Barrier(2)
other = threading.Thread(target=load, args=[range(2)])
other.start()
load([1, 2])
other.join()
"""
    (tmp_path / "train.py").write_text(code)
    _, summary = outcome(tmp_path, "-m", "prefetch", "run", "train.py")
    assert "range, num_workers=0" in summary and "list, num_workers=0" in summary


WITH_ITS_OWN_MODULES = """
import glob, sys, torch, resource
from PIL import Image

class Photos(list):
    def __getitem__(self, index):
        image = Image.open(super().__getitem__(index)).convert("RGB").resize((8, 8))
        return torch.tensor(list(image.tobytes()))

if __name__ == "__main__":
    photos = Photos(sorted(glob.glob("folder/*/*")))
    print([batch.sum().item() for batch in torch.utils.data.DataLoader(photos, 2)])
    print(resource.OWN, sys.modules["resource"] is resource)
    if sys.argv[1:]:
        with open(sys.argv[1], "w") as file:
            print(*sys.modules, file=file)
    import secrets
    print(hasattr(secrets, "token_hex"))
"""


def test_the_projects_modules_may_have_any_standard_name_that_the_script_does_not_need(tmp_path):
    (project := write_photos(tmp_path) / "project").mkdir()
    (project / "train.py").write_text(WITH_ITS_OWN_MODULES)
    (project / "resource").mkdir()
    (project / "resource/__init__.py").write_text("OWN = 1")
    needs_secrets = np.__version__.startswith("1.")  # which imports it along with torch
    if not needs_secrets:
        (project / "secrets.py").touch()
    expected, _ = outcome(tmp_path, "project/train.py", "used.txt")
    used = (tmp_path / "used.txt").read_text().split()
    for name in sys.stdlib_module_names - {*used, "secrets"}:
        if importlib.machinery.PathFinder.find_spec(name):  # Others are tried, and meant to fail.
            (project / f"{name}.py").write_text(f"print('{name} has run')")
    words = ["-m", "prefetch", "run", "--cache-dir=cache", "--threads=2", "project/train.py"]
    output, summary = outcome(tmp_path, *words)
    assert output == expected and expected.endswith(f"1 True\n{needs_secrets}\n")
    assert "decode         on" in summary and "cache          on" in summary


def test_a_module_in_the_current_folder_hides_nothing_from_the_command(tmp_path):
    (tmp_path / "argparse.py").write_text("raise SystemExit(1)")
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/train.py").write_text("print('trained')")
    command = [sys.executable, "-m", "prefetch", "run", "jobs/train.py"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    assert subprocess.check_output(command, cwd=tmp_path, env=environment) == b"trained\n"


def test_an_error_in_the_users_sitecustomize_is_shown(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import absent")
    (tmp_path / "train.py").write_text("print('trained')")
    _, expected = outcome(tmp_path, "train.py")
    # The command's own Python shows it too, before this line.
    command = "import sys; print('run', file=sys.stderr); from prefetch.cli import main; main()"
    output, errors = outcome(tmp_path, "-c", command, "run", "train.py")
    assert "absent" in expected and errors.startswith(f"{expected}run\n{expected}")
    assert output == "trained\n"


def test_the_options_reach_the_scripts_process(prefetch, monkeypatch, tmp_path):
    class Replaced(Exception):
        pass

    def replace(program, command, environment):
        raise Replaced(json.loads(environment["PREFETCH_RUN"]))

    monkeypatch.setattr(run.os, "execve", replace)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Replaced) as caught:
        flags = "--fidelity close --cache-dir c --cache-size 2kB --skip-unreadable 4 --device auto"
        prefetch(f"run {flags} a.py")
    given = list(caught.value.args[0].values())
    assert given == ["close", str(tmp_path / "c"), 2000, None, 4, "auto"]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("run", "needs a script"),
        ("run -m", "needs a script"),
        ("run --threads 0 a.py", "from 1 up"),
        ("run --device 0 a.py", "such as auto, cuda or cuda:1"),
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


ON_ITS_GPU = """
import os, sys, torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms as T

loader = DataLoader(datasets.FakeData(4, transform=T.ToTensor()), 2, num_workers=1, pin_memory=True)
torch.cuda.set_device(rank := int(os.environ["LOCAL_RANK"]))
(images, labels), _ = loader
assert images.device.index == rank and labels.is_pinned()
assert torch.equal(images[0].cpu(), loader.dataset[0][0])
"""


@pytest.mark.gpu
def test_each_rank_gets_its_images_on_its_own_gpu(tmp_path):
    (tmp_path / "train.py").write_text(ON_ITS_GPU)
    ranks = min(torch.cuda.device_count(), 2)
    launch = "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"
    command = sys.executable, *launch, "-m", "prefetch", "run", "--device", "auto", "train.py"
    environment = os.environ | {"PYTHONPATH": f"{os.getenv('PYTHONPATH', ROOT)}{os.pathsep}{ROOT}"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(f"side stream    on: cuda:{rank}" in done.stderr for rank in range(ranks))
