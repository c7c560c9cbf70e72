"""`optimize`'s options, its figures, and what it leaves as it was."""

import gc
import pickle
import sys
import threading
import time
import types
import weakref
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset, default_collate
from torchvision import transforms as v1
from torchvision.transforms import v2

from prefetch import PrefetchLoader, normalize_on_device, optimize
from prefetch.vision import patching
from prefetch.vision.context import active
from prefetch.vision.floats.tensor import floats_of
from prefetch.vision.patching import Route
from prefetch.vision.session import Session
from tests.vision.datasets import (
    MEAN,
    STD,
    Pictures,
    assert_equal,
    loader_of,
    picture,
    pixels,
    seeded_epoch,
    usual,
)
from tests.vision.images.support import opencv
from tests.vision.pipelines import folder, training

ENDINGS = {
    "lazy": usual(),
    "erased": v1.Compose([usual(), v1.RandomErasing(1.0, value="random")]),
    "scaled": v1.ToTensor(),
    "computed": v1.Compose([usual(), torch.tanh]),
    "uint8": v1.PILToTensor(),
}


def two_views(dataset, index):
    image = picture(index, side=96)
    return dataset.transform(image), dataset.transform(image), index


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.float64},
        {"dtype": torch.bfloat16, "channels_last": True, "images": (0, 1)},
        {"channels_last": True, "images": 1},
        {"mean": MEAN, "std": STD, "max_value": 2},
        {"keep_on_cpu": 1},
        {"transform": lambda batch: batch[0] + batch[1]},
    ],
    ids=lambda options: " ".join(options),
)
def test_options_do_what_they_do_for_the_plain_wrap(ending, options, device):
    def form(loader):
        torch.manual_seed(0)
        batch = next(iter(loader))
        return [(t.dtype, t.device, t.stride()) for t in batch], [t.cpu().double() for t in batch]

    loader = loader_of(Pictures(ENDINGS[ending], two_views), batch_size=2)
    layout, values = form(optimize(loader, device, **options))
    expected_layout, expected = form(PrefetchLoader(loader, device, **options))
    assert layout == expected_layout
    assert_equal(values, expected)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("ending", ["lazy", "erased", "computed"])
def test_statistics_on_top_of_the_transforms_own_are_an_error(ending, workers):
    loader = loader_of(Pictures(ENDINGS[ending]), num_workers=workers)
    with pytest.raises(ValueError, match="has already normalized"):
        list(optimize(loader, "cpu", mean=MEAN, std=STD))


@pytest.mark.parametrize("last", [nn.Identity(), torch.sqrt])
def test_statistics_apply_to_a_transform_without_its_own(last):
    loader = loader_of(Pictures(v1.Compose([v1.ToTensor(), last])))
    batches = seeded_epoch(optimize(loader, "cpu", mean=MEAN, std=STD))
    assert_equal(batches, seeded_epoch(PrefetchLoader(loader, "cpu", mean=MEAN, std=STD)))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_seeded_run_ends_in_the_same_weights(photo_root, workers):
    def train(wrap):
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 4, 5, stride=5), nn.ReLU(), nn.Flatten(), nn.Linear(256, 2)
        model = nn.Sequential(*layers)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        steps = [v1.ColorJitter(0.4, 0.4, 0.4, 0.1), training(v1.RandomErasing())]
        dataset = folder(photo_root, v1.Compose(steps))
        loader = wrap(loader_of(dataset, shuffle=True, num_workers=workers))
        for _ in range(3):
            for images, labels in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(images), labels).backward()
                optimizer.step()
        return model.state_dict()

    assert_equal(train(partial(optimize, device="cpu")), train(lambda loader: loader))


@pytest.mark.parametrize("options", [{"shared_buffers": False}, {"shared_buffers": True}])
@pytest.mark.parametrize("ending", ["lazy", "erased"])
def test_both_ways_from_the_workers(ending, options, device, arrivals):
    dataset = Pictures(ENDINGS[ending], two_views)
    loader = loader_of(dataset, num_workers=1, pin_memory=device.type == "cuda")
    assert_equal(seeded_epoch(optimize(loader, device, **options)), seeded_epoch(loader))
    assert len(arrivals) == 4


