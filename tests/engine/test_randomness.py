"""The random numbers of `transform`."""

import itertools
import random
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from prefetch import PrefetchLoader
from prefetch.source.generators import DEVICE, Generators
from tests.resume.test_programs import seed_all


def noisy(device, **options):
    def add_noise(batch):
        return batch + torch.rand_like(batch)

    return PrefetchLoader([torch.zeros(4)] * 4, device, transform=add_noise, **options)


def drawn(*loaders):
    return [[batch.tolist() for batch in batches] for batches in zip(*loaders, strict=True)]


def sharded(batches):
    return DataLoader(batches, None, sampler=DistributedSampler(batches, 1, 0))


@pytest.mark.parametrize("kind", [list, lambda batches: DataLoader(batches, None), sharded])
def test_each_loader_draws_anew_and_a_seeded_run_repeats(kind, device):
    def build():
        return PrefetchLoader(kind([torch.zeros(4)] * 2), device, transform=torch.rand_like)

    def run():
        torch.manual_seed(0)
        steps = [*drawn(build()), *drawn(build()), *drawn(build(), build())]
        return [str(batch) for step in steps for batch in step]

    batches = run()
    assert len(set(batches)) == 8 and run() == batches


@pytest.mark.parametrize("drawn_before", [0, 1, 623, 624, 625])
def test_taking_a_seed_changes_no_draw_of_torchs_rng(drawn_before):
    def draws(epochs):
        torch.manual_seed(0)
        torch.empty(drawn_before, dtype=torch.int32).random_(100)
        for _ in range(epochs):
            next(iter(noisy("cpu")))
        return torch.initial_seed(), torch.randn(2001).tolist()

    assert draws(3) == draws(0)


@pytest.mark.parametrize("count", [2, 4, None])
def test_loaders_built_for_each_epoch_resume_exactly(count):
    batches = iter(loader := noisy("cpu"))
    assert list(itertools.islice(batches, count))
    state, rest = loader.state_dict(), drawn(batches) if count else []
    rest += drawn(noisy("cpu")) + drawn(noisy("cpu"))
    torch.manual_seed(1)
    (resumed := noisy("cpu")).load_state_dict(state)
    assert drawn(resumed) + drawn(noisy("cpu")) + (drawn(noisy("cpu")) if count else []) == rest


def test_where_the_order_does_not_follow_torchs_rng_a_resume_needs_it_for_no_seed():
    def build():
        return PrefetchLoader(sharded([torch.zeros(4)] * 2), "cpu", transform=torch.rand_like)

    drawn(loader := build())
    state, rest = loader.state_dict(), drawn(loader)
    (resumed := build()).load_state_dict(state)
    torch.rand(1)  # as a validation loader does that starts its persistent workers anew
    assert drawn(resumed) == rest


@pytest.mark.parametrize(("seeds", "alike"), [((1, 2), False), ((1, 1), True), ((1, None), False)])
def test_a_seed_decides_the_draws(seeds, alike, device):
    pairs = drawn(*(noisy(device, seed=seed) for seed in seeds))
    assert [a == b for a, b in pairs] == [alike] * 4


def test_loaders_of_accelerate_draw_differently_side_by_side():
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    from prefetch.integrations.accelerate import prepare

    source = DataLoader(torch.zeros(4, 4))
    loaders = [prepare(accelerator, source, transform=torch.rand_like) for _ in range(2)]
    assert [a == b for a, b in drawn(*loaders)] == [False] * 4


def test_ranks_agree_only_with_a_seed(monkeypatch):
    def on_rank(rank, **options):
        monkeypatch.setattr("prefetch.engine.randomness.rank_and_world_size", lambda: (rank, 2))
        torch.manual_seed(rank if options else 0)
        return drawn(noisy("cpu", **options))

    assert on_rank(0, seed=3) == on_rank(1, seed=3) and on_rank(0) != on_rank(1)


