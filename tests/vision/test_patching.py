"""Patches that come and go while other threads run, fork or are interrupted."""

import functools
import inspect
import sys
import threading
from types import ModuleType

import pytest

from prefetch.vision import patches, patching
from prefetch.vision.patching import Route, patched
from prefetch.vision.session import Session
from tests.support import run_python

NAMES = "first", "second"


@pytest.fixture
def library(monkeypatch):
    module = ModuleType("patched_library")
    for name in NAMES:
        exec(f"def {name}(value=1): return value", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    module.routes = [Route(module.__name__, name, lambda call, *a: -call(*a)) for name in NAMES]
    return module


def test_other_threads_get_the_original_throughout(library):
    def call():
        while not is_over.is_set():
            results.add((library.first(), library.second(2)))
            has_called.set()

    results, has_called, is_over = set(), threading.Event(), threading.Event()
    (thread := threading.Thread(target=call)).start()
    try:
        for _ in range(5):
            with patched(library.routes, Session()):
                has_called.clear()
                assert has_called.wait(30) and (library.first(), library.second(2)) == (-1, -2)
    finally:
        is_over.set()
        thread.join()
    assert results == {(1, 2)}


@pytest.mark.parametrize("step", ["apply", "undo"])
def test_work_that_stops_halfway_leaves_no_patch_out_later(library, monkeypatch, step):
    """So it looks after Ctrl-C, and to a child that another thread has forked meanwhile."""

    def once(patch):
        if done:
            raise KeyboardInterrupt
        done.append(original(patch))

    done, original = [], getattr(patching._CodeReplacement, step)
    with monkeypatch.context() as temporary, pytest.raises(KeyboardInterrupt):
        temporary.setattr(patching._CodeReplacement, step, once)
        with patched(library.routes, Session()):
            pass
    with patched(library.routes, Session()):
        assert (library.first(), library.second()) == (-1, -1)


def test_a_lazy_alias_of_a_module_is_not_made_to_import_it(library):
    """Transformers 5 leaves such an alias where version 4 has a module that we patch."""
    asked = []
    library.__getattr__ = asked.append
    with patched([Route(library.__name__, "Class.method", print)], Session()):
        assert "Class" not in asked


@pytest.mark.parametrize("patch", patches.ALL, ids=lambda patch: patch.name)
def test_each_patch_finds_its_place(patch):
    def found():
        value = functools.reduce(getattr, patch.name.split(".")[:-1], sys.modules[patch.module])
        value = inspect.getattr_static(value, patch.name.rpartition(".")[2], None)
        return getattr(value, "__code__", value)

    pytest.importorskip(patch.module)
    original = found()
    with patched(patches.ALL, Session()):
        assert found() is not original
        assert all(stock.check() for stock in getattr(patch, "skips", ()))


SNAPSHOT = """
import copyreg, sys, types
import torch, torchvision, PIL.ImageEnhance, PIL.ImageOps, cv2
from torchvision.transforms import v2
from torch.utils.data._utils.collate import default_collate_fn_map

PACKAGES = "PIL", "torchvision", "torch.utils.data", "cv2", "builtins", "io", "os", "pathlib"
PREFIXES = tuple(f"{package}." for package in PACKAGES)
MODULES = [module for name, module in sys.modules.items() if f"{name}.".startswith(PREFIXES)]

def snapshot():
    found = {"pickling": list(copyreg.dispatch_table), "collate": dict(default_collate_fn_map)}
    owners = {id(module): module for module in MODULES}
    for module in MODULES:
        owners |= {id(value): value for value in vars(module).values() if isinstance(value, type)}
    for owner in owners.values():
        for name, value in vars(owner).items():
            if type(value) is types.FunctionType:
                found[owner, name] = value, value.__code__, value.__kwdefaults__, dict(vars(value))
            elif callable(value) or hasattr(type(value), "__get__") or "prefetch" in name:
                found[owner, name] = id(value)
    return found

def changes():
    after = snapshot()
    return [key for key in before.keys() | after.keys() if before.get(key) != after.get(key)]
"""


def test_importing_and_loading_leave_every_library_as_it_was(photo_root):
    run_python(
        SNAPSHOT
        + """
def loader(**options):
    steps = v2.Compose([v2.RandomResizedCrop(8), torchvision.transforms.ToTensor()])
    dataset = torchvision.datasets.ImageFolder(sys.argv[1], steps)
    return torch.utils.data.DataLoader(dataset, 4, **options)

list(loader())
before = snapshot()
from prefetch import *
assert not changes(), changes()
for _ in optimize(loader(), "cpu", cache=True):
    assert not changes(), changes()
with enable():
    assert changes()
    list(loader()), list(loader(num_workers=1))
assert not changes(), changes()
""",
        str(photo_root / "folder"),
    )
