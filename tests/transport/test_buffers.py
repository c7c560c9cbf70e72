"""Shared buffers must be invisible: each test compares with the plain DataLoader."""

import gc
import itertools
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate, get_worker_info
from torchvision import tv_tensors

from prefetch import PrefetchLoader
from prefetch.transport import file, writer
from prefetch.transport.buffers import SharedBuffers
from tests.support import (
    ROOT,
    Numbered,
    assert_same,
    eventually,
    labels_of,
    numbered_loader,
    run_python,
)
from tests.transport.support import BATCH_BYTES, had_room, shared


def assert_like_plain(source, device="cpu", epochs=1):
    loader = shared(source, device)
    for _ in range(epochs):
        for got, expected in zip(loader, source, strict=True):
            assert_same(got, expected, torch.device(device))
    assert had_room(loader)


class Mixed(Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, index):
        side = 60 + index // 3 * 17 % 90  # varies between batches of three
        generator = torch.Generator().manual_seed(index)
        pixels = torch.randint(0, 255, (side, side, 3), dtype=torch.uint8, generator=generator)
        return {
            "image": pixels.permute(2, 0, 1),
            "typed": tv_tensors.Image(pixels.permute(2, 0, 1)),
            "array": pixels.numpy().astype(np.float32),
            "half": pixels[::2].bfloat16(),
            "small": (torch.tensor(index), torch.empty(0, 4), 0.5, True, f"name{index}"),
        }


@pytest.mark.parametrize("persistent", [False, True])
def test_default_collation_with_varying_shapes(persistent, device):
    source = DataLoader(Mixed(), 3, num_workers=2, persistent_workers=persistent)
    assert_like_plain(source, device, epochs=2)


@pytest.mark.parametrize("options", [{}, {"max_value": 1}, {"dtype": torch.half}])
def test_batches_are_contiguous_as_the_dataloaders_are(options, device):
    source = DataLoader(Mixed(), 3, num_workers=1)
    batch = next(iter(shared(source, device, **options)))
    assert batch["image"].is_contiguous() and batch["typed"].is_contiguous()
    assert (batch["image"].cpu() == next(iter(source))["image"]).all()
    batch = next(iter(shared(source, device, channels_last=True, **options)))
    assert batch["image"].is_contiguous(memory_format=torch.channels_last)
    assert batch["typed"].is_contiguous()


def as_lists(samples):
    return tuple(
        zip(*((sample["typed"], sample["image"][:, ::2]) for sample in samples), strict=True)
    )


def mixed_up(samples):
    images = default_collate([sample["image"] for sample in samples])
    return images.view(len(images), -1), images[1:], images.float().mul(0.5), images * 1j


def test_a_lazy_conjugate_keeps_its_values():
    # The plain DataLoader is no reference here: its queue drops the conjugation.
    def collate(samples):
        return [torch.full((size,), 1j).conj() for size in (1, 10_000)]

    small, large = next(iter(shared(numbered_loader(4, num_workers=1, collate_fn=collate))))
    assert (small == -1j).sum() == len(small) == 1 and (large == -1j).sum() == len(large) == 10_000


def many_small(samples):
    return [torch.full((100,), number) for number in range(300)], "x" * 100_000


@pytest.mark.parametrize("collate", [as_lists, mixed_up, many_small])
def test_custom_collate_functions(collate, device):
    assert_like_plain(
        DataLoader(Mixed(), 10 if collate is many_small else 3, num_workers=1, collate_fn=collate),
        device,
    )


def test_packed_sequences_arrays_and_sparse_tensors_cross():
    def collate(samples):
        rows = [torch.ones(length, 5000) for length in (3, 2)]
        return pack_sequence(rows), np.arange(50_000)[::-1].copy(), torch.eye(3).to_sparse()

    loader = shared(numbered_loader(8, num_workers=1, collate_fn=collate))
    for _, (packed, array, sparse) in zip(range(2), loader, strict=True):
        assert packed.batch_sizes.tolist() == [2, 2, 1] and packed.data.sum() == 25_000
        assert array[0] == 49_999 and torch.equal(sparse.to_dense(), torch.eye(3))


def test_a_collate_function_that_keeps_earlier_batches():
    earlier = []

    def collate(samples):
        earlier.append(default_collate(samples))
        return earlier[max(len(earlier) - 12, 0)]

    source = numbered_loader(120, num_workers=1, collate_fn=collate)
    assert labels_of(shared(source)) == labels_of(source)


