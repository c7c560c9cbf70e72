"""Every path against a float64 reference."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from prefetch.normalize import Normalize
from tests.normalize.reference import (
    MEAN,
    STD,
    assert_matches,
    expected,
    images,
    memory_format,
    statistics,
)

FLOATS = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
LAYOUT_PAIRS = list(itertools.product([False, True], repeat=2))


@pytest.mark.parametrize(("last_in", "last_out"), LAYOUT_PAIRS)
def test_every_type_and_layout(device, last_in, last_out):
    for source, target in itertools.product([torch.uint8, torch.uint16, *FLOATS], FLOATS):
        original = images(2, 3, 20, 23, dtype=source, channels_last=last_in)
        x = original.to(device, copy=True)
        result = Normalize(MEAN, STD, dtype=target, channels_last=last_out)(x)
        assert (result.dtype, result.device) == (target, x.device)
        assert result.is_contiguous(memory_format=memory_format(last_out))
        assert_matches(result, expected(original))
        assert torch.equal(x.cpu(), original)


@pytest.mark.parametrize("channels", [1, 4, 13, 40])
def test_any_number_of_channels(device, channels):
    mean, std = statistics(channels)
    for last_in, last_out in LAYOUT_PAIRS:
        x = images(2, channels, 9, 16, channels_last=last_in)
        for given_mean, given_std in [(mean, std), (0.5, std), (0.5, 0.25)]:
            result = Normalize(given_mean, given_std, channels_last=last_out)(x.to(device))
            assert result.is_contiguous(memory_format=memory_format(last_out))
            assert_matches(result, expected(x, given_mean, given_std))


@pytest.mark.parametrize(
    ("dtype", "top"), [(torch.uint8, 255), (torch.uint16, 65535), (torch.float32, 1)]
)
def test_the_ends_of_the_range_are_exact(device, dtype, top):
    x = torch.tensor([0, top], dtype=dtype).to(device)
    assert Normalize(0.5, 0.5)(x).tolist() == [-1, 1]
    assert Normalize(max_value=top)(x).tolist() == [0, 1]


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64, torch.bool])
def test_other_integers_with_their_range(device, dtype):
    x = images(2, 3, 4, 5, dtype=dtype)
    assert_matches(Normalize(MEAN, STD, max_value=100)(x.to(device)), expected(x, max_value=100))


def test_statistics_in_the_units_of_the_data(device):
    x = images(2, 3, 4, 5)
    mean, std = ([255 * value for value in each] for each in (MEAN, STD))
    assert_matches(Normalize(mean, std, max_value=1)(x.to(device)), expected(x))


def test_mean_or_std_alone(device):
    x = images(2, 3, 4, 5)
    assert_matches(Normalize(mean=MEAN)(x.to(device)), expected(x, MEAN, 1))
    assert_matches(Normalize(std=STD)(x.to(device)), expected(x, 0, STD))


@pytest.mark.parametrize(
    ("shape", "channel_dim"),
    [
        ((3, 5, 6), None),
        ((3,), 0),
        ((7, 3), -1),
        ((7, 3, 5), 1),
        ((2, 5, 6, 3), -1),
        ((2, 3, 1, 1), None),
        ((2, 3, 4, 5, 6), 1),
        ((2, 4, 3, 5, 6), 2),
    ],
)
@pytest.mark.parametrize("channels_last", [False, True])
def test_other_ranks(device, shape, channel_dim, channels_last):
    x = images(*shape)
    normalize = Normalize(MEAN, STD, channel_dim=channel_dim, channels_last=channels_last)
    result = normalize(x.to(device))
    assert_matches(result, expected(x, channel_dim=-3 if channel_dim is None else channel_dim))
    assert (result.movedim(1, -1) if channels_last and x.ndim > 3 else result).is_contiguous()


@pytest.mark.parametrize("shape", [(), (5,), (2, 2, 2, 2, 2)])
def test_one_number_needs_no_channels(device, shape):
    x = images(*shape, dtype=torch.float16)
    assert_matches(Normalize(0.4, 0.3)(x.to(device)), expected(x, 0.4, 0.3))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[1:],
        lambda x: x[..., ::2],
        lambda x: x.mT,
        lambda x: x[:1].expand(4, -1, -1, -1),
        lambda x: x.transpose(0, 1),
    ],
    ids=["offset", "stepped", "transposed", "expanded", "channels first"],
)
def test_views(device, view):
    x = images(3, 3, 5, 7)
    result = Normalize(MEAN, STD)(view(x.to(device)))
    assert result.is_contiguous()
    assert_matches(result, expected(view(x)))


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.data())
def test_any_shape_and_order_in_memory(shape, data):
    order = data.draw(st.permutations(range(len(shape))))
    x = images(*shape).permute(order)[..., :: data.draw(st.integers(1, 2))]
    dim = data.draw(st.integers(-x.ndim, x.ndim - 1))
    mean, std = data.draw(st.sampled_from([statistics(x.shape[dim]), (0.4, 0.3)]))
    dtype, channels_last = data.draw(st.sampled_from(FLOATS)), data.draw(st.booleans())
    result = Normalize(mean, std, channel_dim=dim, dtype=dtype, channels_last=channels_last)(x)
    assert_matches(result, expected(x, mean, std, channel_dim=dim))
    assert (result.movedim(1, -1) if channels_last and x.ndim > 3 else result).is_contiguous()


@pytest.mark.filterwarnings("error")
def test_a_non_finite_value_stays_in_its_place(device):
    x = images(1, 3, 2, 2, dtype=torch.float32, channels_last=True)
    x[0, 0, 0, 0], x[0, 1, 1, 1], x[0, 2, 0, 1] = torch.nan, torch.inf, 3e38
    result = Normalize(MEAN, STD, max_value=1)(x.to(device)).cpu()
    torch.testing.assert_close(result, expected(x).float(), equal_nan=True)


@pytest.mark.parametrize("shape", [(0,), (0, 3, 4, 4), (2, 3, 0, 4)])
def test_an_empty_tensor_is_only_cast(device, shape):
    result = Normalize(MEAN, STD)(torch.empty(shape, dtype=torch.uint8, device=device))
    assert (result.shape, result.dtype) == (shape, torch.float32)


def test_gradients_flow_even_after_a_call_in_inference_mode(device):
    normalize = Normalize(MEAN, STD, channels_last=True)
    x = images(2, 3, 4, 5, dtype=torch.float32).to(device)
    with torch.inference_mode():
        normalize(x)
    result = normalize(x.requires_grad_())
    assert result.is_contiguous(memory_format=torch.channels_last)
    assert_matches(result, expected(x))
    result.sum().backward()
    torch.testing.assert_close(x.grad[1, :, 2, 3].cpu(), 1 / torch.tensor(STD))


def test_global_defaults_change_nothing():
    x = images(2, 3, 4, 5)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"), torch.autocast("cpu"):
            results = [Normalize(MEAN, STD)(each) for each in (x, x.mT)]
    finally:
        torch.set_default_dtype(torch.float32)
    for result, each in zip(results, (x, x.mT), strict=True):
        assert result.dtype == torch.float32
        assert_matches(result, expected(each))


def test_without_arithmetic_values_are_kept(device):
    x = images(2, 3, 4, 5, channels_last=True).to(device)
    assert Normalize()(x) is x
    assert Normalize(channels_last=True)(x) is x
    cast = Normalize(dtype=torch.int32)(x)
    assert (cast.dtype, cast.stride()) == (torch.int32, x.stride())
    assert cast.tolist() == x.tolist()
    for other in (x.contiguous(), x[..., ::2], x[None].contiguous()):
        moved = Normalize(channels_last=True)(other)
        assert moved.movedim(1, -1).is_contiguous()
        assert (moved.dtype, moved.tolist()) == (torch.uint8, other.tolist())
    assert Normalize(channels_last=True)(x[0]).stride() == x[0].stride()
