"""`enable(device=...)`: images arrive on the device, and all else is the plain loader's."""

import gc
import time
from collections import deque
from functools import partial
from itertools import cycle, islice

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, dataloader, default_collate

from prefetch import enable
from prefetch.device import device_module
from prefetch.vision.attach import script, side_stream
from tests.engine.test_ordering import slow_copies
from tests.support import resources, settles_at, worker_pids
from tests.vision.datasets import assert_equal, seeded_epoch, stateful_loader
from tests.vision.pipelines import folder, training
from tests.vision.test_scope import Endless

WORKERS = pytest.mark.parametrize("workers", [0, 1])


@pytest.fixture
def photos(photo_root):
    def make(workers=0, kind=DataLoader, **options):
        options = {"batch_size": 2, "shuffle": True, "num_workers": workers} | options
        return kind(folder(photo_root, training()), **options)

    return make


def training_run(make_loader):
    """It looks at one batch first, and its loop draws too."""
    torch.manual_seed(0)
    loader, seen = make_loader(), []
    next(iter(loader))
    for _ in range(2):
        seen += [
            (images.cpu(), labels.numpy().tolist(), torch.rand(1)) for images, labels in loader
        ]
    return seen


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"workers": 1},
        {"workers": 1, "persistent_workers": True},
        {"workers": 1, "kind": Endless},
        {"collate_fn": lambda samples: default_collate(samples)},
    ],
)
def test_a_run_is_the_plain_one(photos, accelerator, arrivals, options):
    plain = training_run(partial(photos, **options))
    with enable(device=accelerator):
        assert_equal(training_run(partial(photos, **options)), plain)
    assert len(arrivals) > len(plain) and set(arrivals) == {(torch.uint8, accelerator)}


@WORKERS
@pytest.mark.parametrize("is_pinned", [False, True])
def test_only_the_images_move(photos, accelerator, workers, is_pinned, caplog):
    def collate(samples):
        images, labels = default_collate(samples)
        return {"x": images, "again": images, "y": labels, "z": labels.numpy(), "kind": object}

    for options in ({"collate_fn": collate}, {}):
        with enable(device=accelerator):
            batch = next(iter(photos(workers, pin_memory=is_pinned, **options)))
        if options:
            assert (batch["again"] is batch["x"]) != is_pinned and batch["kind"] is object
            assert batch["z"].tolist() == batch["y"].tolist() and not torch.is_tensor(batch["z"])
            batch = batch["x"], batch["y"]
        images, labels = batch
        assert type(images) is torch.Tensor and images.to(accelerator) is images
        assert labels.is_cpu and labels.is_pinned() == is_pinned
    assert not caplog.records


def test_the_next_batch_is_sent_before_the_step(photos, accelerator, issued):
    ahead = []
    with enable(device=accelerator) as scope:
        for number, _ in enumerate(photos(1, batch_size=1), 1):
            ahead.append(len(issued) - number)
            time.sleep(0.05)
    assert max(ahead) == 1
    assert f"side stream    on: {accelerator}" in script._describe(*scope.summaries)


@WORKERS
def test_a_stateful_loader_saves_the_plain_position(photo_root, accelerator, workers, issued):
    def rest_after_two():
        torch.manual_seed(0)
        first, second = (stateful_loader(dataset, batch_size=2, num_workers=workers) for _ in "ab")
        batches = iter(first)
        next(batches), next(batches)
        sent = len(issued)
        second.load_state_dict(first.state_dict())
        return sent, [(images.cpu(), labels) for images, labels in second]

    dataset = folder(photo_root, training())
    _, plain = rest_after_two()
    with enable(device=accelerator):
        sent, ours = rest_after_two()
    assert_equal(ours, plain)
    assert sent == 2


@pytest.mark.parametrize("kind", [DataLoader, Endless])
def test_an_iterator_that_outlives_the_block_never_gives_raw_pixels(photos, accelerator, kind):
    plain = seeded_epoch(loader := photos(1, kind))
    loader.iterator = None
    with enable(device=accelerator):
        torch.manual_seed(0)
        first = next(batches := iter(loader))
    assert_equal([[x.cpu(), y] for x, y in (first, *batches)], plain)


@WORKERS
def test_set_epoch_after_iter_has_its_plain_effect(photo_root, accelerator, workers):
    def labels():
        sampler = DistributedSampler(dataset, 1, 0)
        batches = iter(DataLoader(dataset, 2, sampler=sampler, num_workers=workers))
        sampler.set_epoch(5)
        return [batch[1].tolist() for batch in batches]

    dataset = folder(photo_root, training())
    plain = labels()
    with enable(device=accelerator):
        assert labels() == plain


def test_without_workers_a_break_loses_no_batch(photos, accelerator):
    def labels():
        loader = photos(shuffle=False, sampler=cycle([0, 7, 7]))
        return [batch[1].tolist() for _ in range(3) for batch in islice(loader, 1)]

    plain = labels()
    with enable(device=accelerator):
        assert labels() == plain


class Masking(dataloader._SingleProcessDataLoaderIter):
    def _next_data(self):
        images, labels = super()._next_data()
        images[:, :, :4] = 0
        return images, labels


