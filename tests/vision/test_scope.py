"""DataLoaders that other code starts: under `enable`, and inside what `optimize` is given."""

import copy
import gc
import pickle
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, dataloader

from prefetch import PrefetchLoader, enable, optimize
from prefetch.vision.attach import scope as scopes
from prefetch.vision.floats.collate import pack_images
from prefetch.vision.plan import jobs
from tests.support import resources, run_python, settles_at
from tests.vision.datasets import Pictures, assert_equal, loader_of, seeded_epoch, stateful_loader
from tests.vision.pipelines import COUNT, PIPELINES, folder, training
from tests.vision.test_pipelines import loader_for

pytestmark = pytest.mark.filterwarnings("error:.*(had started before|has no effect|outlive this)")
WORKERS = pytest.mark.parametrize("workers", [0, 1])


@pytest.fixture
def photos(photo_root):
    def make(workers=0, kind=DataLoader, **options):
        dataset = folder(photo_root, training())
        return kind(dataset, batch_size=4, shuffle=True, num_workers=workers, **options)

    return make


class Endless(DataLoader):
    """Keeps one of torch's iterators for all epochs, as ultralytics' and timm's loaders do."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        object.__setattr__(self, "batch_sampler", list(self.batch_sampler) * 9)
        self.iterator = None

    def __iter__(self):
        self.iterator = self.iterator or self._get_iterator()
        for _ in range(2):
            yield next(self.iterator)


class Wrapper:
    """Makes torch's iterator by itself, as fastai does, and uses the batches on the CPU."""

    def __init__(self, *arguments, **options):
        self.inner = DataLoader(*arguments, **options)

    def __iter__(self):
        kinds = dataloader._SingleProcessDataLoaderIter, dataloader._MultiProcessingDataLoaderIter
        for images, labels in kinds[self.inner.num_workers > 0](self.inner):
            assert type(images) is torch.Tensor
            yield {"images": torch.from_numpy(images.numpy() * 2), "labels": labels}


def is_decoding(scope):
    return [summary.attachment.paths()["decode"].share > 0 for summary in scope.summaries]


def epochs(make):
    torch.manual_seed(0)
    loader = make()
    return [seeded_epoch(loader, seed) for seed in range(2)]


@WORKERS
@pytest.mark.parametrize("kind", [DataLoader, Endless, Wrapper, stateful_loader])
def test_enable_gives_the_plain_batches(photos, kind, workers):
    with enable() as scope:
        found = epochs(lambda: photos(workers, kind))
    assert_equal(found, epochs(lambda: photos(workers, kind)))
    assert is_decoding(scope) == [True] and scope.summaries[0].batches == 4


def strides(batches):
    return [leaf.stride() for leaf in tree_leaves(batches) if isinstance(leaf, torch.Tensor)]


@WORKERS
@pytest.mark.parametrize("name", PIPELINES)
def test_every_pipeline_keeps_its_values_and_strides(photo_root, name, workers):
    def read():
        torch.manual_seed(0)
        return seeded_epoch(loader_for(name, photo_root, workers)[0])

    with enable() as scope:
        found = read()
    assert_equal(found, expected := read())
    assert strides(found) == strides(expected) != []
    assert not scope.is_idle


@WORKERS
@pytest.mark.parametrize("kind", [Endless, Wrapper])
def test_optimize_reaches_the_loader_inside(photos, kind, workers):
    made = []

    def make():
        made.append(optimize(photos(workers, kind), "cpu", cache=True))
        return made[0]

    assert_equal(epochs(make), epochs(lambda: photos(workers, kind)))
    assert (made[0].stats.cache.hits, made[0].stats.cache.misses) == (COUNT, COUNT)
    assert "may use its DataLoader's floats" in made[0].stats.paths["normalization"]


