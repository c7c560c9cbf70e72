"""Patches that come and go while other threads run, fork or are interrupted."""

import sys
import threading
from types import ModuleType

import pytest

from prefetch.vision import patching
from prefetch.vision.patching import Route, patched
from prefetch.vision.session import Session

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

    done, original = [], getattr(patching._Patch, step)
    with monkeypatch.context() as temporary, pytest.raises(KeyboardInterrupt):
        temporary.setattr(patching._Patch, step, once)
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
