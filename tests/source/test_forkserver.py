"""Workers from our fork server have the libraries already, and are otherwise new."""

import json
import multiprocessing
import os
import subprocess
import sys

import pytest

from prefetch.source import forkserver
from tests.support import ROOT

pytestmark = pytest.mark.skipif(
    "forkserver" not in multiprocessing.get_all_start_methods(), reason="needs forkserver"
)

SCRIPT = """
import sys
NAMES = "torch", "PIL.Image", "colorsys", "monai", "kornia", "datasets", "own"
PRELOADED = [name for name in NAMES if name in sys.modules]
import json, multiprocessing, os
import numpy, PIL.Image, torch
import datasets, kornia, monai, own, prefetch, users_preload

def draw(rng):
    return torch.rand(1, generator=rng).item() if type(rng) is torch.Generator else rng.random()

FRESH = [draw(rng) for rng in (numpy.random, torch.default_generator, datasets.RNG, *monai.FRESH)]
FRESH.append(draw(monai.UNTRACKED["rng"]))
FIXED = [draw(rng) for rng in (*monai.FIXED, users_preload.RNG)]

class Facts(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        seed = torch.initial_seed()
        if not os.fork():
            os._exit(torch.initial_seed() != seed)
        assert os.wait()[1] == 0, "a worker's child has lost its seed"
        assert own.PROCESS == os.getpid() and "PREFETCH_PRELOAD" not in os.environ
        return json.dumps({"preloaded": PRELOADED, "fresh": FRESH, "fixed": FIXED})

def report(queue):
    queue.put(PRELOADED)

if __name__ == "__main__":
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["colorsys", "users_preload"])
    queue = multiprocessing.SimpleQueue()
    multiprocessing.Process(target=report, args=(queue,)).start()  # so Python's server is running
    loader = torch.utils.data.DataLoader(Facts(), batch_size=None, num_workers=1)
    found = list(prefetch.optimize(loader, "cpu"))
    with prefetch.enable():
        found += loader
    assert multiprocessing.forkserver.connect_to_new_process.__module__.startswith("multi")
    print(json.dumps([queue.get(), FIXED, *map(json.loads, found)]))
"""

LIBRARY = """
import os, random, numpy, torch
def generators(seed):
    numpys = numpy.random.default_rng(seed), numpy.random.RandomState(seed)
    return [random.Random(seed), *numpys]
FRESH = [*generators(None), *generators(os.getpid())]
FIXED = [*generators(0), torch.Generator()]
UNTRACKED = {"rng": torch.Generator().manual_seed(os.getpid())}
"""

FILES = {
    "train.py": SCRIPT,
    "own.py": "import os; PROCESS = os.getpid()",
    "users_preload.py": "import random, prefetch.source.forkserver; RNG = random.Random()",
    "datasets/__init__.py": "import random; RNG = random.Random()",
    "site-packages/monai.py": LIBRARY,
    "site-packages/kornia.py": "import own",
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """What the user's own process, the parent, and a worker in each of two epochs have seen."""
    project = tmp_path_factory.mktemp("project")
    for name, text in FILES.items():
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(text)
    path = os.pathsep.join(map(str, [ROOT, project / "site-packages"]))
    output = subprocess.check_output(
        [sys.executable, "train.py"],
        cwd=project,
        env=os.environ | {"PYTHONPATH": path},
        timeout=300,
    )
    return json.loads(output)


def test_installed_libraries_are_preloaded_and_never_the_users_modules(run):
    users_process, _, first, second = run
    assert users_process == ["colorsys"]
    assert first["preloaded"] == second["preloaded"] == ["torch", "PIL.Image", "colorsys", "monai"]


def test_generators_without_a_fixed_seed_are_fresh(run):
    *_, first, second = run
    assert [a != b for a, b in zip(first["fresh"], second["fresh"], strict=True)] == [True] * 10


def test_fixed_seeds_and_what_the_user_preloads_are_kept(run):
    _, parents, first, second = run
    assert first["fixed"] == second["fixed"] and first["fixed"][:-1] == parents[:-1]


def test_nothing_is_preloaded_beside_another_copy_of_this_package(monkeypatch, tmp_path):
    make_server, pythons = forkserver._server.__wrapped__, multiprocessing.forkserver._forkserver
    assert make_server(0) is not pythons
    (tmp_path / "prefetch.py").touch()
    monkeypatch.chdir(tmp_path)
    assert make_server(0) is pythons
