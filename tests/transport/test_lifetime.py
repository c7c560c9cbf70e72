"""The buffers last as long as their loader, serve one set of workers after another, and stay
in proportion to the batches."""

import gc
import mmap
import os
import re
import signal
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from prefetch.transport import slots
from prefetch.transport.arena import Arena
from prefetch.transport.buffers import SharedBuffers
from prefetch.transport.file import _libc
from prefetch.transport.writer import Writer
from tests import dry_cuda
from tests.support import (
    eventually,
    filled,
    labels_of,
    numbered_loader,
    run_python,
    shared_bytes,
    worker_pids,
)
from tests.transport.support import BATCH_BYTES, had_room, shared

SLOTS = 2 * (2 + 3)  # of two workers, by the manual's formula
PAGE = mmap.PAGESIZE


def mappings():
    """The size and the flags of each of this process's mappings of shared buffers, by address."""
    pattern = r"^(\w+)-(\w+) [^\n]*memfd:prefetch.*?^VmFlags:([^\n]*)"
    found = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.M | re.S)
    return {int(a, 16): (int(b, 16) - int(a, 16), flags.split()) for a, b, flags in found}


def count(sim, name):
    return sum(call.name == name for call in sim.calls)


def test_memory_stays_within_the_formula_until_close_returns_it(device):
    gc.collect()
    before, others, peak = shared_bytes(), mappings(), 0
    loader = shared(numbered_loader(200, num_workers=2), device)
    for _ in range(3):
        for kept in loader:  # noqa: B007
            peak = max(peak, shared_bytes() - before)
    assert BATCH_BYTES <= shared_bytes() - before <= peak <= SLOTS * 1.25 * BATCH_BYTES + PAGE
    ours = [entry for address, entry in mappings().items() if address not in others]
    assert 0 < sum(size for size, _ in ours) <= SLOTS * 1.25 * BATCH_BYTES + slots.MAX_SLOTS
    assert all("dd" in flags for _, flags in ours)  # left out of core dumps
    loader.close()
    assert eventually(lambda: shared_bytes() - before <= BATCH_BYTES + PAGE)
    assert labels_of([kept]) == [[196, 197, 198, 199]]
    del kept
    assert shared_bytes() <= before and mappings().keys() <= others.keys()


def test_new_workers_use_the_pages_that_are_locked_already(sim):
    loader = shared(numbered_loader(48, num_workers=2), "sim")
    for _ in range(6):
        assert labels_of(loader) == labels_of(numbered_loader(48))
    assert 0 < count(sim, "cudaHostRegister") <= SLOTS and not count(sim, "cudaHostUnregister")
    loader.close()
    assert eventually(lambda: not sim.registered) and not sim.races


@pytest.mark.gpu
@pytest.mark.dry_cuda
def test_cuda_locks_each_buffer_once_in_the_loaders_life():
    loader = shared(numbered_loader(48, num_workers=2), "cuda")
    with dry_cuda.calls() as log:
        for _ in range(8):
            assert labels_of(loader) == labels_of(numbered_loader(48))
    calls = [row["call"] for row in log]
    assert 0 < calls.count("cudaHostRegister") <= SLOTS and "cudaHostUnregister" not in calls


def of_sizes(sizes):
    def collate(samples):
        return filled(samples[0], (sizes[samples[0]],))

    return DataLoader(range(len(sizes)), num_workers=1, collate_fn=collate)


def assert_sizes(loader, sizes):
    for number, (batch, size) in enumerate(zip(loader, sizes, strict=True)):
        assert torch.equal(batch.cpu(), filled(number, (size,)))
    assert had_room(loader)


def test_shapes_that_vary_by_a_quarter_are_not_locked_again(sim):
    sizes = range(400_000, 500_000, 2000)
    loader = shared(of_sizes(sizes), "sim")
    assert_sizes(loader, sizes)
    assert 0 < count(sim, "cudaHostRegister") <= 7 and not count(sim, "cudaHostUnregister")


GROWING = [int(40_000 * 1.12**step) for step in range(40)]


def test_buffers_grow_with_the_batches(device):
    assert_sizes(shared(of_sizes(GROWING), device), GROWING)


def test_growing_unlocks_nothing_in_mid_epoch(sim):
    loader = shared(of_sizes(GROWING), "sim")
    assert_sizes(loader, GROWING)
    assert count(sim, "cudaHostRegister") > 7 and not count(sim, "cudaHostUnregister")
    assert all(copy.source in sim.registered for copy in sim.copies if copy.direction == "h2d")
    loader.close()
    assert eventually(lambda: not sim.registered)