class Sharded(IterableDataset):
    def __iter__(self):
        dataset, worker = Numbered(30), get_worker_info()
        return (dataset[index] for index in range(worker.id, 30 - 9 * worker.id, 2))


def test_iterable_datasets_and_no_batch_size(device):
    assert_like_plain(DataLoader(Sharded(), 4, num_workers=2), device)
    assert_like_plain(DataLoader(Numbered(9, (4, 3, 64, 64)), None, num_workers=2), device)


def test_out_of_order_delivery():
    class Uneven(Numbered):
        def __getitem__(self, index):
            time.sleep(0.1 * (index == 0))
            return super().__getitem__(index)

    source = DataLoader(Uneven(80), 4, num_workers=2, in_order=False)
    assert sorted(labels_of(shared(source))) == labels_of(numbered_loader(80))


def test_keeping_every_batch_takes_the_stock_path_and_overwrites_none():
    loader = shared(numbered_loader(100, num_workers=2, persistent_workers=True))
    first, second = list(loader), list(loader)
    loader.close()
    assert labels_of(first) == labels_of(second) == labels_of(numbered_loader(100))
    assert not had_room(loader)


def test_a_batch_too_large_for_a_slot_takes_the_stock_path(monkeypatch):
    monkeypatch.setattr(writer, "SLOT_BYTES", BATCH_BYTES - 1)
    loader = shared(numbered_loader(num_workers=1))
    assert labels_of(loader) == labels_of(numbered_loader()) and not had_room(loader)


def test_abandoned_epochs_and_failed_batches_give_their_slots_back(device):
    def collate(samples):
        batch = default_collate(samples)
        if batch[1][0] == 4:
            raise ValueError("after the slot was claimed")
        return batch

    source = numbered_loader(80, num_workers=1, persistent_workers=True, collate_fn=collate)
    loader = shared(source, device)
    for _ in range(12):
        batches = iter(loader)
        assert labels_of([next(batches)]) == [[0, 1, 2, 3]]
        with pytest.raises(ValueError, match="after the slot"):
            next(batches)
    assert len(labels_of(batches)) == 18 and had_room(loader)


def test_samples_of_different_shapes_give_torchs_error():
    with pytest.raises(RuntimeError, match="stack expects each tensor to be equal size"):
        list(shared(DataLoader(Mixed(), 4, num_workers=1), max_value=1))


def test_keeping_a_lesser_field_keeps_no_slot(device):
    samples = [
        (torch.full((500_000,), i, dtype=torch.uint8), torch.full((9000,), i)) for i in range(2)
    ]
    samples = [(image.expand(2, -1), mask) for image, mask in samples] * 15
    loader = shared(DataLoader(samples, num_workers=1), device, keep_on_cpu=1)
    masks = [mask for _, mask in loader]
    assert [mask.max().item() for mask in masks] == [0, 1] * 15 and had_room(loader)


def test_a_forked_child_that_drops_its_copy_of_a_batch_frees_nothing():
    batches = iter(shared(numbered_loader(200, num_workers=1)))
    held = [next(batches)]
    inner = DataLoader([0], num_workers=1, worker_init_fn=lambda worker: held.clear())
    assert len(list(inner)) == 1
    assert labels_of(batches) == labels_of(numbered_loader(200))[1:]
    assert labels_of(held) == [[0, 1, 2, 3]]


def test_the_copy_reads_the_slot_itself_which_is_locked_once(sim):
    loader = shared(numbered_loader(200, num_workers=2), "sim")
    batches = iter(loader)
    assert len(labels_of(itertools.islice(batches, 40))) == 40
    large = [copy for copy in sim.copies if copy.direction == "h2d" and copy.nbytes == BATCH_BYTES]
    assert len(large) >= 40 and all(c.pinned and c.source in sim.registered for c in large)
    assert sum(call.name == "cudaHostRegister" for call in sim.calls) == len(sim.registered) <= 10
    loader.close()
    assert eventually(lambda: not sim.registered)


class Opaque:
    def __init__(self, masks):
        self.masks = masks


class Stays(Opaque):
    def to(self, device):
        return self


