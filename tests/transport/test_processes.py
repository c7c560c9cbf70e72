"""Shared buffers belong to one process, whatever other processes get of a loader or a batch."""

import gc
import mmap
import multiprocessing
import os
import signal
import sys
from contextlib import ExitStack, contextmanager
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.utils.data import DataLoader
from torchvision.datasets import FakeData
from torchvision.transforms import ToTensor

from prefetch import enable
from tests.support import (
    Numbered,
    eventually,
    labels_of,
    numbered_loader,
    resources,
    shared_bytes,
    start_python,
)
from tests.transport.support import BATCH_BYTES, had_room, shared


@pytest.mark.parametrize("options", [{}, {"max_value": 1}])
@pytest.mark.parametrize("side", [64, 160])  # results that are not pooled, and ones that are
def test_arrays_outlast_sending_their_batch_to_another_process(options, side):
    source = DataLoader(Numbered(60, (3, side, side)), 4, num_workers=1)
    loader, kept = shared(source, **options), []
    for batch in loader:
        arrays = [tensor.numpy() for tensor in batch]
        sent = ForkingPickler.dumps(batch)  # as a queue's thread does
        assert labels_of([ForkingPickler.loads(sent)]) == [arrays[1].tolist()]
        kept.append(arrays)
    loader.close()
    del loader, batch
    gc.collect()
    assert len(kept) == 15
    for number, (images, labels) in enumerate(kept):
        assert labels.tolist() == list(range(4 * number, 4 * number + 4))
        assert (images == labels[:, None, None, None]).all()


def in_a_forked_child(action):
    child = multiprocessing.get_context("fork").Process(target=action)
    child.start()
    child.join(10)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("action", ["close", "drop", "iterate", "go on"])
def test_a_forked_child_leaves_the_parents_loader_alone(action, persistent, capfd):
    expected = labels_of(numbered_loader(80))
    held = {"loader": shared(numbered_loader(80, num_workers=1, persistent_workers=persistent))}
    held["batches"] = iter(held["loader"])
    held["first"] = next(held["batches"])

    def act():
        torch.set_num_threads(1)  # OpenMP hangs after a fork
        sys.unraisablehook = sys.__unraisablehook__  # pytest's would print nothing
        gc.unfreeze()
        if action == "close":
            held["loader"].close()
        if action == "iterate":
            assert labels_of(held["loader"]) == expected
        if action == "go on":
            with pytest.raises(RuntimeError, match="parent process"):
                list(held["batches"])
        held.clear()
        gc.collect()

    in_a_forked_child(act)
    assert labels_of(held["batches"]) == expected[1:]
    assert labels_of(held["loader"]) == expected
    assert labels_of([held["first"]]) == expected[:1]
    assert "Exception ignored" not in capfd.readouterr().err


@contextmanager
def child_that_keeps(images):
    """A forked child, which looks at its images only when the block ends."""
    context = multiprocessing.get_context("fork")
    go, expected = context.Event(), images.numpy().tobytes()

    def save(images):
        assert go.wait(60) and images.numpy().tobytes() == expected

    child = context.Process(target=save, args=(images,))
    child.start()
    del images
    try:
        yield
    finally:
        go.set()
        child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize("then", ["go on", "close", "go on without descriptors"])
def test_a_forked_child_keeps_the_values_of_its_batch(then, monkeypatch):
    def no_descriptors():
        raise OSError("Too many open files")

    if "descriptors" in then:
        monkeypatch.setattr("prefetch.transport.arena._Inheritance", no_descriptors)
    loader = shared(numbered_loader(120, num_workers=1))
    batches = iter(loader)
    next(batches)
    with child_that_keeps(next(batches)[0]):
        if then != "close":
            assert len(labels_of(batches)) == 28 and len(labels_of(loader)) == 30
            assert had_room(loader)
        del batches
        loader.close()


def test_a_forked_child_keeps_the_values_of_its_batch_under_enable():
    with enable():
        batches = iter(
            DataLoader(FakeData(60, (3, 64, 64), transform=ToTensor()), 4, num_workers=1)
        )
        with child_that_keeps(next(batches)[0]):
            assert shared_bytes() and sum(1 for _ in batches) == 14
            del batches


def test_spare_buffers_stand_in_for_those_that_children_keep():
    loader = shared(numbered_loader(80, num_workers=1), depth=0)
    batches = iter(loader)
    with ExitStack() as children:
        for _ in range(5):  # all of the worker's own, by the manual's formula
            children.enter_context(child_that_keeps(next(batches)[0]))
        assert len(labels_of(batches)) == 15 and had_room(loader)


@pytest.mark.parametrize("persistent", [False, True])
def test_forks_use_up_no_buffers(persistent):
    """Each epoch's workers inherit the last batch, and so does a child at every step."""
    gc.collect()
    before, descriptors = shared_bytes(), resources()["descriptors"]
    loader = shared(numbered_loader(16, num_workers=1, persistent_workers=persistent))
    for _ in range(8):
        for kept in loader:  # noqa: B007
            if not (child := os.fork()):
                os._exit(0)
            os.waitpid(child, 0)
    assert had_room(loader) and shared_bytes() - before <= 8 * BATCH_BYTES + mmap.PAGESIZE
    loader.close()
    del kept
    assert eventually(lambda: shared_bytes() <= before)
    assert eventually(lambda: resources()["descriptors"] <= descriptors)


def test_a_script_that_ends_with_loaders_alive_prints_nothing():
    code = """
import os, sys, torch
from prefetch import PrefetchLoader
from tests.support import numbered_loader
def started():
    loader = PrefetchLoader(numbered_loader(80, num_workers=1, persistent_workers=True), "cpu")
    return loader, list(loader)[-1]
plain, cycle = started(), [started()]
cycle.append(cycle)
torch.kept, os.kept, sys.kept = started(), started(), started()  # these die last of all
batches = iter(plain[0])
next(batches)
"""
    process = start_python(code)
    assert process.communicate(timeout=120) == ("", "") and process.returncode == 0


def test_a_loader_with_an_inherited_batch_can_die_in_a_cycle(monkeypatch):
    ignored = []
    monkeypatch.setattr("sys.unraisablehook", ignored.append)
    loader = shared(numbered_loader(8, num_workers=1))
    batches = list(loader)
    child = multiprocessing.get_context("fork").Process(target=signal.pause)
    child.start()
    try:
        cycle = [loader]
        cycle.append(cycle)
        del loader, batches, cycle
        gc.collect()
    finally:
        child.kill()
        child.join()
    assert not ignored
