"""What a collate function returns arrives as it would from the DataLoader, in few bytes."""

import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

from prefetch.transport import writer
from prefetch.transport.buffers import SharedBuffers
from prefetch.transport.stacking import batch_memory, stack
from tests.support import Numbered, assert_same, labels_of, numbered_loader, shared_bytes
from tests.transport.support import BATCH_BYTES, had_room, shared


def collated(collate, batches=1):
    return shared(DataLoader(range(batches), num_workers=1, collate_fn=collate))


def lies_in_a_slot(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < stop:
            return "memfd:prefetch" in line
    raise AssertionError("not mapped")


def views(samples):
    found = []
    for size in (12, 120):  # in the message, and in the slot
        base = torch.arange(size * size * 4.0).view(size, size, 4)
        found.append([base[1:], base[:-1], base.permute(2, 0, 1), base[3, ::2], base[5, 5, 1]])
        found[-1] += [base.view(torch.uint8)[0, 0, 3:], base.view(torch.float64)[2:]]
    return found


@pytest.mark.parametrize("has_room", [True, False])
def test_views_of_one_tensor_arrive_as_views(has_room, monkeypatch):
    if not has_room:
        monkeypatch.setattr(writer, "SLOT_BYTES", 0)
    loader = collated(views)
    for got, expected in zip(next(iter(loader)), views(None), strict=True):
        assert [view.stride() for view in got] == [view.stride() for view in expected]
        got[1].add_(1), expected[1].add_(1)
        assert_same(got, expected)
    assert had_room(loader) is has_room


def random_views(samples):
    rng, found = np.random.default_rng(samples[0]), []
    for _ in range(4):
        side = int(rng.choice([3, 40]))
        dtype = (torch.uint8, torch.int16, torch.float32, torch.complex128)[rng.integers(4)]
        rows = torch.from_numpy(rng.integers(100, size=(side, side, 30))).to(dtype)
        base = default_collate(list(rows)) if rng.random() < 0.5 else rows
        for _ in range(rng.integers(1, 4)):
            view = base.permute(*rng.permutation(3).tolist())
            for _ in range(rng.integers(3)):
                start, step = (int(number) for number in rng.integers((0, 1), (3, 4)))
                view = view[start::step].transpose(0, int(rng.integers(3)))
            if rng.random() < 0.3:
                view = view[:, None].expand(-1, 2, -1, -1)
            found.append(view.unfold(0, 2, 1) if len(view) > 1 and rng.random() < 0.2 else view)
    return found


@pytest.mark.parametrize("slot_bytes", [1 << 30, 100_000])
def test_random_views_keep_their_values(slot_bytes, monkeypatch):
    monkeypatch.setattr(writer, "SLOT_BYTES", slot_bytes)
    for seed, batch in enumerate(collated(random_views, 40)):
        assert_same(batch, random_views([seed]))
    assert seed == 39


def sparse_in_memory(samples):
    table = torch.arange(4_000_000, dtype=torch.int32).view(2000, 2000)
    mask = torch.ones(100, 100, dtype=torch.bool).tril().expand(64, 8, -1, -1)
    return mask, table[:, 7, None].expand(-1, 500), table[:, 1], table[3], table[1999]


def test_expanded_tensors_stay_expanded_and_rows_leave_their_table_behind(device):
    loader = shared(DataLoader([0], num_workers=1, collate_fn=sparse_in_memory), device)
    batch = next(iter(loader))
    assert_same(batch, sparse_in_memory(None), torch.device(device))
    if batch[0].is_cpu:
        assert batch[0].stride() == (0, 0, 100, 1) and batch[1].stride(1) == 0
        assert sum(tensor.untyped_storage().nbytes() for tensor in batch) == 42_000


@pytest.mark.parametrize("shrink", [lambda x: x[..., ::4, ::4], lambda x: x[:, :1, :128].clone()])
def test_a_stack_that_is_not_sent_takes_no_room(shrink):
    def collate(samples):
        images, labels = default_collate(samples)
        return shrink(images), labels

    before = shared_bytes()
    loader = shared(DataLoader(Numbered(80, (3, 256, 256)), 4, num_workers=1, collate_fn=collate))
    for batch in loader:
        assert labels_of([batch]) and shared_bytes() - before <= 7 * batch[0].nbytes + 4096
    assert loader.stats.batches == 20 and had_room(loader)


def by_hand(images):
    out = batch_memory((len(images), *images[0].shape), images[0].dtype)
    for row, image in zip(out, images, strict=True):
        row.copy_(image)
    return out


@pytest.mark.parametrize("join", [default_collate, stack, by_hand])
def test_a_stack_that_is_sent_is_written_once(join):
    def collate(samples):
        images = join([image for image, _ in samples])
        return images, torch.tensor([label for _, label in samples]), lies_in_a_slot(images)

    before = shared_bytes()
    loader = shared(numbered_loader(80, num_workers=1, collate_fn=collate))
    for number, (*batch, in_place) in enumerate(loader):
        assert labels_of([batch]) and in_place == (number > 0)  # the first shows that it is sent
    assert number == 19 and shared_bytes() - before <= 7 * BATCH_BYTES + 4096


def interleaved(samples):
    pixels = torch.arange(4 * 64 * 64 * 3).view(4, 64, 64, 3).to(torch.uint8)
    return list(pixels.permute(0, 3, 1, 2))


def test_stack_equals_torchs_and_can_keep_the_layout():
    def collate(samples):
        images = interleaved(samples)
        promoted = stack([images[0], images[1] / 2, *images])
        return stack(images), stack(images, keep_layout=True), promoted

    images = interleaved(None)
    expected = (*[torch.stack(images)] * 2, torch.stack([images[0], images[1] / 2, *images]))
    assert_same(collate(None), expected)
    for _, batch in zip(range(2), collated(collate, 2), strict=True):
        assert_same(batch, expected)
        assert batch[0].is_contiguous() and batch[1].stride() == (64 * 64 * 3, 1, 64 * 3, 3)


def test_default_collation_keeps_the_layout_when_asked():
    buffers = SharedBuffers(torch.device("cpu"), 2)
    source = DataLoader(interleaved(None), 4, num_workers=1)
    source.collate_fn = buffers.collate_for(source, keep_layout=True)
    (batch,) = source
    assert batch.stride() == (64 * 64 * 3, 1, 64 * 3, 3)
    assert_same(batch, source.collate_fn(interleaved(None)))  # outside a worker it only collates


def test_a_stack_that_moves_or_is_made_on_another_thread():
    def collate(samples):
        other = []
        thread = threading.Thread(target=lambda: other.append(default_collate(interleaved(None))))
        thread.start(), thread.join()
        moved = default_collate(interleaved(None))
        if samples[0] == 2:
            moved.share_memory_()
        return moved.add_(1), other[0], lies_in_a_slot(other[0])

    images = torch.stack(interleaved(None))
    assert_same(list(collated(collate, 4)), [(images + 1, images, False)] * 4)


def test_arrays_arrive_writable_and_apart_from_their_tensor():
    def collate(samples):
        images = default_collate(interleaved(None))
        return images, images.numpy(), np.frombuffer(bytes(80_000)), np.frombuffer(bytes(8))

    source = DataLoader(range(3), num_workers=1, collate_fn=collate)
    buffers = SharedBuffers(torch.device("cpu"), 2)
    source.collate_fn = buffers.collate_for(source, keep_layout=False)
    for images, array, *read_only in source:  # a PrefetchLoader would make tensors of them
        images.zero_()
        assert (array == torch.stack(interleaved(None)).numpy()).all()
        assert all(array.flags.writeable for array in read_only)


class Pending(torch.Tensor):
    """As a lazy image: any look at it would compute it."""

    @classmethod
    def __torch_function__(cls, *arguments, **options):
        raise AssertionError("looked at")

    def __reduce_ex__(self, protocol):
        return tuple, (("pending", self.pixels),)


class Tagged(torch.Tensor):
    pass


class Stateful(torch.Tensor):
    def __getstate__(self):
        return {"tag": "from its state"}

    def __setstate__(self, state):
        vars(self).update(state)


class Reduces:
    def __init__(self, pixels):
        self.pixels = pixels

    def __reduce__(self):
        return list, ((self.pixels, self.pixels),)


def test_subclasses_and_objects_that_pickle_themselves():
    def collate(samples):
        pending, tagged = torch.empty(0).as_subclass(Pending), stack(interleaved(None))
        pending.pixels, tagged = stack(interleaved(None)), tagged.as_subclass(Tagged)
        tagged.tag = "kept"
        return pending, tagged, torch.ones(2).as_subclass(Stateful), Reduces(torch.ones(20_000))

    images = torch.stack(interleaved(None))
    for _, batch in zip(range(2), collated(collate, 2), strict=True):
        pending, tagged, stateful, reduced = batch
        assert_same(pending, ("pending", images))
        assert_same(tagged, images.as_subclass(Tagged))
        assert tagged.tag == "kept" and stateful.tag == "from its state"
        assert_same(reduced, [torch.ones(20_000)] * 2)
        assert lies_in_a_slot(pending[1]) and lies_in_a_slot(tagged)