@WORKERS
def test_fastais_way_with_images_is_sped_up(photo_root, workers):
    """It loads a file at once, changes its class, and has a tuple class of its own for sizes."""
    files = [path for path, _ in folder(photo_root, None).samples]

    class Own(Image.Image):
        pass

    def read(path):
        image = Image.open(path)
        image.load()
        image = image._new(image.im).convert("RGB").crop((0, 0, 80, 80))
        image.__class__ = Own
        image = image.crop(torch.Size([1, 2, 70, 75])).resize(torch.Size([9, 7]), Image.BILINEAR)
        return torch.tensor(np.array(image))

    loader = DataLoader(files, None, num_workers=workers, collate_fn=read)
    with enable() as scope:
        found = seeded_epoch(loader)
    assert_equal(found, seeded_epoch(loader))
    assert scope.summaries[0].attachment.paths()["resize"].share == 1


def test_the_wait_includes_a_loaders_start_and_end(monkeypatch):
    clock = [0]
    monkeypatch.setattr(scopes, "perf_counter", lambda: clock[0])

    class Slow(IterableDataset):
        def __iter__(self):
            clock[0] += 100
            return self.samples()

        def samples(self):
            clock[0] += 10
            yield 0
            clock[0] += 1

    with enable() as scope:
        for _ in DataLoader(Slow()):
            clock[0] += 1000
    assert (scope.summaries[0].waiting, scope.summaries[0].working) == (111, 1000)


def test_the_cache_serves_a_dataset_that_is_built_again(photos):
    for expected in ((0, COUNT), (COUNT, 0)):
        gc.collect()
        with enable(cache=True) as scope:
            list(photos(1))
        attachment = scope.summaries[0].attachment
        figures = attachment.cache.figures(attachment.totals.counts())
        assert (figures.hits, figures.misses) == expected
        del scope, attachment


def test_the_loop_and_a_dataset_without_workers_share_their_draws(photos):
    def train():
        torch.manual_seed(0)
        return [(batch, torch.rand(3)) for batch in photos()]

    with enable(threads=2) as scope:
        found = train()
    assert_equal(found, train())
    assert is_decoding(scope) == [True]


def test_batches_that_are_kept_stay_right(photo_root):
    def read():
        return seeded_epoch(DataLoader(folder(photo_root, training(size=200)), num_workers=1))

    with enable() as scope:
        found = read()
    assert is_decoding(scope) == [True]
    del scope
    gc.collect()
    assert_equal(found, read())


@pytest.mark.gpu
@WORKERS
def test_pinning_gets_ordinary_tensors(photos, workers):
    with enable():
        found = [batch[0].is_pinned() for batch in photos(workers, pin_memory=True)]
        batches = seeded_epoch(photos(workers, pin_memory=True))
    assert found == [True, True]
    assert_equal(batches, seeded_epoch(photos(workers)))


def test_after_the_block_all_is_as_it_was(photos):
    others = set(threading.enumerate())

    def state():
        base = dataloader._BaseDataLoaderIter
        kinds = [dict(vars(kind)) for kind in (base, *base.__subclasses__())]
        return kinds, Image.open.__code__, dict(vars(loader)), set(threading.enumerate()) - others

    loader, kept = photos(), photos(1, persistent_workers=True)
    before = state()
    with enable(threads=2) as scope:
        with enable(fidelity="close") as inner:
            list(photos())
        unfinished = iter(loader)
        next(unfinished)
        assert state()[-1]
    assert state() == before and len(inner.summaries) == len(scope.summaries) == 1
    assert type(next(unfinished)[0]) is torch.Tensor and scope.summaries[0].batches == 1
    with enable():
        first = seeded_epoch(kept)
    assert_equal([first, seeded_epoch(kept, 1)], epochs(lambda: photos(1, persistent_workers=True)))


def test_nothing_is_left_of_a_dropped_loader(photos):
    with enable(threads=2):
        list(photos(1))
        before = resources()
        for workers in (0, 1):
            next(iter(photos(workers)))
        assert settles_at(before)


def holding_itself(samples):
    """A batch that `prefetch` could not take apart."""
    batch = [torch.stack(samples)]
    batch.append(batch)
    return batch


