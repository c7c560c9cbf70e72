"""The scripts in examples/, and training on real data."""

import csv
import pickle
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision import datasets, models

from examples import predict, train_classifier, train_detector, train_segmenter
from prefetch import PrefetchLoader
from tests.example_cases import SHORT_RUN, assert_same_training
from tests.ranks import Launch

STATISTICS = "ms per batch"  # from the loader's report


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(torch.hub, "download_url_to_file", refuse_download)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # more would spin against the tests that run beside these
    yield
    torch.set_num_threads(threads)


def refuse_download(url, *args, **options):
    raise OSError("the tests are offline")


def save_noise(path, seed=0):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(256, size=(40, 48, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path)


def predictions():
    with open("predictions.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_classifier_resumes_in_the_middle_of_an_epoch(capsys):
    """An epoch has six steps."""
    train_classifier.main([*SHORT_RUN, "--steps=7", "--checkpoint=whole.pt"])
    assert STATISTICS in capsys.readouterr().out
    for steps in (4, 3):
        train_classifier.main([*SHORT_RUN, f"--steps={steps}", "--checkpoint=resumed.pt"])
    assert "Resuming after step 4." in capsys.readouterr().out
    assert_same_training("resumed.pt", "whole.pt")


def test_classifier_resumes_with_the_crops_of_a_folder():
    for split in ("train", "val"):
        for seed in range(12):
            save_noise(f"data/{split}/{seed % 2}/{seed}.png", seed)
    arguments = ["--folder=data", "--batch-size=2", "--workers=1", "--size=32"]
    train_classifier.main([*arguments, "--steps=4", "--checkpoint=whole.pt"])
    for _ in range(2):
        train_classifier.main([*arguments, "--steps=2", "--checkpoint=resumed.pt"])
    assert_same_training("resumed.pt", "whole.pt")


def test_classifier_runs_and_resumes_under_torchrun(tmp_path):
    launch = Launch(["tests.example_cases"], tmp_path, [2], torchrun=True)
    launch.check("tests.example_cases", "resume", 2)
    assert launch.finish() == 0, launch.log()


def test_classifier_reads_cifar10(monkeypatch, capsys):
    cifar = datasets.CIFAR10
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    folder = Path(cifar.base_folder)
    folder.mkdir()
    batch = {"data": np.zeros((2, 3072), np.uint8), "labels": [0, 1], "label_names": ["a", "b"]}
    for name, _ in (*cifar.train_list, *cifar.test_list, (cifar.meta["filename"], None)):
        (folder / name).write_bytes(pickle.dumps(batch))
    train_classifier.main(["--cifar10=.", "--batch-size=4", "--steps=1", "--workers=0"])
    assert "validation accuracy 50.0%" in capsys.readouterr().out


def test_a_model_trained_on_a_folder_predicts():
    for split in ("train", "val"):
        for seed, name in enumerate(["007/a.png", "007/b.png", "=x/a.png", "=x/b.png"]):
            save_noise(f"data/{split}/{name}", seed)
    arguments = ["--folder=data", "--batch-size=4", "--steps=1", "--checkpoint=model.pt"]
    train_classifier.main([*arguments, "--size=32", "--workers=0"])
    with pytest.raises(SystemExit, match="of another model or dataset"):
        train_classifier.main([*arguments, "--size=48"])

    predict.main(["data/val", "--weights=model.pt", "--workers=0"])
    rows = predictions()
    assert len(rows) == 4
    assert all(row["label"] == ["'007", "'=x"][int(row["class"])] for row in rows)


def test_a_folder_trains_alike_from_the_cache(capsys):
    for split in ("train", "val"):
        for seed in range(4):
            save_noise(f"data/{split}/{seed % 2}/{seed}.jpg", seed)
    arguments = ["--folder=data", "--batch-size=4", "--epochs=2", "--size=32", "--workers=0"]
    train_classifier.main([*arguments, "--checkpoint=decoded.pt"])
    assert "on: uint8 to the device" in capsys.readouterr().out
    for hits in ("50% hits", "100% hits"):
        Path("cached.pt").unlink(missing_ok=True)
        train_classifier.main([*arguments, "--checkpoint=cached.pt", "--cache=kept"])
        assert hits in capsys.readouterr().out
        assert_same_training("cached.pt", "decoded.pt")
    with pytest.raises(SystemExit):
        train_classifier.main(["--cache"])
    assert "--cache needs --folder" in capsys.readouterr().err


@pytest.fixture
def finetune(monkeypatch, tmp_path):
    """The example, with a few small photos, no network and no downloads."""
    pytest.importorskip("timm")
    from examples import finetune

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    few = partial(finetune.generate_photos, count=6, size=(64, 48))
    monkeypatch.setattr(finetune, "generate_photos", few)
    return finetune


def test_finetuning_runs_offline_and_says_so(finetune, capsys):
    finetune.main(["--epochs=2", "--size=32", "--all-layers"])
    output = capsys.readouterr().out
    assert "Training from RANDOM weights" in output and "50% hits (6 of 12)" in output
    assert re.findall(r"Epoch (\d): \d+\.\d\d s", output) == ["0", "1"]


def test_finetuning_starts_from_downloaded_weights_and_trains_the_classifier(finetune, capsys):
    start = models.resnet18().state_dict()
    downloads = Path("hub", f"models--timm--{finetune.MODEL}")
    for folder in ("refs", "snapshots/0"):
        (downloads / folder).mkdir(parents=True)
    (downloads / "refs/main").write_text("0")
    torch.save(start, downloads / "snapshots/0/pytorch_model.bin")

    finetune.main(["--epochs=1", "--size=32", "--workers=0", "--no-cache", "--output=tuned.pt"])
    assert "RANDOM" not in capsys.readouterr().out
    tuned = torch.load("tuned.pt", map_location="cpu")
    assert tuned.pop("fc.weight").shape == (3, 512) and tuned.pop("fc.bias").any()
    assert all(tensor.equal(start[name]) for name, tensor in tuned.items())


def test_segmenter_learns(capsys):
    train_segmenter.main(["--workers=0", "--size=48", "--cache"])
    first, _, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert last < 0.8 * first


def test_segmenter_names_a_missing_mask(tmp_path, capsys):
    (train_segmenter.generate(tmp_path, 2, count=8) / "masks/3.png").unlink()
    with pytest.raises(SystemExit):
        train_segmenter.main(["--data", str(tmp_path)])
    assert "3.png is missing" in capsys.readouterr().err


def test_detector(capsys):
    train_detector.main(["--steps=2"])
    output = capsys.readouterr().out
    assert re.search(r"Loss \d+\.\d+ at the first step and \d+\.\d+ at the last", output)
    assert STATISTICS in output


def test_predict_stops_after_its_steps(capsys):
    predict.main(["--steps=2", "--batch-size=3"])
    assert [row["file"] for row in predictions()] == [f"./{index:03}.png" for index in range(6)]
    assert STATISTICS in capsys.readouterr().out


@pytest.fixture
def weights():
    """Random weights, where torchvision keeps those that it has downloaded."""
    named = models.SqueezeNet1_1_Weights.IMAGENET1K_V1
    cached = Path(torch.hub.get_dir(), "checkpoints", Path(named.url).name)
    cached.parent.mkdir(parents=True)
    torch.manual_seed(0)
    model = models.squeezenet1_1()
    nn.init.normal_(model.classifier[1].weight, std=0.05)  # so that images differ in their results
    torch.save(model.state_dict(), cached)
    return named


def test_predict_agrees_with_torchvision(weights):
    for seed in range(3):
        save_noise(f"photos/{seed}.png", seed)
    predict.main(["photos", f"--weights={weights}", "--batch-size=2"])
    model = models.squeezenet1_1(weights=weights).eval()
    for seed, row in zip(range(3), predictions(), strict=True):
        with Image.open(f"photos/{seed}.png") as image, torch.no_grad():
            probability, index = model(weights.transforms()(image)[None])[0].softmax(0).max(0)
        assert row["label"] == weights.meta["categories"][index]
        assert float(row["probability"]) == pytest.approx(float(probability), abs=1e-3)


def test_predict_follows_linked_subfolders_as_image_folder_does(weights):
    for name in ("photos/cats/a.png", "elsewhere/b.png", "elsewhere/deep/c.png"):
        save_noise(name)
    for link in ("photos/dogs", "photos/cats/more"):
        Path(link).symlink_to(Path("elsewhere").resolve())
    wanted = sorted(path.replace("photos", ".") for path, _ in datasets.ImageFolder("photos").imgs)
    Path("elsewhere/deep/loop").symlink_to(Path("photos").resolve())

    predict.main(["photos", f"--weights={weights}", "--workers=0"])
    assert [row["file"] for row in predictions() if row["label"]] == wanted
    assert len(wanted) == 5


def test_predict_keeps_file_names_as_text_and_reports_broken_files(weights, capsys):
    stems = ["=1+1", "+1", "-2", "@x", "\t=1", "1e5", "3-4", 'a,"b"', "a;=1", "a\n=1", "猫", "=d/0"]
    names = [f"{stem}.png" for stem in stems]
    for name in [*names, ".hidden/a.png"]:
        save_noise(f"photos/{name}")
    Path("photos/broken.jpg").write_text("not an image")
    Path("photos/notes.txt").write_text("not an image")

    predict.main(["photos", f"--weights={weights}", "--batch-size=5"])
    rows = {row["file"]: row for row in predictions()}
    broken = rows.pop("./broken.jpg")
    assert broken["error"] and not broken["label"]
    assert "broken.jpg" in capsys.readouterr().err
    assert set(rows) == {f"./{name}" for name in names}
    assert all(row["label"] and not row["error"] for row in rows.values())
    assert Path("predictions.csv").read_bytes().startswith(b'\xef\xbb\xbf"file"')


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["."], "Name the model with --weights"),
        (["missing"], "missing is not a folder"),
        (["--weights=ResNet50"], "no classifier's weights"),
        (["--weights=SqueezeNet1_1_Weights.DEFAULT"], "the tests are offline"),
        (["--steps=0"], "at least 1"),
    ],
)
def test_predict_names_what_is_wrong(arguments, message):
    with pytest.raises(SystemExit, match=message):
        predict.main(arguments)
    assert not Path("predictions.csv").exists()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_digits_train_as_in_the_plain_loop(device):
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    images = torch.tensor(digits.images, dtype=torch.uint8)[:, None]
    labels = torch.tensor(digits.target)
    is_held_out = torch.arange(len(labels)) % 5 == 0

    def plain(loader):
        for images, labels in loader:
            yield (images.to(device) / 16 - 0.25) / 0.5, labels.to(device)

    def prefetched(loader):
        # Powers of two: no rounding, so the losses can be equal to the last bit.
        return PrefetchLoader(loader, device, mean=0.25, std=0.5, max_value=16)

    def train(wrap):
        torch.manual_seed(0)
        layers = nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10)
        model = nn.Sequential(*layers).to(device)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        train_set = TensorDataset(images[~is_held_out], labels[~is_held_out])
        losses = []
        for _ in range(4):
            for inputs, targets in wrap(DataLoader(train_set, 64, shuffle=True, num_workers=2)):
                loss = nn.functional.cross_entropy(model(inputs), targets)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
        ((inputs, targets),) = wrap([(images[is_held_out], labels[is_held_out])])
        return losses, (model.eval()(inputs).argmax(1) == targets).float().mean().item()

    losses, accuracy = train(prefetched)
    assert accuracy > 0.9
    assert (losses, accuracy) == train(plain)