def test_a_seeded_loader_draws_anew_for_each_batch_and_epoch():
    loader = noisy("cpu", seed=0)
    assert len({str(batch) for batch in drawn(loader) + drawn(loader)}) == 8


def host_draws():
    """Gaussians come in pairs, so each RNG is left with a spare one."""
    return [random.gauss(0, 1), np.random.randn(), np.random.rand()]


def mixing(batch):
    """Draws as timm's Mixup and RandomErasing do."""
    return batch + torch.tensor(host_draws(), device=batch.device)


def mixing_later(batch):
    return mixing(batch) if batch[0] >= 3 else batch


def counting(workers):
    return DataLoader(torch.arange(6.0)[:, None].repeat(1, 3), None, num_workers=workers)


@pytest.mark.parametrize("loop_draws", [list, host_draws])
@pytest.mark.parametrize(("transform", "stop"), [(mixing, 3), (mixing_later, 3), (mixing_later, 4)])
@pytest.mark.parametrize("workers", [0, 2])
def test_pythons_and_numpys_draws_resume_exactly(workers, stop, transform, loop_draws, device):
    def build(seed):
        seed_all(seed)
        return PrefetchLoader(counting(workers), device, transform=transform)

    def steps(batches):
        for batch in batches:
            time.sleep(0.05)  # so that the next batch is ready to be issued ahead
            yield batch.tolist(), loop_draws()

    batches = steps(loader := build(0))
    assert len(list(itertools.islice(batches, stop))) == stop
    state, loops = loader.state_dict(), Generators().get(["python", "numpy"])
    rest, resumed = list(batches), build(1)
    if (transform, stop) == (mixing_later, 3):  # Until it has drawn, they are the loop's to save.
        Generators().set(loops)
    resumed.load_state_dict(state)
    assert list(steps(resumed)) == rest


def test_a_first_draw_that_is_made_ahead_resumes(accelerator):
    def build(seed):
        seed_all(seed)
        return PrefetchLoader(list(counting(0)), accelerator, transform=mixing_later)

    batches = iter(loader := build(0))
    assert len(drawn(itertools.islice(batches, 3))) == 3
    state, rest = loader.state_dict(), drawn(batches)
    (resumed := build(1)).load_state_dict(state)
    assert drawn(resumed) == rest


def test_they_are_left_alone_by_the_state_of_a_transform_that_has_not_drawn(device):
    def build():
        return PrefetchLoader(counting(1), device, transform=torch.rand_like)

    next(batches := iter(loader := build()))
    state, resumed = loader.state_dict(), build()
    assert host_draws() and list(batches)
    before = Generators().get(["python", "numpy"])
    resumed.load_state_dict(state)
    assert Generators().get(before) == before


def test_a_sampler_draws_before_the_transform_as_in_a_plain_loop(device):
    class Batches:
        def __iter__(self):
            return ([np.random.randint(6)] for _ in range(8))

    def run(wrap):
        seed_all(0)
        samples = torch.arange(6.0)[:, None].repeat(1, 3)
        return drawn(wrap(DataLoader(samples, batch_sampler=Batches(), num_workers=1)))

    ours = run(lambda source: PrefetchLoader(source, device, transform=mixing))
    assert ours == run(lambda source: map(mixing, source))


class Jittered:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.tensor(index + random.random())


@pytest.mark.parametrize("stop", [3, 4])
def test_a_transform_that_seldom_draws_resumes_beside_a_dataset_that_draws(stop, accelerator):
    def transform(batch):
        return batch + np.random.rand() if int(batch) in (3, 7) else batch

    def build():
        seed_all(0)
        source = DataLoader(range(9), None, collate_fn=lambda index: torch.rand(()) / 2 + index)
        return PrefetchLoader(source, accelerator, transform=transform)

    loader = build()
    batches = ((batch.item(), np.random.rand()) for batch in loader)
    assert len(list(itertools.islice(batches, stop))) == stop
    state, rest = loader.state_dict(), list(batches)
    (resumed := build()).load_state_dict(state)
    assert [(batch.item(), np.random.rand()) for batch in resumed] == rest