def in_an_object_array(masks):
    array = np.empty(1, object)
    array[0] = masks
    return array


@pytest.mark.parametrize("wrap", [Opaque, Stays, in_an_object_array])
def test_locked_memory_never_reaches_the_user(wrap, accelerator, delay):
    """Torch would not guard their own copy from it. The first batches have the slots locked."""

    def collate(samples):
        images, labels = default_collate(samples)
        return (images.clone(), wrap(images)) if labels[0] >= 40 else (images, None)

    loader = shared(numbered_loader(120, num_workers=2, collate_fn=collate), accelerator)
    firsts = []
    for images, hidden in loader:
        delay(2)
        if hidden is not None:
            images = hidden[0] if isinstance(hidden, np.ndarray) else hidden.masks
            assert images.is_cpu and not images.is_pinned()
        firsts.append(images.to(accelerator, non_blocking=True)[0].max())
    assert [first.item() for first in firsts] == list(range(0, 120, 4))
    assert "staged" in loader.stats.paths["shared_buffers"]


def test_the_cycle_collector_does_not_unlock_a_slot_under_its_copy(sim, request):
    gc.collect()
    gc.disable()  # so that objects are finalized in the order in which they were made
    request.addfinalizer(gc.enable)
    garbage = [iter(shared(numbered_loader(80, num_workers=2), "sim", background=False))]
    garbage.append(garbage)
    batch = next(garbage[0])
    del garbage
    gc.collect()
    assert not sim.races and not sim.registered and labels_of([batch]) == [[0, 1, 2, 3]]


def test_where_locking_fails_batches_are_staged_and_it_is_said_once(sim, caplog, monkeypatch):
    monkeypatch.setattr(SharedBuffers, "_warned", False)
    sim.fail_registration = True
    loader = shared(numbered_loader(num_workers=1), "sim")
    assert labels_of(loader) == labels_of(loader) == labels_of(numbered_loader())
    assert all(copy.pinned for copy in sim.copies if copy.direction == "h2d")
    assert len(caplog.messages) == 1 and "cannot be page-locked" in caplog.messages[0]


def test_where_they_cannot_apply_the_loader_works_without(monkeypatch):
    def reason(source):
        loader = PrefetchLoader(source, "cpu")
        assert labels_of(loader) == labels_of(numbered_loader())
        return loader.stats.paths["shared_buffers"]

    def refuse():
        raise OSError("no memory")

    monkeypatch.delattr(os, "memfd_create", raising=False)  # as in conda's Python
    assert reason(numbered_loader(num_workers=1)) == "on"
    monkeypatch.setattr(file.SharedFile, "create", refuse)
    assert "no memory" in reason(numbered_loader(num_workers=1))
    with pytest.raises(RuntimeError, match="shared_buffers=True cannot apply"):
        list(shared(numbered_loader(num_workers=1)))
    monkeypatch.setattr(file, "_libc", object)
    assert "need Linux" in reason(numbered_loader(num_workers=1))


def test_spawn_and_forkserver():
    code = """
from prefetch import PrefetchLoader
from tests.support import labels_of, numbered_loader
for method in ("spawn", "forkserver"):
    source = numbered_loader(80, num_workers=1, multiprocessing_context=method)
    loader = PrefetchLoader(source, "cpu")
    print(labels_of(loader) == labels_of(numbered_loader(80)), loader.stats.paths["shared_buffers"])
"""
    assert run_python(code).split() == ["True", "on"] * 2


SMALL_SHM = """
from torch.utils.data import DataLoader
from prefetch import PrefetchLoader
from tests.support import Numbered
source = DataLoader(Numbered(6, (70_000_000,)), num_workers=1)
print(sum(int(image[0, -1]) for image, _ in PrefetchLoader(source, "cpu")))
try:
    next(iter(source))
except RuntimeError:
    print("plain fails")
"""


def test_batches_larger_than_a_64_mb_dev_shm():
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs -o size=64m tmpfs /dev/shm"
    if (
        not shutil.which("unshare")
        or subprocess.run([*private, mount], capture_output=True).returncode
    ):
        pytest.skip("needs the right to mount in a private namespace")
    command = [*private, f'{mount} && exec "$0" -c "$1"', sys.executable, SMALL_SHM]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert result.stdout.splitlines() == ["15", "plain fails"], result.stderr
