"""The classifier example under torchrun, for `tests.ranks`."""

import runpy
import sys
from unittest import mock

import torch

from examples import train_classifier
from prefetch.distributed import all_gather_object

SHORT_RUN = ["--epochs=2", "--workers=1", "--dtype=float32"]


def assert_same_training(checkpoint, reference):
    got, expected = torch.load(checkpoint), torch.load(reference)
    assert got["step"] == expected["step"]
    torch.testing.assert_close(got["model"], expected["model"], rtol=0, atol=0)


def case_resume(folder):
    """An epoch has three steps on each of two ranks."""
    whole, resumed = folder / "whole.pt", folder / "resumed.pt"
    train_classifier.main([*SHORT_RUN, "--steps=4", f"--checkpoint={whole}"])
    seeds = all_gather_object(torch.initial_seed())
    arguments = [*SHORT_RUN, "--steps=2", f"--checkpoint={resumed}"]
    train_classifier.main(arguments)
    with mock.patch.object(sys, "argv", ["train_classifier.py", *arguments]):
        runpy.run_path(train_classifier.__file__, run_name="__main__")

    assert len(set(seeds)) == 2
    assert {"rank_0", "rank_1"} <= set(torch.load(resumed)["loader"])
    assert_same_training(resumed, whole)
