import copy
import pickle

import pytest
import torch
import torchvision
from PIL import Image
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler
from torchvision.transforms import v2

from prefetch import PrefetchLoader
from tests.support import Numbered, assert_same, labels_of, numbered_loader

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def test_a_folder_of_jpegs_feeds_a_torchvision_model(tmp_path, device):
    for number in range(6):
        (folder := tmp_path / f"class{number % 2}").mkdir(exist_ok=True)
        Image.effect_noise((64, 64), 30 + number).convert("RGB").save(folder / f"{number}.jpg")

    def source(*steps):
        dataset = torchvision.datasets.ImageFolder(tmp_path, v2.Compose([v2.PILToTensor(), *steps]))
        return DataLoader(dataset, batch_size=3, num_workers=1)

    plain = source(v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD))
    model = torchvision.models.resnet18(num_classes=2).eval().requires_grad_(False).to(device)
    wrapped = PrefetchLoader(source(), device, mean=MEAN, std=STD)
    for (images, labels), (expected, expected_labels) in zip(wrapped, plain, strict=True):
        torch.testing.assert_close(images.cpu(), expected)
        assert_same(labels, expected_labels, device)
        scores = model(images).cpu(), model(expected.to(device)).cpu()
        torch.testing.assert_close(*scores, atol=1e-2, rtol=1e-2)


def test_floats_out_of_range_are_noticed_on_the_host(device):
    loader = PrefetchLoader([torch.full((1, 3, 2, 2), 200.0)] * 3, device, mean=MEAN, std=STD)
    with pytest.warns(UserWarning, match="max_value") as warnings:
        list(loader)
    assert len(warnings) == 1


def test_reads_and_writes_reach_the_wrapped_loader():
    source = numbered_loader()
    loader = PrefetchLoader(source, "cpu")
    assert loader.loader is source and not isinstance(loader, DataLoader)
    assert len(loader) == len(iter(loader)) == 6 and loader.batch_size == 4
    for name in ("dataset", "sampler", "batch_sampler"):
        assert getattr(loader, name) is getattr(source, name)
    loader.collate_fn = len
    assert source.collate_fn is len and list(loader) == [4] * 6
    with pytest.raises(AttributeError, match="no_such_thing"):
        _ = loader.no_such_thing


@pytest.mark.parametrize("name", ["device", "loader", "stats", "mean", "depth", "transform"])
def test_the_wrappers_own_settings_are_fixed(name):
    with pytest.raises(AttributeError, match=f"{name} is fixed"):
        setattr(PrefetchLoader(numbered_loader(), "cpu"), name, None)


class Stream(IterableDataset):
    def __iter__(self):
        yield 1


@pytest.mark.parametrize("source", [Stream(), DataLoader(Stream(), batch_size=None)])
def test_an_unsized_source_has_no_length_but_is_true(source):
    loader = PrefetchLoader(source, "cpu")
    with pytest.raises(TypeError):
        len(loader)
    assert loader and iter(loader) and list(loader) == [1]
    assert not PrefetchLoader([], "cpu")


@pytest.mark.parametrize("persistent", [False, True])
def test_the_users_loader_changes_only_as_by_its_own_epoch(persistent):
    def changes(wrap):
        before = dict(vars(source := numbered_loader(num_workers=1, persistent_workers=persistent)))
        list(wrap(source))
        return [name for name, value in vars(source).items() if before.get(name) is not value]

    assert changes(lambda source: PrefetchLoader(source, "cpu")) == changes(iter)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copies_work_and_leave_the_original_alone(clone):
    loader = PrefetchLoader(numbered_loader(8), "cpu", max_value=1, background=True)
    batches = iter(loader)
    next(batches)
    assert_same(list(clone(loader))[1:], list(batches))
    assert labels_of(loader) == labels_of(numbered_loader(8))


def test_set_epoch_reaches_all_that_have_it():
    told = []

    def listening(cls):
        return type(cls.__name__, (cls,), {"set_epoch": lambda self, n: told.append((cls, n))})

    dataset, sampler = listening(Numbered)(), listening(SequentialSampler)(range(4))
    batch_sampler = listening(BatchSampler)(sampler, 2, False)
    PrefetchLoader(listening(DataLoader)(dataset, batch_sampler=batch_sampler), "cpu").set_epoch(3)
    assert told == [(cls, 3) for cls in (BatchSampler, SequentialSampler, Numbered, DataLoader)]
    told.clear()
    PrefetchLoader(DataLoader(Numbered(), sampler=sampler), "cpu").set_epoch(4)
    assert told == [(SequentialSampler, 4)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loader": 5}, "loader must be a DataLoader"),
        ({"loader": {"image": 1}}, "use to_device"),
        ({"device": "gpu"}, "device='gpu' is not a device"),
        ({"device": "cuda:99"}, "device='cuda:99' is not available"),
        ({"device": "meta"}, "device='meta' is not available"),
        ({"depth": -1}, "depth=-1 is negative"),
        ({"depth": 1.5}, "depth must be a whole number"),
        ({"depth": 0, "background": True}, "depth=0 forbids"),
        ({"background": "yes"}, "background must be True, False or None"),
        ({"transform": "flip"}, "transform must be a function"),
        ({"std": 0}, "std"),
        ({"keep_on_cpu": 1.5}, "keep_on_cpu= takes field names"),
        ({"shared_buffers": True}, "cannot apply: they need a DataLoader, not a list"),
        ({"loader": numbered_loader(), "shared_buffers": True}, "num_workers above 0"),
    ],
)
def test_bad_options_are_refused_at_construction(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PrefetchLoader(**{"loader": [], "device": "cpu", **options})


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
@pytest.mark.parametrize("device", ["cuda", 0])
def test_missing_cuda_is_never_replaced_in_silence(device):
    with pytest.raises(ValueError, match="torch finds no cuda device"):
        PrefetchLoader([], device)
