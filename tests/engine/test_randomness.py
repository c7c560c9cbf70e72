"""The random numbers of `transform`."""

import warnings

import pytest
import torch

from prefetch import PrefetchLoader


def noisy(device, **options):
    def add_noise(batch):
        return batch + torch.rand_like(batch)

    return PrefetchLoader([torch.zeros(4)] * 4, device, transform=add_noise, **options)


def drawn(*loaders):
    return [[batch.tolist() for batch in batches] for batches in zip(*loaders, strict=True)]


def test_two_loaders_that_draw_alike_warn_once(device):
    loaders = noisy(device), noisy(device)
    with pytest.warns(UserWarning, match="same random numbers.*seed=") as caught:
        pairs = drawn(*loaders) + drawn(*loaders)
    assert len(caught) == 1 and all(a == b for a, b in pairs)


@pytest.mark.parametrize(("seeds", "alike"), [((1, 2), False), ((1, 1), True), ((1, None), False)])
def test_a_seed_decides_the_draws_and_ends_the_warning(seeds, alike, device):
    with warnings.catch_warnings(action="error"):
        pairs = drawn(*(noisy(device, seed=seed) for seed in seeds))
    assert [a == b for a, b in pairs] == [alike] * 4


def test_no_warning_without_draws_or_without_overlap(device):
    steady = PrefetchLoader([torch.zeros(4)] * 4, device, transform=lambda batch: batch + 1)
    with warnings.catch_warnings(action="error"):
        assert len(drawn(noisy(device), steady)) == 4
        assert drawn(noisy(device)) == drawn(noisy(device))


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
