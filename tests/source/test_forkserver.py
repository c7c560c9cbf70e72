"""Workers from our fork server have the libraries already, and are otherwise new."""

import json
import multiprocessing
import runpy
import subprocess
import sys
from types import SimpleNamespace

import pytest

from prefetch.source import forkserver
from tests.support import ROOT

pytestmark = pytest.mark.skipif(
    "forkserver" not in multiprocessing.get_all_start_methods(), reason="needs forkserver"
)

SCRIPT = """
import sys
PRELOADED = [name for name in ("torch", "PIL.Image", "colorsys", "own") if name in sys.modules]
import json, multiprocessing, os
import numpy, PIL.Image, torch
import own, prefetch
DRAWS = numpy.random.rand(), torch.rand(1).item()

class Facts(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        seed = torch.initial_seed()
        if not os.fork():
            os._exit(torch.initial_seed() != seed)
        assert os.wait()[1] == 0, "a worker's child has lost its seed"
        return json.dumps([PRELOADED, own.PROCESS == os.getpid(), *DRAWS])

def report(queue):
    queue.put(PRELOADED)

if __name__ == "__main__":
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["colorsys"])
    queue = multiprocessing.SimpleQueue()
    multiprocessing.Process(target=report, args=(queue,)).start()  # so Python's server is running
    loader = torch.utils.data.DataLoader(Facts(), batch_size=None, num_workers=1)
    found = list(prefetch.optimize(loader, "cpu"))
    with prefetch.enable():
        found += loader
    assert multiprocessing.forkserver.connect_to_new_process.__module__.startswith("multi")
    print(json.dumps([queue.get(), *map(json.loads, found)]))
"""


def test_libraries_are_preloaded_and_the_rest_is_fresh(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "own.py").write_text("import os; PROCESS = os.getpid()")
    command = [sys.executable, tmp_path / "train.py"]
    output = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, timeout=200)
    users_process, first, second = json.loads(output.stdout)
    assert users_process == ["colorsys"]
    assert first[:2] == second[:2] == [["torch", "PIL.Image", "colorsys"], True]
    assert first[2] != second[2] and first[3] != second[3]


def test_nothing_is_preloaded_beside_a_scripts_own_copy_of_a_library(monkeypatch, tmp_path):
    make_server, pythons = forkserver._server.__wrapped__, multiprocessing.forkserver._forkserver
    assert make_server(0) is not pythons
    monkeypatch.setitem(sys.modules, "numpy", SimpleNamespace(__file__=tmp_path / "numpy.py"))
    assert make_server(0) is pythons


@pytest.mark.parametrize(("main", "reseeds"), [("__main__", True), ("__mp_main__", False)])
def test_what_a_preloaded_script_has_seeded_stays_seeded(monkeypatch, main, reseeds):
    hooks = []
    monkeypatch.setattr("prefetch.forking.in_forked_child", hooks.append)
    monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace(__name__=main))
    runpy.run_module("prefetch.source.reseeding")
    assert bool(hooks) == reseeds
