"""Pickles and states that earlier versions wrote still load. See cases.py."""

import copy
import io
import os
import pickle
import zipfile
from pathlib import Path

import pytest
import torch

import prefetch
from tests.releases import cases
from tests.support import assert_same, run_python

HERE = Path(__file__).parent
FIDELITIES = {"exact": "exact", "close": "close", "draft": "draft", "strict": "exact"}
CLONES = [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    monkeypatch.setattr("prefetch.vision.cache.cache.temporary_folder", lambda: str(tmp_path))


@pytest.fixture(params=["607bfb9", "format_2", "0cd72e8"])
def release(request):
    return request.param


@pytest.fixture
def load(release, tmp_path):
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, path):
            return str(tmp_path / path)

    def load(name):
        with zipfile.ZipFile(HERE / f"{release}.zip") as archive:
            return Unpickler(archive.open(f"pickles/{name}")).load()

    return load


def options_of(loader):
    return loader.__getstate__()["_prefetch_arguments"]["options"]


def assert_alike(loader, name, folder):
    """It gives the batches of a loader that is made now, and has the same options."""
    new = cases.LOADERS[name](folder)
    for got, expected in zip(loader, new, strict=True):
        assert_same(got, expected)
        assert got[0].stride() == expected[0].stride()
    assert type(loader) is type(new) and vars(loader).keys() == vars(new).keys()
    assert (loader.depth, loader.seed, loader.device) == (3, new.seed, new.device)
    assert loader.stats.paths.keys() == new.stats.paths.keys()
    assert getattr(loader.stats.cache, "budget", None) == getattr(new.stats.cache, "budget", None)
    assert name != "subclass" or loader.name == "mine"


@pytest.mark.parametrize("use", ["unused", "used"])
@pytest.mark.parametrize("name", cases.LOADERS)
def test_a_loader(load, release, name, use, tmp_path):
    loader = load(f"{name} {use}")
    assert (tmp_path / "kept").is_dir() == (name == "kept")
    if name not in ("wrapped", "subclass"):
        default = "close" if release == "607bfb9" else "exact"
        assert options_of(loader).get("fidelity", "exact") == FIDELITIES.get(name, default)
    assert_alike(loader, name, tmp_path / "kept")


@pytest.mark.parametrize("release", ["0cd72e8"])
def test_the_options_that_came_with_0cd72e8(load, tmp_path):
    assert options_of(load("threads")).items() >= {"threads": 3, "skip_unreadable": 4}.items()
    assert_alike(load("size without a cache"), "default", tmp_path)


@pytest.mark.parametrize("name", cases.LOADERS)
def test_statistics(load, name):
    for stats in (load(f"{name} stats"), CLONES[2](load(f"{name} stats"))):
        assert isinstance(stats, prefetch.Stats) and "3 batches" in str(stats)
        assert (stats.epoch, stats.batches, stats.as_dict()["total_batches"]) == (0, 3, 3)
        assert ("decode" in stats.paths) == (name not in ("wrapped", "subclass", "strict"))
        budget = {"temporary": 3_000_000, "kept": 2_000_000}.get(name)
        assert (stats.cache and stats.cache.budget) == budget


def test_figures(load):
    assert load("figures").batches == load("ranks").ranks[0].batches == 3
    assert load("cache figures").budget == 2_000_000 and load("timer").seconds > 0


def test_normalize(load):
    pixels = torch.arange(48, dtype=torch.uint8).view(4, 3, 2, 2)
    new = prefetch.Normalize((0.5, 0.4, 0.3), 0.25, dtype=torch.half, channels_last=True)
    assert_same(load("normalize")(pixels), new(pixels))


@pytest.mark.parametrize("name", ["flip", "crop", "erase"])
def test_augmentation(load, name):
    images = torch.rand(2, 3, 16, 16)
    assert not torch.equal(load(name)(images), images)


def test_a_state(load):
    state, expected = load("state")
    (loader := cases.shuffled()).load_state_dict(state)
    assert [labels.tolist() for _, labels in [*loader, *loader]] == expected


@pytest.mark.skipif(not hasattr(os, "fork"), reason="a fresh process for each would be slow")
def test_each_loads_first_in_a_process_that_has_not_imported_the_package():
    code = """
import os, pickle, sys, torch, torchvision, zipfile
names = ["default used", "exact stats", "temporary stats", "cache figures", "normalize"]
pickles = [zipfile.ZipFile(path).read(f"pickles/{name}") for path in sys.argv[1:] for name in names]
pickles.append(pickle.load(open("tests/releases/e3398d8.pkl", "rb"))["stats"])
for pickled in pickles:
    if not os.fork():
        assert "prefetch" not in sys.modules
        value = pickle.loads(pickled)
        print(type(value).__name__.removeprefix("_Saved"), bool(str(value)), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0
"""
    output = run_python(code, str(HERE / "607bfb9.zip"), str(HERE / "0cd72e8.zip"))
    kinds = ["PrefetchLoader", "Stats", "Stats", "CacheFigures", "Normalize"]
    assert output.splitlines() == [f"{kind} True" for kind in [*kinds, *kinds, "Stats"]]


@pytest.mark.parametrize("name", cases.LOADERS)
def test_a_new_pickle_names_no_internal_class(name, tmp_path):
    named = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    list(loader := cases.LOADERS[name](tmp_path))
    _, stats = Unpickler(io.BytesIO(pickle.dumps((loader, loader.stats)))).load()
    stable = {"prefetch.loader.PrefetchLoader", "prefetch.stats.summary.restore_stats"}
    assert {name for name in named if name.startswith("prefetch")} <= stable
    for figure in ("current", "total", "paths", "sample_times", "cache"):
        assert getattr(stats, figure) == getattr(loader.stats, figure)
    assert repr(stats) == str(loader.stats)


@pytest.mark.parametrize("clone", CLONES, ids=["copy", "deepcopy", "pickle"])
@pytest.mark.parametrize("name", ["subclass", "kept", "strict"])
def test_a_copy_is_alike_in_another_working_directory(name, clone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loader = cases.LOADERS[name]("kept")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere)
    assert_alike(clone(loader), name, tmp_path / "kept")
    assert not any(elsewhere.iterdir()) and loader.stats.batches == 0


def test_a_pickle_of_a_newer_version_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("prefetch.loader._PICKLE_FORMAT", 3)
        pickled = pickle.dumps(prefetch.PrefetchLoader([], "cpu"))
    with pytest.raises(ValueError, match="newer version"):
        pickle.loads(pickled)