def test_a_driver_that_locks_a_page_only_once(sim, monkeypatch):
    register = SharedBuffers._register

    def only_once(self, mapping):
        is_locked = any(old.offset == mapping.offset for old in self._locked)
        return 712 if is_locked else register(self, mapping)

    monkeypatch.setattr(SharedBuffers, "_register", only_once)
    loader = shared(of_sizes(GROWING), "sim")
    assert_sizes(loader, GROWING)
    assert loader.stats.paths["shared_buffers"] == "on: page-locked" and not sim.races


def test_a_driver_that_keeps_locked_pages_from_forked_children():
    loader, others = shared(numbered_loader(48, num_workers=2)), mappings()
    assert labels_of(loader)
    ours = [(address, size) for address, (size, _) in mappings().items() if address not in others]
    assert {_libc().madvise(address, size, mmap.MADV_DONTFORK) for address, size in ours} == {0}
    assert labels_of(loader) == labels_of(numbered_loader(48)) and had_room(loader)


def test_abandoned_epochs_and_killed_workers_leak_no_slot(device):
    before, others = shared_bytes(), worker_pids()
    loader = shared(numbered_loader(200, num_workers=1), device, background=False)
    for turn in range(8):
        batches = iter(loader)
        assert labels_of([next(batches)]) == [[0, 1, 2, 3]]
        if turn == 3:
            with pytest.raises(RuntimeError, match="DataLoader worker"):
                os.kill(*(worker_pids() - others), signal.SIGKILL)
                list(batches)
        del batches
    assert len(labels_of(loader)) == 50 and had_room(loader)
    assert shared_bytes() - before <= 7 * 1.25 * BATCH_BYTES + PAGE


def test_epochs_at_once_and_changing_numbers_of_workers(device):
    source, expected = numbered_loader(80, num_workers=1), labels_of(numbered_loader(80))
    loader = shared(source, device)
    for source.num_workers in (1, 3, 2):
        behind = iter(loader)
        assert labels_of([next(behind)]) == expected[:1]
        pairs = [labels_of(pair) for pair in zip(behind, loader, strict=False)]
        assert pairs == [list(pair) for pair in zip(expected[1:], expected, strict=False)]
    assert had_room(loader)


def test_a_slot_has_one_writer_while_an_earlier_worker_lives():
    lease = Arena().lease(1, 2)

    def slot_of_a_new_writer(samples):
        writer = Writer(lease.file, lease.slots[0], lease.per_worker)
        writer.reserve(1)
        writer.abandon()
        return writer.slot

    source = DataLoader([0], num_workers=1, collate_fn=slot_of_a_new_writer)
    assert list(source) == list(source) == [0]
    assert slot_of_a_new_writer(None) == 0 and list(source) == [1]
    lease.release()


def test_a_batch_is_refused_once_its_slot_is_given_back():
    buffers, source = SharedBuffers(torch.device("cpu"), 2), numbered_loader(40, num_workers=1)
    source.collate_fn = buffers.collate_for(source, keep_layout=False)
    first = iter(source)
    assert labels_of([next(first)]) == [[0, 1, 2, 3]]
    source.collate_fn.release()
    with pytest.raises(RuntimeError, match="workers that have been stopped"):
        next(first)


def test_a_parent_short_of_address_space_unmaps_idle_slots(monkeypatch):
    loader = shared(numbered_loader(80, num_workers=2), background=False, depth=0)
    parent, others, mapping = os.getpid(), mappings(), slots.MemoryMap

    refusals = []

    def limited(file, offset, nbytes):
        used = sum(size for address, (size, _) in mappings().items() if address not in others)
        if os.getpid() == parent and used + nbytes > slots.MAX_SLOTS + 3.6 * BATCH_BYTES:
            refusals.append(nbytes)
            raise OSError("Cannot allocate memory")
        return mapping(file, offset, nbytes)

    monkeypatch.setattr(slots, "MemoryMap", limited)
    assert labels_of(loader) == labels_of(numbered_loader(80)) and refusals


def test_under_a_limit_on_address_space_that_fits_the_plain_job():
    code = """
import re, resource
from prefetch import PrefetchLoader
from tests.support import labels_of, numbered_loader
source = numbered_loader(200, num_workers=2)
expected = labels_of(source)
peak = int(re.search(r"VmPeak:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_AS, (peak + (256 << 20),) * 2)
loader = PrefetchLoader(source, "cpu")
print(labels_of(loader) == expected, loader.stats.paths["shared_buffers"])
"""
    assert run_python(code).split() == ["True", "on"]
