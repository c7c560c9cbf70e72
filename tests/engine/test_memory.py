import os
import random
import weakref

import pytest
import torch
from torch.utils.data import DataLoader

from prefetch import PrefetchLoader
from prefetch.transfer.stream import SideStream
from tests.support import filled, made_by, numbered_loader

MIB = 1 << 20


@pytest.fixture
def reserved(accelerator, request):
    if accelerator.type == "sim":
        return request.getfixturevalue("sim").reserved
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    return lambda: torch.cuda.memory_reserved() - before


@pytest.fixture
def batch(accelerator):
    # CUDA rounds smaller requests up to whole segments.
    return filled(1, (MIB // 16 if accelerator.type == "sim" else 32 * MIB,))


def test_a_host_that_never_synchronizes_reserves_five_batches(accelerator, batch, reserved, delay):
    for _ in PrefetchLoader([batch] * 200, accelerator):
        delay(5)
    assert reserved() <= 5 * batch.nbytes


def test_without_the_limit_on_running_ahead_it_reserves_without_end(sim, monkeypatch):
    monkeypatch.setattr(SideStream, "limit_run_ahead", lambda self: None)
    for _ in PrefetchLoader([filled(1)] * 50, "sim"):
        torch.sim.sleep(5)
    assert sim.reserved() >= 45 * filled(1).nbytes


@pytest.mark.parametrize("length", [1, 4])
@pytest.mark.parametrize("rebuild", [False, True])
def test_device_memory_is_flat_over_epochs(length, rebuild, accelerator, batch, reserved, delay):
    loaders = [PrefetchLoader([batch] * length, accelerator) for _ in range(40 if rebuild else 1)]
    for epoch in range(40):
        for _ in loaders[epoch % len(loaders)]:
            delay(1)
    assert reserved() <= 5 * batch.nbytes


@pytest.mark.parametrize("background", [False, True])
def test_pinned_memory_levels_off_with_varying_shapes(background, sim):
    sizes = random.Random(0).choices(range(40_000, MIB), k=300)
    source = made_by(lambda number: filled(number % 251, (sizes[number],)), len(sizes))
    for _ in PrefetchLoader(source, "sim", background=background):
        pass
    assert MIB <= sim.pinned_peak <= (4 + 1) * MIB  # a new block is made before the old one goes
    assert sim.pinned_allocations <= 4 * 5  # for each block, once for each power of two


def test_a_pinned_input_is_not_pinned_again(sim):
    source = [filled(number).pin_memory() for number in range(4)]
    before = sim.pinned_allocations
    list(PrefetchLoader(source, "sim"))
    assert [copy.source for copy in sim.copies] == [batch.data_ptr() for batch in source]
    assert sim.pinned_allocations == before


def test_buffers_made_under_inference_mode_serve_later_epochs(accelerator):
    loader = PrefetchLoader(numbered_loader(num_workers=1), accelerator, shared_buffers=False)
    with torch.inference_mode():
        first = [labels.sum().item() for _, labels in loader]
    assert [labels.sum().item() for _, labels in loader] == first


def test_source_batches_are_let_go(device):
    alive = weakref.WeakSet()

    def source():
        for number in range(50):
            alive.add(batch := filled(number))
            yield batch

    counts = [len(alive) for _ in PrefetchLoader(source(), device, background=True, depth=2)]
    assert len(counts) == 50 and max(counts) <= 2 + 1


@pytest.mark.parametrize("shared_buffers", [False, True])
def test_descriptors_stay_flat(shared_buffers):
    source = DataLoader(torch.arange(2000 if shared_buffers else 300), num_workers=2)
    loader = PrefetchLoader(source, "cpu", shared_buffers=shared_buffers)
    counts = [len(os.listdir("/proc/self/fd")) for _ in loader]
    assert max(counts) <= counts[0] + 12  # each batch under way may have one


@pytest.mark.parametrize("background", [False, True])
def test_a_batch_unlike_the_pinned_ones_before_it_is_staged(background, sim):
    pinned = filled(1).pin_memory()
    odd_ones = filled(2), pinned[:, :, ::2], filled(3).to("sim"), filled(4).to_sparse()
    for odd in odd_ones:
        source = [[pinned, pinned]] * 5 + [[pinned, odd]] + [[pinned, pinned]] * 2
        sim.clear_logs()
        batches = list(PrefetchLoader(source, "sim", background=background))
        if not odd.is_sparse:
            assert {(copy.pinned, copy.non_blocking) for copy in sim.copies} == {(True, True)}
        assert torch.equal(batches[5][1].cpu().to_dense(), odd.cpu().to_dense())


def test_close_frees_the_pinned_pool(sim):
    loader = PrefetchLoader([filled(number, (MIB,)) for number in range(4)], "sim")
    for _ in range(2):
        assert [batch.max().item() for batch in loader] == [0, 1, 2, 3]
        assert sim.pinned_bytes >= MIB
        loader.close()
        assert sim.pinned_bytes == 0
