"""The rows of `optimize`, and how `bench` words its result."""

import itertools
import tempfile

import pytest
import torch
from PIL import Image
from torch import nn

from prefetch.cli import bench, datasets, display
from prefetch.cli.bench import report
from prefetch.cli.workload import Workload
from prefetch.vision import kernels
from prefetch.vision.cache import cache
from tests.cli import loaders
from tests.cli.test_bench import BENCH, LOADERS, SMALL, measured, statuses

CPU = f"{BENCH} --device cpu"


@pytest.fixture(autouse=True)
def cache_folder(monkeypatch):
    """Other tests and programs would share the temporary cache."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setattr(cache, "temporary_folder", lambda: folder)
        yield


def shown(document, capsys):
    display.show(bench.render(document))
    return capsys.readouterr().out


def test_the_default_on_the_cpu_feeds_photos_to_no_model(prefetch, monkeypatch, capsys):
    monkeypatch.setattr("prefetch.cli.sources.cores", lambda: 2)
    result = prefetch(f"{CPU} --batch-size 2")
    document, rows = result.document, result.named("rows")
    assert measured(result) == [*LOADERS, "cached"] and document["feeding"] is None
    assert [document["workload"][key] for key in ("model", "size", "workers")] == [None, 224, 2]
    for name in ("optimize", "cached"):
        assert all(
            rows[name]["paths"][p][:2] == "on" for p in ("decode", "resize", "normalization")
        )
    assert rows["optimize"]["cache"] is None and rows["cached"]["cache"]["hit_rate"] == 1
    assert shown(document, capsys).startswith("This machine feeds ")


@pytest.mark.parametrize("recipe", ["randaugment", "multi-crop"])
def test_a_recipe_feeds_a_model(prefetch, monkeypatch, capsys, recipe):
    model, sides = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()), set()
    model.register_forward_pre_hook(lambda _, inputs: sides.add(inputs[0].shape[::3]))
    monkeypatch.setattr("torchvision.models.get_model", lambda name: model)
    result = prefetch(f"{CPU} {SMALL} --workers 0 --model resnet18 --recipe {recipe}")
    assert measured(result) == [*LOADERS, "cached", "ceiling"]
    assert sides == ({(4, 32), (16, 13)} if recipe == "multi-crop" else {(2, 32)})
    assert [result.document["workload"][key] for key in ("recipe", "batch_size")] == [recipe, 2]
    assert f"{recipe} recipe" in shown(result.document, capsys)


@pytest.mark.parametrize("command", [CPU, "tune --device cpu --budget 1"])
def test_nothing_is_timed_before_the_kernels_are_ready(prefetch, monkeypatch, command):
    events = []

    def step(self, batch):
        events.append("step")
        raise KeyboardInterrupt

    monkeypatch.setattr(kernels, "wait", lambda: events.append("wait"))
    monkeypatch.setattr(Workload, "step", step)
    prefetch(f"{command} {SMALL} --workers 0")
    assert events == ["wait", "step"]


def test_the_default_on_a_gpu_feeds_and_then_trains(prefetch, sim, tiny_model, capsys, tmp_path):
    result = prefetch(f"{BENCH} {SMALL} --workers 0 --device sim --plot", tmp_path / "both.png")
    assert Image.open(tmp_path / "both.png").height > 1000
    feeding = result.document["feeding"]
    assert "ceiling" in measured(result) and result.document["workload"]["model"] == "resnet18"
    assert [row["name"] for row in feeding["rows"] if row["median"]] == list(bench.FEEDING_ROWS)
    assert feeding["workload"]["model"] is None
    output = shown(result.document, capsys)
    assert output.startswith("This machine feeds ") and "\nresnet18 trains on " in output


def test_an_interrupt_before_the_training_keeps_the_feeding(prefetch, sim, tiny_model, monkeypatch):
    def step(self, batch):
        if self.model:
            raise KeyboardInterrupt

    monkeypatch.setattr(Workload, "step", step)
    result = prefetch(f"{BENCH} {SMALL} --workers 0 --device sim")
    assert result.status == 130 and list(statuses(result)) == list(bench.FEEDING_ROWS)


@pytest.mark.parametrize(
    ("loader", "normalization"), [(loaders.photos, "on"), (loaders.photos_with_a_late_step, "off")]
)
def test_the_users_loader_is_told_what_applied(prefetch, capsys, loader, normalization):
    result = prefetch(f"{CPU} {loaders.option(loader)}")
    assert measured(result) == [*LOADERS, "cached"] and result.document["values_checked"]
    state = result.named("rows")["optimize"]["paths"]["normalization"]
    assert state.startswith(normalization) and ("tanh" in state) == (normalization == "off")
    output = shown(result.document, capsys)
    assert "\nread ahead " in output and "\nthreads " in output
    assert state in output and "of a sample" in output and "100% hits" in output


@pytest.mark.filterwarnings("error:cache=")
def test_a_loader_that_decodes_nothing_is_told_so(prefetch):
    cached = prefetch(f"{CPU} {loaders.option(loaders.images)}").named("rows")["cached"]
    assert cached["status"] == "unavailable" and "nothing is decoded" in cached["reason"]


def test_of_a_long_epoch_only_the_cached_start_is_timed(prefetch, monkeypatch, capsys):
    monkeypatch.setattr("prefetch.cli.bench.rows.FILL_SECONDS", 0)
    monkeypatch.setattr(bench, "ROWS", {name: bench.ROWS[name] for name in ("cached",)})
    read, step = itertools.count(), Workload.step
    monkeypatch.setattr(Workload, "step", lambda *arguments: (next(read), step(*arguments)))
    result = prefetch(f"{CPU} --seconds 1000 {loaders.option(loaders.a_long_epoch_of_photos)}")
    batches = result.named("rows")["cached"]["cache"]["batches"]
    assert batches == 10 and next(read) == 2 * batches  # the warm-up round, and the timed one


@pytest.mark.parametrize(
    "spoil",
    [
        lambda images, labels: (torch.cat([images[:1].flip(-1), images[1:]]), labels),
        lambda images, labels: (images + 1 / 255, labels),
        lambda images, labels: (images, labels + 1),
    ],
    ids=["one image flipped", "a little brighter", "other labels"],
)
def test_wrong_batches_from_optimize_fail_the_run(prefetch, monkeypatch, capsys, spoil):
    real = Workload.optimized
    monkeypatch.setattr(
        Workload,
        "optimized",
        lambda *args, **options: real(*args, **options, transform=lambda batch: spoil(*batch)),
    )
    result = prefetch(f"{CPU} {SMALL} --workers 0")
    assert result.status == 1
    assert statuses(result)["optimize"] == statuses(result)["cached"] == "wrong"
    assert shown(result.document, capsys).startswith("The row optimize gave wrong batches")


def test_the_headline():
    def row(name, *rates):
        return {"name": name, "status": "measured", "rates": rates, "median": rates[1]}

    rows = [
        row("plain", 590, 600, 610),
        row("optimize", 1250, 1260, 1300),
        row("cached", 1, 3600, 3700),
    ]
    assert report.headline({"rows": rows, "workload": {"model": None, "unit": "images"}}) == (
        "This machine feeds 600 images a second with the plain loader, "
        "1,260 with optimize (2.1x as fast) and 3,600 with its cache (no clear change)."
    )
    assert report.comparison(row("ours", 560, 564, 570), rows[0]) == "6% slower"
    assert report.comparison(row("ours", 680, 690, 700), rows[0]) == "15% faster"


@pytest.mark.usefixtures("little_data")
def test_generated_photos_are_encoded_like_imagenets():
    """Decoding time follows the pixels, the chroma layout and the bytes."""
    files = list(datasets.generated_jpegs().glob("*/*"))
    assert len(files) == datasets.JPEG_COUNT
    for file in files:
        with Image.open(file) as image:
            assert image.size == (500, 375) and {layer[1:3] for layer in image.layer} == {(1, 1)}
        assert 100_000 < file.stat().st_size < 115_000