@WORKERS
def test_other_data_takes_torchs_way_and_gets_no_warning(photos, workers):
    loader = DataLoader(
        list(torch.rand(8, 9000)), 2, num_workers=workers, collate_fn=holding_itself
    )
    early = iter(loader)
    with enable(cache=True) as scope:
        for found, expected in zip(list(loader), early, strict=True):
            assert torch.equal(found[0], expected[0]) and found[1] is found
            assert found[0].is_shared() == expected[0].is_shared()
        assert scope.is_idle
        list(photos())  # or the block would warn that it has had no effect


def test_without_workers_few_batches_of_other_data_are_patched_for():
    original = Image.open.__code__
    loader = DataLoader(range(300), collate_fn=lambda _: Image.open.__code__ is not original)
    with enable():
        patched = [number for number, is_patched in enumerate(loader) if is_patched]
    assert patched == [0, 1, 2, 256, 257]


@WORKERS
@pytest.mark.parametrize("reads_in", ["dataset", "collate_fn"])
def test_images_are_found_wherever_and_whenever_they_appear(
    photo_root, monkeypatch, workers, reads_in
):
    monkeypatch.setattr(scopes, "_WATCHED_EVERY", 4)
    images = folder(photo_root, training())

    def read(index):
        return images[index][0] if index > 2 else torch.zeros(1)

    class Late(Dataset):
        def __getitem__(self, index):
            return read(index) if reads_in == "dataset" else index

    convert = read if reads_in == "collate_fn" else None
    loader = DataLoader(Late(), None, sampler=range(COUNT), num_workers=workers, collate_fn=convert)
    with enable() as scope:
        found = seeded_epoch(loader)
    assert_equal(found, seeded_epoch(loader))
    assert is_decoding(scope) == [True] and {type(image) for image in found} == {torch.Tensor}


def test_without_workers_a_tensor_that_the_dataset_keeps_is_the_loops_too(photo_root):
    images, kept = folder(photo_root, training()), []

    def keep(index):
        kept.append(images[index][0])
        return kept[-1]

    with enable():
        assert next(iter(DataLoader([0], None, collate_fn=keep))) is kept[0]


def test_an_iterator_that_another_loaders_worker_inherits_gives_plain_batches(photos):
    def read():
        torch.manual_seed(0)
        inner = iter(photos())
        options = {"num_workers": 1, "multiprocessing_context": "fork"}
        return list(DataLoader(range(2), collate_fn=lambda _: next(inner)[0] * 2, **options))

    with enable():
        found = read()
    assert_equal(found, read())


def test_a_dataset_for_each_step_does_not_pile_up(photos, monkeypatch):
    monkeypatch.setattr(scopes, "_MAX_SUMMARIES", 3)
    with enable() as scope:
        list(photos())
        for dataset in [TensorDataset(torch.arange(8)) for _ in range(5)]:
            list(DataLoader(dataset))
    assert is_decoding(scope) == [True, False, False]


def test_workers_that_keep_other_pixels_after_the_block_get_a_warning(photos):
    kept = photos(1, persistent_workers=True)
    warning = "outlive this block, and keep fidelity='draft'"
    with pytest.warns(UserWarning, match=warning), enable(fidelity="draft"):
        list(kept)
    with enable(fidelity="draft"):
        list(finished := iter(photos(1)))
    del finished


@WORKERS
@pytest.mark.parametrize("wrap", [optimize, PrefetchLoader])
def test_our_own_loaders_are_not_set_up_again(photos, wrap, workers):
    warning = "'draft' has no effect on a loader inside optimize"
    with pytest.warns(UserWarning, match=warning) as caught, enable(fidelity="draft") as scope:
        found = seeded_epoch(wrap(photos(workers), "cpu"))
        wrapped = seeded_epoch(optimize(photos(workers, Wrapper), "cpu"))
    assert scope.summaries == [] and len(caught) == 1
    assert_equal(found, seeded_epoch(photos(workers)))
    assert_equal(wrapped, seeded_epoch(photos(workers, Wrapper)))


