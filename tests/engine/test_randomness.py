"""The random numbers of `transform`."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from prefetch import PrefetchLoader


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