SOURCES = {
    "a list": [torch.zeros(3)] * 5,
    "without workers": counting(0),
    "a dataset that draws": DataLoader(Jittered()),
}


@pytest.mark.parametrize("draw", [host_draws, random.random, np.random.rand])
@pytest.mark.parametrize("bits", ["MT19937", "PCG64"])
@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_they_are_those_of_a_loop_that_calls_the_transform_itself(source, bits, draw, device):
    def run(batches):
        np.random.set_bit_generator(getattr(np.random, bits)(0))
        random.seed(0)
        return [(batch.tolist(), in_transform, draw()) for batch, in_transform in batches]

    def transform(batch):
        return batch, draw()

    before = np.random.get_bit_generator()
    try:
        wrapped = PrefetchLoader(source, device, transform=transform)
        assert run(wrapped) == run(map(transform, source))
    finally:
        np.random.set_bit_generator(before)


def test_a_source_with_a_thread_keeps_its_draws(device):
    def source():
        yield torch.zeros(3)
        yield torch.tensor(made.pop())

    def transform(batch):
        (thread := threading.Thread(target=lambda: made.append(host_draws()))).start()
        thread.join()
        return batch

    seed_all(0)
    made = []
    seen = drawn(PrefetchLoader(source(), device, transform=transform))
    seed_all(0)
    assert seen[1:] == drawn([torch.tensor(host_draws())])


def test_a_replayed_stream_leaves_the_devices_rng_as_it_was_restored(accelerator):
    class Noise:
        def __iter__(self):
            return ((torch.rand(2, 3, 4, 4, device=accelerator), index) for index in range(4))

    generators = Generators(device=accelerator)
    batches = iter(loader := PrefetchLoader(Noise(), accelerator))
    assert [index for _, index in itertools.islice(batches, 2)] == [0, 1]
    state, devices = loader.state_dict(), generators.get([DEVICE])
    rest = [noise.tolist() for noise, _ in batches]
    (resumed := PrefetchLoader(Noise(), accelerator)).load_state_dict(state)
    generators.set(devices)
    assert [noise.tolist() for noise, _ in resumed] == rest


def test_the_state_of_another_kind_of_device_is_left_out(accelerator):
    before = (generators := Generators(device=accelerator)).get()
    generators.set({DEVICE: bytes(3)})
    assert generators.get() == before


@pytest.mark.parametrize("seed", [1.5, "1", True])
def test_a_bad_seed_is_refused(seed):
    with pytest.raises(TypeError, match="seed must be a whole number"):
        noisy("cpu", seed=seed)


@pytest.mark.gpu
def test_cudas_generator_is_swapped_and_never_seeded(monkeypatch):
    """Seeding it, or setting its state, makes cuDNN initialize the dropout of RNNs again."""
    torch.cuda.init()
    default, used = torch.cuda.default_generators[0], set()

    class Watched:
        def __getattr__(self, name):
            used.add(name)
            return getattr(default, name)

    loader, before = noisy("cuda:0"), default.get_state()
    monkeypatch.setattr(torch.cuda, "default_generators", (Watched(),))
    assert len({str(batch) for batch in drawn(loader)}) == 4
    assert "graphsafe_set_state" in used and not used & {"manual_seed", "set_state"}
    assert torch.equal(default.get_state(), before)


@pytest.mark.gpu
@pytest.mark.real_gpu("needs cuDNN")
def test_an_rnn_keeps_its_dropout_state():
    rnn = torch.nn.LSTM(4, 4, num_layers=2, dropout=0.5).cuda()
    batches = iter(noisy("cuda"))
    rnn(next(batches)[None])
    offset = torch.cuda.default_generators[0].get_offset()
    rnn(next(batches)[None])
    # A new dropout state would have drawn its seed from the generator.
    assert torch.cuda.default_generators[0].get_offset() == offset