class Nested(IterableDataset):
    def __init__(self, inner, is_lazy):
        self.inner, self.is_lazy, self.transform = inner, is_lazy, training()

    def __iter__(self):
        return (batch for _ in [0] for batch in self.inner) if self.is_lazy else iter(self.inner)


@WORKERS
@pytest.mark.parametrize("is_lazy", [False, True])
def test_nor_is_a_loader_inside_a_dataset(photos, workers, is_lazy):
    loader = DataLoader(Nested(photos(), is_lazy), batch_size=None, num_workers=workers)
    with enable() as scope:
        found = seeded_epoch(loader)
    assert_equal(found, seeded_epoch(loader))
    assert is_decoding(scope) == [True]


@WORKERS
def test_a_stateful_loader_resumes(photos, workers):
    first, second = photos(workers, stateful_loader), photos(workers, stateful_loader)
    numbered = [(path, number) for number, (path, _) in enumerate(first.dataset.samples)]
    first.dataset.samples = second.dataset.samples = numbered
    with enable() as scope:
        batches = iter(first)
        next(batches)
        second.load_state_dict(first.state_dict())
        (found,), (expected,) = second, batches
    assert found[1].tolist() == expected[1].tolist() and not scope.is_idle


def test_a_call_covers_the_process_and_libraries_that_are_imported_later():
    pytest.importorskip("torchdata")
    code = """
import warnings, prefetch
from tests.vision.datasets import Pictures
scope = prefetch.enable(threads=2)
from torchdata.stateful_dataloader import StatefulDataLoader
list(StatefulDataLoader(Pictures(), 4, num_workers=1, multiprocessing_context="fork"))
print(scope.is_idle)
prefetch.enable(threads=3)
list(StatefulDataLoader(range(4)))
warnings.showwarning = lambda text, *_: print(text)
"""
    is_idle, warning_at_exit = run_python(code).splitlines()
    assert is_idle == "False" and warning_at_exit.startswith("threads=3 has no effect")


@pytest.mark.parametrize("cover", ["enable", "optimize"])
def test_workers_that_ran_before_us_get_one_warning(photos, cover):
    def started():
        loader = photos(1, Endless)
        list(loader)
        return loader

    with pytest.warns(UserWarning, match=r"Call prefetch\.enable\(\) before") as caught:
        if cover == "optimize":
            found = epochs(lambda: optimize(started(), "cpu"))
        else:
            torch.manual_seed(0)
            loader = started()
            with enable():
                found = [seeded_epoch(loader, seed) for seed in range(2)]
    assert len(caught) == 1
    assert_equal(found, epochs(started))


def test_a_later_block_warns_only_if_its_options_differ(photos):
    loader = photos(1, persistent_workers=True)
    for _ in range(2):
        with enable():
            list(loader)
    with pytest.warns(UserWarning, match="had started before") as caught, enable(cache=True):
        list(loader)
    assert len(caught) == 1


def test_a_batch_is_whole_although_a_resume_has_loaded_another_beside_it(photo_root):
    def build():
        dataset = folder(photo_root, training())
        read, first = dataset.loader, dataset.samples[2][0]
        dataset.loader = lambda path: (path == first and torch.manual_seed(0), read(path))[1]
        return optimize(DataLoader(dataset, batch_size=2), "cpu", threads=2)

    next(batches := iter(loader := build()))
    state, rest = loader.state_dict(), list(batches)
    (resumed := build()).load_state_dict(state)
    assert_equal(list(resumed), rest)


def test_the_images_of_a_batch_that_has_failed_are_not_finished(photo_root, monkeypatch):
    def failing(*arguments, **options):
        pack_images(*arguments, **options)
        raise MemoryError

    source = DataLoader(folder(photo_root, training()), batch_size=2)
    next(batches := iter(optimize(source, "cpu", threads=2, depth=0)))
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr("prefetch.vision.attach.collate.pack_images", failing)
        next(batches)
    monkeypatch.setattr("prefetch.vision.attach.fetch.copy_all", pytest.fail)
    assert len(next(batches)[0]) == 2