class Opaque:
    def __init__(self, samples):
        self.held = {"images": [default_collate(samples)[0]]}


@dataclass
class Fields:
    images: torch.Tensor


class Mover(Opaque):
    def __init__(self, samples):
        self.images = default_collate(samples)[0]

    def to(self, device):
        assert self.images.dtype == torch.float32
        self.images = self.images.to(device)
        return self


def as_fields(samples):
    return Fields(default_collate(samples)[0])


def beside_an_object(samples):
    batch = Opaque(samples)
    return batch.held["images"][0], batch


def as_tensordict(samples):
    from tensordict import TensorDict

    return TensorDict({"images": default_collate(samples)[0]}, batch_size=len(samples))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("ending", ["lazy", "erased"])
@pytest.mark.parametrize(
    ("collate", "images_of"),
    [
        (Opaque, lambda batch: batch.held["images"][0]),
        (Mover, lambda batch: batch.images),
        (as_fields, lambda batch: batch.images),
        (as_tensordict, lambda batch: batch["images"]),
        (beside_an_object, lambda batch: [batch[0], batch[1].held["images"][0]]),
        (list, lambda batch: batch[2][0]),
    ],
)
def test_the_loop_gets_plain_tensors(collate, images_of, ending, workers):
    def first(loader):
        torch.manual_seed(0)
        return images_of(next(iter(loader)))

    loader = loader_of(Pictures(ENDINGS[ending]), collate_fn=collate, num_workers=workers)
    images = first(optimize(loader, "cpu"))
    assert set(map(type, images if type(images) is list else [images])) == {torch.Tensor}
    assert_equal(images, first(loader))


@pytest.mark.parametrize("batch_size", [4, None])
def test_a_dataset_that_keeps_its_images(batch_size):
    def sample(dataset, index):
        return dataset.kept.setdefault(index, dataset.transform(picture(index))), index

    dataset = Pictures(sample=sample)
    dataset.kept = {}
    ours = optimize(loader_of(dataset, batch_size=batch_size), "cpu")
    expected = seeded_epoch(loader_of(Pictures(), batch_size=batch_size))
    for loader in (ours, ours, ours.loader):
        assert_equal([batch[0] + 0 for batch in seeded_epoch(loader)], [b[0] for b in expected])


@pytest.mark.parametrize("workers", [0, 1])
def test_what_the_dataset_keeps_is_real_after_its_batch(workers):
    def sample(dataset, index):
        is_real = [floats_of(image) is None for image in dataset.kept]
        dataset.kept.append(dataset.transform(picture(index)))
        return dataset.kept[-1], sum(is_real)

    dataset = Pictures(sample=sample)
    dataset.kept = []
    batches = list(optimize(loader_of(dataset, num_workers=workers), "cpu"))
    assert [real.tolist() for _, real in batches] == [[0] * 4, [4] * 4]


def test_a_streams_buffer_stays_lazy(arrivals):
    class Buffered(IterableDataset):
        def __iter__(self):
            yield from [usual()(picture(index)) for index in range(8)]

    loader = loader_of(Buffered())
    assert_equal(seeded_epoch(optimize(loader, "cpu")), seeded_epoch(loader))
    assert len(arrivals) == 2


def test_the_loader_stays_as_it_was(photo_root):
    loader = loader_of(folder(photo_root, training()))
    before = dict(vars(loader)), dict(vars(loader.dataset))
    during = [(vars(loader), vars(loader.dataset)) == before for _ in optimize(loader, "cpu")]
    assert during == [True, True]


def test_other_threads_are_not_routed_during_a_read():
    kinds = []

    def sample(dataset, index):
        thread = threading.Thread(target=lambda: kinds.append(floats_of(usual()(picture(0)))))
        thread.start(), thread.join()
        return dataset.transform(picture(index))

    ours = optimize(loader_of(Pictures(sample=sample)), "cpu")
    list(ours)
    assert set(kinds) == {None} and ours.stats.paths["normalization"].startswith("on")


