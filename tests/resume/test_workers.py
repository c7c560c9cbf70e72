"""A resumed run gets the random numbers that the uninterrupted run's workers draw."""

import itertools
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info
from torchvision import transforms
from torchvision.datasets import ImageFolder

from prefetch import PrefetchLoader, optimize
from prefetch.resume.restoring import RestoredRngs
from prefetch.source import generators, worker_state
from prefetch.source.generators import numpy_state
from tests.resume.test_programs import seed_all
from tests.resume.test_resume import through_a_file


def draws(index):
    numbers = torch.randn(1, dtype=torch.float64).item(), random.gauss(0, 1), np.random.randn()
    return torch.tensor([index, get_worker_info().id, *numbers], dtype=torch.float64)


class Drawing(Dataset):
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return draws(index)


class Failing(Drawing):
    def __getitem__(self, index):
        return draws(index) * (1 // index + 1)


class WithOwnRngs(Drawing):
    """As albumentations and MONAI are."""

    def __init__(self):
        self.steps = [random.Random(0), np.random.default_rng(0), np.random.RandomState(0)]

    def __getitem__(self, index):
        python, *numpys = self.steps  # Gaussians come in pairs, and one is kept
        return draws(index) + python.gauss(0, 1) + sum(rng.normal() for rng in numpys)


class Stream(IterableDataset):
    def __iter__(self):
        return map(draws, range(3 + get_worker_info().id))


def build(kind, seed, **options):
    seed_all(seed)
    source = DataLoader(kind(), shuffle=kind is not Stream, **{"num_workers": 2} | options)
    return PrefetchLoader(source, "cpu")


def read(batches, limit=None):
    batches = iter(batches)
    for _ in itertools.islice(itertools.count(), limit):
        try:
            yield next(batches).tolist()
        except ZeroDivisionError:
            yield None
        except StopIteration:
            return


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("kind", [Drawing, Failing, WithOwnRngs, Stream])
def test_a_chain_of_resumes_gives_the_plain_runs_draws(kind, persistent):
    plain = build(kind, 0, persistent_workers=persistent).loader
    expected = [*read(plain), *read(plain), *read(plain)]
    loader, seen = build(kind, 0, persistent_workers=persistent), []
    for limit in (1, 3, None, 1, 2, 4, None, None):  # None ends an epoch, of 7 batches
        seen += read(loader, limit=limit)
        state = through_a_file(loader.state_dict())
        (loader := build(kind, len(seen), persistent_workers=persistent)).load_state_dict(state)
    assert seen == expected


@pytest.mark.parametrize("kind", [Drawing, Stream])
@pytest.mark.parametrize("is_abandoned_first", [False, True])
def test_a_resume_after_an_epoch_that_was_cut_short(is_abandoned_first, kind):
    batches = iter(loader := build(kind, 0, persistent_workers=True))
    next(batches)
    if is_abandoned_first:
        del batches
    loader.set_epoch(1)
    state, rest = loader.state_dict(), list(read(loader))
    (resumed := build(kind, 1, persistent_workers=True)).load_state_dict(state)
    assert list(read(resumed)) == rest


def test_with_a_torch_whose_generator_is_laid_out_otherwise(monkeypatch):
    monkeypatch.setattr(generators, "_TORCH_OFFSET", 72)
    monkeypatch.setattr(
        generators, "_knows_torchs_layout", generators._knows_torchs_layout.__wrapped__
    )
    assert generators.torch_fields(torch.Generator()) is None
    test_a_chain_of_resumes_gives_the_plain_runs_draws(Drawing, persistent=False)


def test_the_memory_of_torchs_generator_gives_its_state():
    torch.empty(1).normal_(generator=(generator := torch.Generator()))
    fields = generators.torch_fields(generator).tobytes()
    assert generators.torch_state_from(fields) == generators.torch_state(generator)


def test_workers_that_are_spawned_and_have_an_init_function():
    options = {"num_workers": 1, "worker_init_fn": np.random.seed}
    batches = iter(loader := build(Drawing, 0, **options))
    next(batches)
    state, rest = loader.state_dict(), list(read(batches))
    resumed = build(Drawing, 1, multiprocessing_context="spawn", **options)
    resumed.load_state_dict(state)
    assert list(read(resumed)) == rest


RNG = random.Random()


class Told(Drawing):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return draws(index) + self.epoch


class ToldAndSeeding(Told):
    def set_epoch(self, epoch):
        self.epoch = epoch
        random.seed(epoch)


@pytest.mark.parametrize(
    ("kind", "persistent"), [(Told, False), (Told, True), (ToldAndSeeding, True)]
)
def test_the_workers_dataset_has_the_epoch_that_it_had_in_the_saved_run(kind, persistent):
    plain, expected = build(kind, 0, persistent_workers=persistent).loader, []
    for epoch in 1, 2, 3:
        plain.dataset.set_epoch(epoch)
        expected += read(plain)
    loader, seen = build(kind, 0, persistent_workers=persistent), []
    for epoch, limit in (1, 3), (1, None), (2, 2), (2, 0), (2, None), (3, None):
        loader.set_epoch(epoch)
        seen += read(loader, limit) if limit != 0 else []
        assert loader.dataset.epoch == epoch
        state = loader.state_dict()
        (loader := build(kind, len(seen), persistent_workers=persistent)).load_state_dict(state)
    assert seen == expected


class Reshuffled(Told):
    """Reaches persistent workers through shared memory."""

    def __init__(self):
        self.order = torch.arange(7).share_memory_()

    def set_epoch(self, epoch):
        self.epoch = epoch
        self.order.copy_(torch.randperm(7))

    def __getitem__(self, index):
        return self.order[index].clone()


def test_a_set_epoch_that_draws_is_not_repeated_after_the_loops_call():
    def epoch(loader, number):
        loader.set_epoch(number)
        return list(read(loader))

    epoch(loader := build(Reshuffled, 0, persistent_workers=True), 0)
    state, expected = loader.state_dict(), epoch(loader, 1)
    (resumed := build(Reshuffled, 1, persistent_workers=True)).load_state_dict(state)
    assert epoch(resumed, 1) == expected


class ShuffledInPlace(Told):
    def __init__(self):
        self.order = list(range(7))

    def set_epoch(self, epoch):
        random.Random(epoch).shuffle(self.order)

    def __getitem__(self, index):
        return self.order[index]


@pytest.mark.parametrize("persistent", [False, True])
def test_a_resume_in_the_first_epoch_calls_set_epoch_once(persistent):
    (loader := build(ShuffledInPlace, 0, persistent_workers=persistent)).set_epoch(0)
    next(batches := iter(loader))
    resumed = build(ShuffledInPlace, 1, persistent_workers=persistent)
    resumed.load_state_dict(loader.state_dict())
    assert list(read(resumed)) == list(read(batches))


def test_a_state_from_before_the_first_batch_has_every_global_rng():
    def rebuilt(seed):
        seed_all(seed)
        source = DataLoader(range(3), collate_fn=lambda _: (random.random(), np.random.rand()))
        return PrefetchLoader(source, "cpu")

    state, expected = (loader := rebuilt(0)).state_dict(), list(loader)
    (resumed := rebuilt(1)).load_state_dict(state)
    assert list(resumed) == expected


class WithoutWorkers(WithOwnRngs):
    def __getitem__(self, index):
        return torch.tensor([index, RNG.random(), *(rng.random() for rng in self.steps)])


def test_a_datasets_own_rngs_go_on_without_workers_too(device):
    def rebuilt(seed):
        seed_all(seed), RNG.seed(seed)
        return PrefetchLoader(DataLoader(WithoutWorkers(), shuffle=True), device)

    plain = rebuilt(0).loader
    expected, loader, seen = [*read(plain), *read(plain)], rebuilt(0), []
    for limit in (1, 3, None, 4, None):
        seen += read(loader, limit=limit)
        state = through_a_file(loader.state_dict())
        (loader := rebuilt(len(seen))).load_state_dict(state)
    assert seen == expected


def test_the_loop_may_seed_a_datasets_rng_for_the_epoch_after_the_saved_one():
    def next_epoch(loader):
        loader.set_epoch(1)
        RNG.seed(1)
        return list(read(loader))

    list(read(loader := PrefetchLoader(DataLoader(WithoutWorkers()), "cpu"), limit=3))
    (resumed := PrefetchLoader(DataLoader(WithoutWorkers()), "cpu")).load_state_dict(
        loader.state_dict()
    )
    with pytest.warns(UserWarning, match="another epoch"):
        assert next_epoch(resumed) == next_epoch(loader)


def test_a_state_sets_no_variable_but_an_rng():
    RestoredRngs(DataLoader([])).set({("modules", __name__, "draws"): RNG})
    assert callable(draws)


def test_two_loaders_that_share_an_rng_resume_side_by_side():
    def pair():
        return [PrefetchLoader(DataLoader(WithoutWorkers()), "cpu") for _ in range(2)]

    next(batches := zip(*map(read, loaders := pair()), strict=True))
    states, rest = [loader.state_dict() for loader in loaders], list(batches)
    for loader, state in zip(resumed := pair(), states, strict=True):
        loader.load_state_dict(state)
    assert list(zip(*map(read, resumed), strict=True)) == rest


def test_a_loop_that_seeds_the_datasets_rng_for_each_epoch():
    RNG.seed(0)
    next(batches := read(loader := PrefetchLoader(DataLoader(WithoutWorkers()), "cpu")))
    state, rest = loader.state_dict(), list(batches)
    (resumed := PrefetchLoader(DataLoader(WithoutWorkers()), "cpu")).load_state_dict(state)
    RNG.seed(0)
    assert list(read(resumed)) == rest


def test_a_global_rng_that_the_dataset_does_not_name_is_left_alone():
    assert {path[0] for path in RestoredRngs(DataLoader(WithOwnRngs())).get()[0]} == {"dataset"}


def test_an_rng_that_cannot_be_saved_is_left_out():
    class OwnBits(np.random.PCG64):
        pass

    def add_rngs(_):
        dataset = get_worker_info().dataset
        dataset.odd = np.random.Generator(OwnBits(0))

    batches = iter(loader := build(Drawing, 0, worker_init_fn=add_rngs))
    next(batches)
    state, rest = loader.state_dict(), list(read(batches))
    (resumed := build(Drawing, 1, worker_init_fn=add_rngs)).load_state_dict(state)
    assert list(read(resumed)) == rest


class Replacing(Drawing):
    def __getitem__(self, index):
        kind = np.random.MT19937 if index % 3 else np.random.PCG64
        np.random.set_bit_generator(kind(index))
        return draws(index)


def test_a_dataset_may_replace_numpys_generator():
    def noted(_):
        return worker_state.loads(worker_state.this_worker().dumps())["numpy"] == numpy_state()

    assert list(DataLoader(Replacing(), num_workers=1, collate_fn=noted)) == [True] * 7


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("bits", "draw"), [("PCG64", np.random.randn), ("SFC64", np.random.rand)])
def test_numpys_global_rng_may_have_another_generator(bits, draw, workers):
    def build(seed):
        np.random.set_bit_generator(getattr(np.random, bits)(seed))
        source = DataLoader(range(7), num_workers=workers, collate_fn=lambda _: draw())
        return PrefetchLoader(source, "cpu")

    before = np.random.get_bit_generator()
    try:
        batches = iter(loader := build(0))
        assert len(list(itertools.islice(batches, 3))) == 3
        state, rest = through_a_file(loader.state_dict()), list(batches)
        (resumed := build(1)).load_state_dict(state)
        if workers:
            np.random.set_bit_generator(before)
        assert list(resumed) == rest
    finally:
        np.random.set_bit_generator(before)