@pytest.mark.filterwarnings("error")
def test_the_empty_rest_of_a_resumed_epoch_says_nothing_of_the_cache(photos):
    batches = iter(loader := optimize(photos(0), "cpu"))
    assert [next(batches) for _ in range(len(loader))]
    with optimize(photos(0), "cpu", cache=True) as resumed:
        resumed.load_state_dict(loader.state_dict())
        assert not list(resumed) and list(resumed)


def test_an_option_without_effect_gets_one_warning():
    with pytest.warns(UserWarning, match="cache=True has no effect, as no DataLoader") as caught:
        loader = optimize([1, 2], "cpu", cache=True)
        assert list(loader) == list(loader) == [1, 2]
    assert len(caught) == 1 and "inside this list" in loader.stats.paths["decode"]
    with pytest.warns(UserWarning, match="cache=True has no effect") as caught:
        list(optimize(Wrapper(TensorDataset(torch.ones(2), torch.ones(2))), "cpu", cache=True))
    assert len(caught) == 1
    with pytest.warns(UserWarning, match="threads=2 has no effect.* within the"), enable(threads=2):
        pass
    loader = loader_of(Pictures())
    with pytest.warns(UserWarning, match="nothing is decoded") as caught, enable(cache=True):
        list(loader), list(loader)
    assert len(caught) == 1


@pytest.mark.parametrize("function", [enable, lambda **options: optimize([], "cpu", **options)])
def test_bad_options(function):
    hook = dataloader._BaseDataLoaderIter.__next__
    for error, options in [
        (ValueError, {"threads": 0}),
        (TypeError, {"threads": 2.0}),
        (ValueError, {"skip_unreadable": -1}),
        (TypeError, {"skip_unreadable": True}),
        (TypeError, {"cache": 1}),
        (ValueError, {"cache_size": "much"}),
    ]:
        with pytest.raises(error, match=f"{next(iter(options))} must be"):
            function(**options)
    with pytest.raises(
        ValueError, match=r"fidelity must be 'exact', 'close' or 'draft', not 'fast'"
    ):
        function(fidelity="fast")
    with pytest.raises(TypeError, match="fidelty"):
        function(fidelty="exact")
    assert dataloader._BaseDataLoaderIter.__next__ is hook


def test_optimizing_again_applies_the_new_options_to_the_original(photos):
    source = photos()
    again = optimize(optimize(source, "cpu", fidelity="draft", dtype=torch.half), "cpu", cache=True)
    assert again.loader is source
    assert_equal(seeded_epoch(again), seeded_epoch(source))
    assert again.stats.cache.misses == COUNT


def test_threads_are_reported_copied_and_stopped(photos, monkeypatch):
    before = set(threading.enumerate())  # Those of an earlier test may end at any time.
    original = optimize(photos(), "cpu", threads=3, skip_unreadable=2)
    for loader in (original, copy.copy(original), pickle.loads(pickle.dumps(original))):
        with loader:
            list(loader)
            assert set(threading.enumerate()) - before
        assert set(threading.enumerate()) <= before
        assert loader.stats.paths["threads"].startswith("on: 3 in each loading process")
        assert loader._extension.arguments["skip_unreadable"] == 2
    monkeypatch.setattr(jobs, "cores_for_this_rank", lambda: 2)
    for workers, threads, state in [(0, None, "on: 2"), (2, None, "off: no"), (0, 1, "off: thr")]:
        loader = optimize(photos(workers), "cpu", threads=threads)
        list(loader)
        assert loader.stats.paths["threads"].startswith(state)


def test_loaders_made_for_each_step_share_a_summary_and_later_images_are_still_met():
    def sample(dataset, index):
        return dataset.transform(Image.new("RGB", (9, 9))) if dataset.length > 4 else index

    with enable() as scope:
        for length in (*[4] * 20, 20):
            list(loader_of(Pictures(sample=sample, length=length)))
    (summary,) = scope.summaries
    assert summary.attachment.has_images