def test_routes_come_off_after_an_error_and_spare_a_later_patch(monkeypatch):
    module = types.SimpleNamespace(first=len, second=len)
    monkeypatch.setitem(sys.modules, "library", module)
    rows = [Route("library", name, lambda original, x: -original(x)) for name in vars(module)]
    rows += [Route("library", "gone", print), Route("not imported", "first", print)]
    with pytest.raises(KeyError), patching.patched(rows, Session()):
        assert module.first("abc") == -3
        module.second = theirs = partial(module.second)
        raise KeyError
    assert module.first is len and module.second is theirs and theirs("abc") == 3


class Slow:
    def __call__(self, image):
        time.sleep(0.02)
        return image


@pytest.mark.parametrize("workers", [0, 1])
def test_sample_times_name_each_step_once(photo_root, workers):
    dataset = folder(photo_root, v1.Compose([v1.Compose([Slow()]), training()]))
    ours = optimize(loader_of(dataset, num_workers=workers), "cpu")
    list(ours)
    times = ours.stats.sample_times
    assert {"dataset", "decoding", "RandomResizedCrop", "ToTensor", "collation"} < set(times)
    assert times["Slow"] >= 0.02 > times.get("Compose", 0)


class OwnCompose:
    def __init__(self, steps):
        self.steps = steps

    def __call__(self, image):
        for step in self.steps:
            image = step(image)
        return image


@pytest.mark.parametrize("library", [v1, v2])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda library, step: library.RandomApply([step], 1),
        lambda library, step: library.RandomChoice([step]),
        lambda library, step: nn.Sequential(step),
        lambda library, step: OwnCompose([step]),
    ],
)
def test_sample_times_name_the_step_inside_a_container(library, wrap):
    inner = library.Compose([library.RandomApply([Slow()], 1)])
    transform = OwnCompose([wrap(library, library.ColorJitter(0.4)), inner, v1.ToTensor()])
    calls = v1.ColorJitter.__call__, v2.ColorJitter.__call__, Slow.__call__
    ours = optimize(loader_of(Pictures(transform, length=1)), "cpu")
    list(ours)
    assert {"ColorJitter", "Slow", "ToTensor"} < set(ours.stats.sample_times)
    assert calls == (v1.ColorJitter.__call__, v2.ColorJitter.__call__, Slow.__call__)


@pytest.mark.parametrize("workers", [0, 1])
def test_sample_times_are_those_of_the_last_epoch(photo_root, workers):
    dataset = folder(photo_root, training())
    loader = loader_of(dataset, num_workers=workers, persistent_workers=bool(workers))
    with optimize(loader, "cpu", cache=True) as ours:
        for is_first in (True, False):
            list(ours)
            assert ("decoding" in ours.stats.sample_times) == is_first


def test_paths_give_the_share_and_the_obstacle():
    def sample(dataset, index):
        image = dataset.transform(picture(index))
        return image.roll(1) if index > 11 else image

    ours = optimize(loader_of(Pictures(sample=sample, length=16), num_workers=1), "cpu")
    assert ours.stats.paths["decode"] == "off: not started"
    list(ours)
    paths = ours.stats.paths
    assert "for 75% of the images" in paths["normalization"] and "`roll`" in paths["normalization"]
    assert paths["cache"] == "off: cache=True is not given" and ours.stats.cache is None


def test_the_cache_reports_through_the_workers_and_goes_with_the_loader(photo_root, tmp_path):
    source = loader_of(folder(photo_root, training()), num_workers=1)
    ours = optimize(source, "cpu", cache=tmp_path)
    list(ours), list(ours)
    assert (ours.stats.cache.hits, ours.stats.cache.misses) == (8, 8)
    cache = weakref.ref(ours._extension.cache)
    gc.disable()
    try:
        del ours
        assert cache() is None
    finally:
        gc.enable()


