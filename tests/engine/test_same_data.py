import itertools
import random
import threading
import time

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Dataset, RandomSampler

from prefetch import PrefetchLoader
from tests.support import assert_same, eventually, filled, labels_of, made_by, numbered_loader

MODES = [(0, False), (1, False), (2, None), (1, True), (2, True), (5, True)]


class Noisy(Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.rand(3, 40, 40), random.random(), np.float32(index)


@pytest.mark.parametrize(("depth", "background"), MODES)
def test_every_length_and_epoch(depth, background, device):
    for samples, drop_last in [(0, False), (3, True), (4, False), (5, False), (27, False)]:
        source = numbered_loader(samples, drop_last=drop_last)
        loader = PrefetchLoader(source, device, depth=depth, background=background)
        assert_same([list(loader), list(loader)], [list(source)] * 2, device)
    assert list(PrefetchLoader([], device, depth=depth, background=background)) == []


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
def test_the_same_random_draws_as_unwrapped(options, device):
    def run(wrap):
        torch.manual_seed(0), random.seed(0)
        loader = wrap(DataLoader(Noisy(), batch_size=4, shuffle=True, **options))
        # Without workers, the dataset shares its generator with the loop.
        draw = (lambda: torch.rand(1).item()) if options else lambda: None
        return [(batch, draw()) for _ in range(2) for batch in loader]

    assert_same(
        run(lambda source: PrefetchLoader(source, device)), run(lambda source: source), device
    )


def test_a_break_starts_over_and_iterators_are_independent(device):
    loader = PrefetchLoader(numbered_loader(12, num_workers=1), device)
    assert labels_of(itertools.islice(loader, 2)) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    first, second = iter(loader), iter(loader)
    turns = [next(first), next(first), next(second), next(first), next(second)]
    assert [labels[0] for labels in labels_of(turns)] == [0, 4, 0, 8, 4]


def test_with_persistent_workers_the_older_iterator_raises():
    loader = PrefetchLoader(numbered_loader(num_workers=1, persistent_workers=True), "cpu")
    older = iter(loader)
    next(older)
    assert labels_of(loader) == labels_of(numbered_loader())
    with pytest.raises(RuntimeError, match="a newer one has restarted the source"):
        next(older)


@pytest.mark.parametrize("background", [False, True])
def test_a_generator_goes_on_where_the_loop_left_it(background, device):
    for source in (map(torch.tensor, range(6)), iter(DataLoader(range(6), batch_size=None))):
        loader = PrefetchLoader(source, device, background=background)
        assert [int(next(iter(loader))), *map(int, loader)] == list(range(6))


def test_an_iterator_that_restarts_itself_is_restarted(device):
    class Restarting:
        def __iter__(self):
            self.numbers = iter(range(4))
            return self

        def __next__(self):
            return next(self.numbers)

    loader = PrefetchLoader(Restarting(), device, background=True)
    assert [next(iter(loader)), *loader] == [0, 0, 1, 2, 3]


@pytest.mark.parametrize(("depth", "background"), MODES)
def test_a_source_that_refills_everything(depth, background, device, delay):
    class Holder:
        def __init__(self):
            self.moved, self.left, self.array = filled(0), filled(0), np.zeros(2)

        def to(self, device):
            self.moved = self.moved.to(device)
            return self

    def refill(batch):
        while True:
            number = yield batch
            for name in ("large", "small", "kept", "resident"):
                batch[name].fill_(number)
            batch["array"][:], batch["names"][0] = number, number
            if holder := batch.get("holder"):
                holder.moved.fill_(number), holder.left.fill_(number), holder.array.fill(number)

    for extra in ({}, {"holder": Holder()}):
        batch = {"large": filled(0), "small": torch.zeros(1), "kept": torch.zeros(1), **extra}
        batch |= {"resident": torch.zeros(1, device=device), "array": np.zeros(2), "names": [0]}
        options = {"depth": depth, "background": background, "keep_on_cpu": "kept"}
        next(refills := refill(batch))  # It hides the writes, which would stop the reading ahead.
        delay()
        batches = list(PrefetchLoader(made_by(refills.send, 10), device, **options))
        for number, got in zip(range(10), batches, strict=True):
            parts = [*vars(got.pop("holder")).values()] if extra else []
            assert got.pop("names") == [number]
            assert all((part == number).all() for part in [*parts, *got.values()])


class Padded:
    def __init__(self, images):
        self.images = images

    def to(self, device):
        return Padded(self.images.to(device))


@pytest.mark.parametrize("container", [lambda images: {"images": images}, Padded])
@pytest.mark.parametrize("keep", ["nothing", "batch", "tensor", "view", "array", "storage"])
def test_on_the_cpu_a_batch_is_cloned_only_if_its_source_keeps_it(keep, container):
    addresses, kept = [], []

    def collate(samples):
        images = filled(samples[0])
        batch = container(images)
        addresses.append(images.data_ptr())
        ways = {"batch": lambda: batch, "tensor": lambda: images, "view": lambda: images[0]}
        ways |= {"array": images.numpy, "storage": images.untyped_storage}
        kept.append(ways.get(keep, int)())
        return batch

    for number, batch in enumerate(PrefetchLoader(DataLoader(range(3), collate_fn=collate), "cpu")):
        images = batch["images"] if type(batch) is dict else batch.images
        assert torch.equal(images, filled(number))
        assert (images.data_ptr() == addresses[-1]) == (keep == "nothing")
    assert number == 2


def test_an_in_memory_source_is_never_written(device):
    for where in ("cpu", device):
        source = [torch.full((4, 3, 8, 8), 0.75, device=where)]
        loader = PrefetchLoader(source, device, mean=0.25, std=0.25)
        assert [batch.mean().item() for _ in range(3) for batch in loader] == [2, 2, 2]
        assert source[0].mean().item() == 0.75


@pytest.mark.parametrize("wrap", [list, lambda batches: DataLoader(batches, None)])
def test_an_in_place_transform_leaves_the_source_unchanged(wrap, device):
    def double(batch):
        return [tensor.mul_(2) for tensor in batch.values()]

    batch = {"moved": torch.ones(1), "kept": torch.ones(1), "array": np.ones(1)}
    batch["resident"] = torch.ones(1, device=device)
    loader = PrefetchLoader(wrap([batch]), device, transform=double, keep_on_cpu="kept")
    assert [part.item() for _ in range(3) for got in loader for part in got] == [2] * 12
    assert [part.item() for part in batch.values()] == [1] * 4


@pytest.mark.parametrize(("depth", "background"), MODES)
def test_reading_starts_late_and_stays_within_depth(depth, background, device):
    reads = []

    class Counting:
        def __iter__(self):
            reads.append("iter")
            return (reads.append(number) for number in range(9))

    loader = PrefetchLoader(Counting(), device, depth=depth, background=background)
    assert not reads
    batches = iter(loader)
    assert reads == ["iter"]
    next(batches)
    ahead = depth if background else 0
    assert eventually(lambda: len(reads) == 2 + ahead)
    time.sleep(0.02)
    assert len(reads) == 2 + ahead
    list(batches)
    assert reads == ["iter", *range(9)]  # and nothing of the next epoch


def test_a_ready_batch_never_waits_for_the_next(device):
    go_on = threading.Event()

    def source():
        yield 0
        yield go_on.wait(10)

    batches = iter(PrefetchLoader(source(), device, background=True))
    assert next(batches) == 0
    go_on.set()
    assert next(batches) is True


def test_the_thread_is_used_only_where_it_cannot_change_results():
    class Own(RandomSampler):
        pass

    def threaded(source):
        loader = PrefetchLoader(source, "cpu")
        next(iter(loader))
        return loader.stats.paths["reader_thread"] == "on"

    assert threaded(numbered_loader(num_workers=1, shuffle=True))
    assert not threaded(numbered_loader())
    assert not threaded([1])
    assert threaded(numbered_loader(num_workers=1, sampler=Own(range(9))))  # on the loop's thread
    assert threaded(numbered_loader(num_workers=1, generator=torch.default_generator))


def test_transform_has_its_own_random_state(device):
    def noise(batch):
        return torch.rand(1).item(), torch.rand(1, device=device).item()

    def run(seed=0, transform=noise, **options):
        torch.manual_seed(seed)
        loader = PrefetchLoader([1] * 4, device, transform=transform, **options)
        steps = []
        for batch in itertools.chain(loader, loader):
            time.sleep(random.random() / 1000)
            steps.append((batch, noise(None)))
        return [batch for batch, _ in steps], [draw for _, draw in steps]

    batches, draws = run()
    assert all(run(depth=d, background=b) == (batches, draws) for d, b in MODES)
    assert draws == run(transform=None)[1]
    assert len({*batches, *draws, *run(seed=1)[0]}) == 24


def test_a_seeded_run_without_workers_repeats(device):
    def run():
        torch.manual_seed(0), random.seed(0)
        loader = PrefetchLoader(DataLoader(Noisy(), batch_size=4, shuffle=True), device)
        pause = random.SystemRandom().random
        return [(batch, torch.rand(1), time.sleep(pause() / 2000)) for batch in loader]

    first = run()
    for _ in range(19):
        assert_same(run(), first)


def test_what_an_abandoned_epoch_leaves_in_the_sampler_does_not_depend_on_timing():
    def second_epoch(pause):
        generator = torch.Generator().manual_seed(0)
        sampler = RandomSampler(range(200), replacement=True, generator=generator)
        loader = PrefetchLoader(numbered_loader(200, 32, sampler=sampler, num_workers=1), "cpu")
        for _ in loader:
            time.sleep(pause)
            break
        return labels_of(loader)

    assert second_epoch(0) == second_epoch(0.2)


class Script:
    """Yields images of the given sizes, raises for each None, and goes on afterwards."""

    def __init__(self, sizes):
        self.sizes = sizes

    def __iter__(self):
        return map(self.batch, range(len(self.sizes)))

    def batch(self, number):
        if self.sizes[number] is None:
            raise KeyError(number)
        return filled(number + 1, (2, 3, self.sizes[number], 40)), torch.tensor([number])


@settings(max_examples=80, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    sizes=st.lists(st.none() | st.sampled_from([0, 1, 50, 200, 900]), max_size=10),
    is_indexed=st.booleans(),
    mode=st.sampled_from(MODES),
    stop=st.integers(0, 10),
    transform=st.sampled_from([None, lambda batch: (batch[0] + 0, batch[1])]),
)
def test_any_script_of_shapes_errors_and_early_exits(
    sizes, is_indexed, mode, stop, transform, device, delay
):
    options = {"depth": mode[0], "background": mode[1], "transform": transform}
    source = made_by(Script(sizes).batch, len(sizes)) if is_indexed else Script(sizes)
    loader = PrefetchLoader(source, device, max_value=1, std=0.5, **options)
    seen, expected = [], []
    for count in (min(stop, len(sizes)), len(sizes)):
        batches = iter(loader)
        for number, size in enumerate(sizes[:count]):
            if size is None:
                with pytest.raises(KeyError, match=str(number)):
                    next(batches)
                continue
            images, label = next(batches)
            delay(1)
            seen.append(images.sum() + label)
            expected.append(2 * (number + 1) * 240 * size + number)
    assert next(batches, "end") == "end"
    assert [total.item() for total in seen] == expected
