"""What `Normalize` refuses, what it warns of, and how it behaves as an object."""

import copy
import pickle
import warnings

import numpy as np
import pytest
import torch

from prefetch.normalize import Normalize
from tests.normalize.reference import MEAN, STD, assert_matches, expected, images


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"std": 0}, ValueError, "std must not be zero"),
        ({"std": [1, 0, 1]}, ValueError, "std must not be zero"),
        ({"mean": [0, float("nan")]}, ValueError, "mean must be finite"),
        ({"std": float("inf")}, ValueError, "std must be finite"),
        ({"mean": MEAN, "std": [1, 1]}, ValueError, "mean has 3 values and std has 2"),
        ({"mean": []}, TypeError, "mean must be a number or"),
        ({"mean": "5"}, TypeError, "mean must be a number or"),
        ({"mean": [[0.5, 0.5]]}, TypeError, "flat sequence"),
        ({"max_value": 0}, ValueError, "max_value must be one positive"),
        ({"max_value": [255]}, ValueError, "max_value must be one positive"),
        ({"mean": 0.5, "dtype": torch.uint8}, ValueError, "cannot hold normalized values"),
        ({"dtype": "float16"}, TypeError, "dtype must be a torch.dtype"),
        ({"channel_dim": 1.0}, TypeError, "channel_dim must be an int"),
        ({"channels_last": torch.contiguous_format}, TypeError, "True or False"),
    ],
)
def test_bad_options_fail_at_construction(options, error, message):
    with pytest.raises(error, match=message):
        Normalize(**options)


@pytest.mark.parametrize(
    ("normalize", "x", "error", "message"),
    [
        (Normalize(MEAN, STD), images(2, 1, 4, 4), ValueError, "for 3 channel"),
        (Normalize([0.5], [0.5]), images(2, 3, 4, 4), ValueError, "a single number for all"),
        (Normalize(MEAN, STD), images(2, 4, 4, 3), ValueError, "pass the right channel_dim"),
        (Normalize(MEAN, STD), images(4, 3), ValueError, "channel_dim=-3"),
        (Normalize(MEAN, STD), images(3, 3, 3, 3, 3), ValueError, "pass channel_dim"),
        (Normalize(123.675, 0.5), images(3, 4, 4), ValueError, "max_value=1"),
        (Normalize(0.5, 58.4), images(3, dtype=torch.uint16), ValueError, "divided by 65535"),
        (Normalize(0.5), images(3, dtype=torch.int64), ValueError, "pass max_value"),
        (Normalize(0.5), images(3, dtype=torch.bool), ValueError, "pass max_value"),
        (Normalize(std=1e-60), images(3), ValueError, "overflow torch.float32"),
        (Normalize(0.5), torch.ones(3, dtype=torch.complex64), TypeError, "view_as_real"),
        (Normalize(0.5), torch.eye(3).to_sparse(), TypeError, "to_dense"),
        (Normalize(0.5), np.ones(3), TypeError, "takes a tensor, got ndarray"),
    ],
)
def test_bad_input_names_the_fix(normalize, x, error, message):
    for _ in range(2):  # the first failure must not leave a cache entry that hides the second
        with pytest.raises(error, match=message):
            normalize(x)


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_statistics_of_any_sequence_type(kind):
    x = images(2, 3, 4, 4)
    assert_matches(Normalize(kind(MEAN), kind(STD))(x), expected(x))


@pytest.mark.parametrize("values", [[0.0, 255.0], [-2.1, 2.6], [-1.0, 1.0]])
def test_floats_far_outside_the_range_warn_once(values):
    normalize, x = Normalize(0.5, 0.5), torch.tensor(values)
    normalize.check_range(torch.empty(0))
    normalize.check_range(x.to("meta"))
    with pytest.warns(UserWarning, match="already normalized.*max_value=255") as caught:
        normalize(x)
        normalize.check_range(x)
    assert [warning.filename for warning in caught] == [__file__]


def test_no_warning_where_the_range_is_plausible_or_stated():
    wide = torch.tensor([0.0, 255.0])
    with warnings.catch_warnings(action="error"):
        normalize = Normalize(0.5, 0.5)
        normalize(torch.tensor([-0.2, 1.2]))
        assert normalize(wide).tolist() == [-1, 509]  # only the first batch is looked at
        assert Normalize(0.5, 0.5, max_value=255)(wide).tolist() == [-1, 1]
        assert Normalize(dtype=torch.float16)(wide).tolist() == [0, 255]


def test_is_identity():
    assert Normalize().is_identity
    assert Normalize(channel_dim=1).is_identity
    for options in ({"mean": 0}, {"max_value": 1}, {"dtype": torch.half}, {"channels_last": True}):
        assert not Normalize(**options).is_identity


def test_path_names_the_last_call():
    normalize, x = Normalize(MEAN, STD), images(2, 3, 4, 4)
    assert normalize.path is None
    for each, path in [
        (x, "NumPy (few pixels)"),
        (x / 255, "NumPy"),
        ((x / 255).mT, "torch operators (unusual strides)"),
        ((x / 255).half(), "torch operators (no kernel for torch.float16)"),
        (x.to("meta"), "torch operators (no kernel for meta)"),
        ((x / 255).requires_grad_(), "torch operators (the input requires grad)"),
    ]:
        normalize(each)
        assert normalize.path == path


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda n: pickle.loads(pickle.dumps(n))]
)
def test_a_copy_works_and_starts_afresh(device, clone):
    normalize = Normalize(MEAN, STD, dtype=torch.bfloat16, channels_last=True)
    x = images(2, 3, 4, 4).to(device)
    result = normalize(x)
    twin = clone(normalize)
    assert twin.path is None
    assert torch.equal(twin(x), result)
    assert b"Storage" not in pickle.dumps(normalize)


def test_repr_shows_the_options():
    assert repr(Normalize()) == "Normalize()"
    assert repr(Normalize([0.5, 0.25], 1, channel_dim=0, channels_last=True)) == (
        "Normalize(mean=(0.5, 0.25), std=1.0, channel_dim=0, dtype=torch.float32, "
        "channels_last=True)"
    )


@pytest.mark.parametrize("options", [{"mean": MEAN, "std": STD}, {"dtype": torch.float32}])
def test_a_subclass_keeps_its_class_and_metadata(options):
    from torchvision import tv_tensors

    x = tv_tensors.Image(images(2, 3, 4, 4))
    x.origin = {"file": "a.png"}
    result = Normalize(**options)(x)
    assert (type(result), result.origin) == (tv_tensors.Image, {"file": "a.png"})
    assert torch.equal(result, Normalize(**options)(images(2, 3, 4, 4)))