def test_another_number_of_workers_repeats_no_draw():
    seen = list(read(loader := build(Drawing, 0), limit=3))
    (resumed := build(Drawing, 0, num_workers=3)).load_state_dict(loader.state_dict())
    seen += read(resumed)
    assert len({batch[0][0] for batch in seen}) == len({batch[0][2] for batch in seen}) == 7


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("wrap", [PrefetchLoader, optimize])
def test_a_preempted_run_ends_in_the_same_weights(wrap, persistent, tmp_path):
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(16, 24, 24, 3))):
        (folder := tmp_path / str(number % 2)).mkdir(exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.jpg")
    steps = transforms.RandomResizedCrop(8), transforms.RandomHorizontalFlip()
    dataset = ImageFolder(tmp_path, transforms.Compose([*steps, transforms.ToTensor()]))

    def train(wrap, seed, checkpoint=None, preempted_at=None):
        seed_all(seed)
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout(), torch.nn.Linear(192, 2))
        optimizer, step = torch.optim.SGD(model.parameters(), 0.1), 0
        loader = wrap(DataLoader(dataset, 2, True, num_workers=2, persistent_workers=persistent))
        if checkpoint is not None:
            model.load_state_dict(checkpoint["model"])
            loader.load_state_dict(checkpoint["loader"])
            step = checkpoint["step"]
        while step < 24:
            for images, labels in loader:
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(images), labels).backward()
                optimizer.step()
                if (step := step + 1) == preempted_at:
                    saved = {"model": model.state_dict(), "loader": loader.state_dict()}
                    return through_a_file(saved | {"step": step})
        return [parameter.tolist() for parameter in model.parameters()]

    def ours(source):
        return wrap(source, "cpu")

    checkpoint = train(ours, 1, train(ours, 0, preempted_at=4), preempted_at=11)
    assert train(ours, 2, checkpoint) == train(lambda source: source, 0)