def test_erased_frames_of_a_clip(device, arrivals):
    def clip(dataset, index):
        return torch.stack([dataset.transform(picture(index + frame)) for frame in range(2)])

    loader = loader_of(Pictures(ENDINGS["erased"], clip))
    assert_equal(seeded_epoch(optimize(loader, device)), seeded_epoch(loader))
    assert len(arrivals) == 2


def _spin(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        sum(range(2000))


def _slow_sample(dataset, index):
    time.sleep(0.004)
    _spin(0.002)
    return dataset.transform(picture(index))


@pytest.mark.parametrize("workers", [0, 1])
def test_stats_name_the_costliest_functions_in_the_dataset(workers):
    ours = optimize(loader_of(Pictures(sample=_slow_sample, length=16), num_workers=workers), "cpu")
    list(ours)
    functions = ours.stats.costliest_functions
    assert len(functions) == 3 and sys.getprofile() is None
    assert set(list(functions)[:2]) == {
        "sleep in _slow_sample (test_optimize.py)",
        "sum in _spin (test_optimize.py)",
    }
    assert "in the dataset  " in str(ours.stats)
    assert pickle.loads(pickle.dumps(ours.stats)).costliest_functions == functions


def test_a_profiler_of_the_users_is_left_in_place():
    ours = optimize(loader_of(Pictures(sample=_slow_sample, length=12)), "cpu")
    sys.setprofile(own := lambda *_: None)
    try:
        list(ours)
        assert sys.getprofile() is own and not ours.stats.costliest_functions
    finally:
        sys.setprofile(None)


def test_a_path_is_on_only_for_the_images_that_took_it(photo_root):
    def sample(dataset, index):
        return dataset.transform(picture(index)) if index < 8 else torch.zeros(3, 8, 8)

    ours = optimize(loader_of(Pictures(sample=sample, length=16)), "cpu", threads=4)
    list(ours)
    assert "for 50% of the images" in ours.stats.paths["normalization"]
    assert ours.stats.paths["threads"].startswith("off")
    full = optimize(loader_of(folder(photo_root, training())), "cpu", cache=True, cache_size=1)
    list(full), list(full)
    assert full.stats.paths["cache"] == "off: it is full"


@pytest.mark.parametrize(("side", "steps_aside"), [(8, True), (200, False)])
def test_tiny_batches_load_unpatched_until_one_has_something_to_gain(side, steps_aside, device):
    def sample(dataset, index):
        image = pixels(index, side)[..., 0] if index < 4 * 100 else picture(index)
        tensor = v1.ToTensor()(image)
        were_lazy[index // 4] = floats_of(tensor) is not None
        return tensor

    were_lazy, source = {}, loader_of(Pictures(sample=sample, length=4 * 130))
    expected, batches = seeded_epoch(source), iter(loader := optimize(source, device))
    assert_equal([next(batches).cpu() for _ in range(50)], expected[:50])
    assert loader.stats.paths["normalization"].startswith("off: batches this") == steps_aside
    assert_equal([batch.cpu() for batch in batches], expected[50:])
    assert [were_lazy[number] for number in (0, 50, 129)] == [True, not steps_aside, True]


def under_timm(source, device):
    from timm.data.loader import PrefetchLoader as TimmLoader

    return optimize(TimmLoader(source, [0.5], [0.5], channels=1, device=torch.device(device)))


@pytest.mark.parametrize(
    ("wrap", "reads_a_file"),
    [
        (normalize_on_device, False),
        (partial(optimize, skip_unreadable=1), False),
        (under_timm, False),
        (optimize, True),
    ],
)
def test_tiny_batches_stay_patched_where_more_depends_on_that(wrap, reads_a_file, tmp_path):
    def sample(dataset, index):
        were_patched.append(active.session is not None)
        gray = opencv().imread(path, 0) if reads_a_file else pixels(index)[..., 0]
        return v1.ToTensor()(gray), index

    were_patched, path = [], str(tmp_path / "tiny.bmp")
    opencv().imwrite(path, pixels(0))
    assert len(list(wrap(loader_of(Pictures(sample=sample, length=4 * 20)), "cpu"))) == 20
    assert were_patched[-1]