def test_an_iterators_own_code_gets_floats(photos, accelerator):
    def first():
        torch.manual_seed(0)
        return next(Masking(photos()))

    plain = first()
    with enable(device=accelerator):
        assert_equal(first(), plain)


def test_a_batch_read_ahead_in_inference_mode_can_be_trained_on(photos, accelerator):
    with enable(device=accelerator):
        batches = iter(loader := photos(1, persistent_workers=True))
        for _ in range(2):
            time.sleep(0.1)
            with torch.inference_mode():
                next(batches)
        assert not next(batches)[0].is_inference()
        loader._iterator._shutdown_workers()  # as scripts do
        assert not worker_pids()


def test_persistent_workers_stop_with_their_loader(photos, accelerator):
    with enable(device=accelerator):
        deque(photos(1), 0)
        baseline = resources()
        gc.disable()
        try:
            deque(photos(1, persistent_workers=True), 0)
            assert settles_at(baseline)
        finally:
            gc.enable()


def with_own_prefetcher(loader, device, delay):
    """The prefetcher that people paste. Its stream reads a batch that it has dropped."""
    module, sums, ahead = device_module(device), [], None
    stream = module.Stream()
    torch.manual_seed(0)
    for images, _ in loader:
        with module.stream(stream):
            delay(3)
            batch, ahead = ahead, images.to(device, non_blocking=True).add(1)
        del images
        if batch is not None:
            sums.append(batch.cpu())
        module.current_stream().wait_stream(stream)
    return sums


@pytest.mark.parametrize("kind", [DataLoader, Endless])
def test_a_script_with_a_stream_of_its_own_gets_its_batches(photos, accelerator, delay, kind):
    plain = with_own_prefetcher(photos(kind=kind, shuffle=False), accelerator, delay)
    with enable(device=accelerator), slow_copies(delay):
        assert_equal(
            with_own_prefetcher(photos(kind=kind, shuffle=False), accelerator, delay), plain
        )


def test_that_script_races_without_the_hosts_wait(photos, sim, delay, monkeypatch):
    monkeypatch.setattr(side_stream, "_mark_arrival", lambda *_: None)
    with enable(device="sim"), sim.expect_race("unordered access"):
        with_own_prefetcher(photos(), torch.device("sim:0"), delay)


def with_late_wait(loader):
    """Its stream is waited for only after it has fetched the next batch."""
    streams, batches = deque(torch.sim.Stream() for _ in range(2)), iter(loader)
    for _ in range(len(loader)):
        images = next(batches)[0]
        torch.sim.current_stream().wait_stream(streams[1])
        with torch.sim.stream(streams[0]):
            images.add(1)
        del images
        streams.rotate()


def test_images_last_until_such_a_stream_has_been_waited_for(photos, sim, monkeypatch):
    sim.eager = True
    with enable(device="sim"):
        with_late_wait(photos(batch_size=1))
        sim.reset()
        sim.eager = True
        monkeypatch.setattr(side_stream, "_HELD_BATCHES", 0)
        with sim.expect_race("reused early"):
            with_late_wait(photos(batch_size=1))


def test_the_device_is_the_one_that_the_script_has_chosen_since(photos, sim):
    with enable(device="sim"):
        assert not sim.touched
        with torch.sim.device(1):
            images, _ = next(iter(photos()))
    assert images.device == torch.device("sim:1") and sim.touched == {1}


def test_a_loader_without_images_never_touches_the_device(sim):
    with enable(device="sim"):
        assert [batch.tolist() for batch in DataLoader(range(4), 2)] == [[0, 1], [2, 3]]
    assert not sim.touched


def test_the_summary_suggests_the_flag_only_with_an_accelerator(photos, monkeypatch):
    with enable() as scope:
        deque(photos(), 0)
    for device, is_suggested in (("cpu", False), ("cuda", True)):
        monkeypatch.setattr(script, "get_device", partial(torch.device, device))
        assert ("--device auto" in script._describe(*scope.summaries)) == is_suggested


def test_a_wrong_device_is_named(photos):
    with pytest.raises(ValueError, match="'gpu' is not a device"):
        enable(device="gpu")
    with enable(device="cuda:99"), pytest.raises(ValueError, match="is not available"):
        iter(photos())


def test_a_sampler_with_a_state_is_not_read_ahead(photos, sim):
    class Resumable(list):
        def state_dict(self):
            return {}

    with enable(device="sim") as scope:
        deque(photos(1, shuffle=False, sampler=Resumable(range(4))), 0)
    assert "would falsify its saved position" in script._describe(*scope.summaries)


def test_a_batch_with_its_own_to_stays_on_the_cpu(photos, sim):
    from transformers import BatchFeature

    def collate(samples):
        return BatchFeature({"pixel_values": default_collate(samples)[0]})

    with enable(device="sim"):
        images = next(iter(photos(collate_fn=collate)))["pixel_values"]
    assert type(images) is torch.Tensor and images.is_cpu


def test_a_subclass_that_iterates_in_its_own_way_is_not_read_ahead(photos, sim):
    class Own(DataLoader):
        def __iter__(self):
            yield from super().__iter__()

    with enable(device="sim") as scope:
        deque(photos(1, Own), 0)
    assert "iterates in its own way" in script._describe(*scope.summaries)
