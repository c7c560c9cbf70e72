import contextlib
import os

import numpy as np
import pytest
import torch
from torchvision import transforms, tv_tensors
from torchvision.transforms import v2

from prefetch.vision import kernels, patches, plan
from prefetch.vision.kernels import colour
from prefetch.vision.patches import uint8
from prefetch.vision.patching import patched
from prefetch.vision.session import Session
from tests.vision.kernels.support import noise, photos

JITTERS = "brightness", "contrast", "saturation", "hue"
both = pytest.mark.parametrize("library", [transforms, v2], ids=["v1", "v2"])


@pytest.fixture(autouse=True)
def ready():
    kinds = plan.Brightness, plan.Contrast, plan.Saturation, plan.Hue, plan.TorchBlur
    assert kernels.wait("copy", *kinds) == {}
    uint8._probe.cache_clear()
    yield
    uint8._probe.cache_clear()


def compare(function, image, *arguments, fidelity="exact", tolerance=0, **keywords):
    """Check a call against the plain one. Return whether each step took a kernel, or why not."""
    before, session = image.clone(), Session(fidelity)
    torch.manual_seed(0)
    wanted = function(image, *arguments, **keywords)
    torch.manual_seed(0)
    with patched(patches.ALL, session):
        result = function(image, *arguments, **keywords)
    case = f"{arguments} on shape {image.shape}, strides {image.stride()}"
    assert type(result) is type(wanted) and result.dtype == wanted.dtype, case
    assert (result.shape, result.stride()) == (wanted.shape, wanted.stride()), case
    assert (result is image) == (wanted is image), case
    assert np.abs(result.numpy().astype(np.float32) - wanted.numpy()).max() <= tolerance, case
    assert torch.equal(image, before)
    return {is_on or why for _, is_on, why in session.report.paths}


def image_of(channels=3, height=20, width=30):
    return torch.from_numpy(
        np.random.default_rng(0).integers(0, 256, (channels, height, width), "B")
    )


def usual_layouts(pixels):
    planar = torch.from_numpy(pixels.copy())
    interleaved = torch.from_numpy(pixels.transpose(1, 2, 0).copy()).permute(2, 0, 1)
    for image in planar, interleaved:
        yield from (image, image[:, 1:], image[:, :, 1:], tv_tensors.Image(image))
    yield planar[:1].expand(planar.shape)


def draw(rng, name):
    factor = rng.uniform(-0.5, 0.5) if name == "hue" else rng.uniform(0, 2)
    return float(rng.choice([factor, factor, round(factor, 1), 0.0]))


@both
@pytest.mark.parametrize("name", JITTERS)
def test_jitter_has_torchvisions_bits_and_strides(build, library, name):
    rng, function = np.random.default_rng(0), getattr(library.functional, f"adjust_{name}")
    for height, width in (3, 3), (4, 9), *rng.integers(3, 70, (4, 2)):
        for channels in 3, 1:
            for image in usual_layouts(noise(rng, channels, height, width)):
                paths = compare(function, image, draw(rng, name))
                assert (paths == {True}) == (channels == 3 or name in ("brightness", "contrast"))


@both
def test_the_mean_of_a_large_image_is_rounded_as_torch_rounds_it(library, monkeypatch):
    levels, blend_level = [], colour.blend_level
    monkeypatch.setattr(
        colour, "blend_level", lambda *args: levels.append(args[1]) or blend_level(*args)
    )
    image = image_of(1, 700, 900) | 128
    assert compare(library.functional.adjust_contrast, image, 0.4) == {True}
    assert levels[0] == image.float().mean(dim=(-3, -2, -1)).item()


@both
def test_blur_is_within_one_level_and_not_for_exact(library):
    rng, blur = np.random.default_rng(1), library.GaussianBlur((9, 5))
    for channels in 3, 1:
        for image in usual_layouts(noise(rng, channels, 21, 40)):
            assert compare(blur, image, fidelity="close", tolerance=1) == {True}
    assert compare(blur, image, fidelity="draft", tolerance=1) == {True}
    (reason,) = compare(blur, image)
    assert 'fidelity="close"' in reason


@both
def test_colour_jitter_keeps_the_class(library):
    jitter = library.ColorJitter(0.4, 0.4, 0.4, 0.1)
    assert compare(jitter, image_of()) == {True}
    assert compare(jitter, tv_tensors.Image(image_of())) == {True}
    with tv_tensors.set_return_type("TVTensor"):
        compare(jitter, tv_tensors.Image(image_of()))


@both
@pytest.mark.parametrize("name", JITTERS)
def test_unusual_calls_go_to_torchvision(library, name):
    function, image = getattr(library.functional, f"adjust_{name}"), image_of()
    for other in (
        image / 255,
        image.short(),
        image[None],
        image.transpose(1, 2),
        image[:, :1],
        image[:, :, ::2],
        image[:, :1].expand(image.shape),
    ):
        assert True not in compare(function, other, 0.3)
    assert True not in compare(function, image, 0 if name == "hue" else 2)
    with torch.autocast("cpu"):
        assert True not in compare(function, image, 0.3)
    with default_dtype(torch.float64):
        assert True not in compare(function, image, 0.3)


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@both
@pytest.mark.parametrize(
    "call",
    [
        lambda functions: functions.adjust_brightness(image_of(), -0.1),
        lambda functions: functions.adjust_contrast(image_of(), -0.1),
        lambda functions: functions.adjust_saturation(image_of(2), 0.1),
        lambda functions: functions.adjust_hue(image_of(), 0.6),
        lambda functions: functions.gaussian_blur(image_of(), [4, 3], [1.0, 1.0]),
        lambda functions: functions.gaussian_blur(image_of(), [3, 3], [1.0, 0.0]),
        lambda functions: functions.gaussian_blur(image_of(), [3, 41], [1.0, 1.0]),
        lambda _: v2.functional.adjust_hue_image(image_of(), factor=0.1),
        lambda _: v2.functional.adjust_hue_image(image_of(), 0.1, 0.1),
    ],
)
def test_errors_are_torchvisions(library, call):
    with pytest.raises((ValueError, TypeError, RuntimeError)) as plain:
        call(library.functional)
    with patched(patches.ALL, Session("close")), pytest.raises(plain.type) as routed:
        call(library.functional)
    assert str(routed.value) == str(plain.value)


@both
@pytest.mark.parametrize("name, function", [("saturation", "saturate"), ("hue", "turn_hue")])
def test_the_probe_refuses_the_other_versions_rounding(library, name, function, monkeypatch):
    right, other = getattr(colour, function), colour.TORCH_V1 if library is v2 else colour.TORCH_V2
    monkeypatch.setattr(colour, function, lambda pixels, factor, _: right(pixels, factor, other))
    (reason,) = compare(getattr(library.functional, f"adjust_{name}"), image_of(), 0.3)
    assert "differs" in reason


def test_v2s_contrast_is_left_alone_where_torch_does_not_fuse_its_add(monkeypatch):
    monkeypatch.setattr(torch, "add", lambda left, right, alpha: left + right * alpha)
    (reason,) = compare(v2.functional.adjust_contrast, image_of(), 0.3)
    assert "differs" in reason


def test_torchvision_runs_until_the_kernel_is_compiled(monkeypatch):
    monkeypatch.setattr(kernels, "find", lambda kind: kernels.COMPILING)
    assert compare(v2.functional.adjust_hue, image_of(), 0.3) == {kernels.COMPILING}


@both
def test_real_photos(library):
    rng = np.random.default_rng(2)
    for pixels in photos(40):
        image = torch.from_numpy(pixels.copy(rng.choice(["C", "K"])))
        for name in JITTERS if len(pixels) == 3 else JITTERS[:2]:
            function = getattr(library.functional, f"adjust_{name}")
            assert compare(function, image, draw(rng, name)) == {True}


@both
@pytest.mark.skipif(not os.environ.get("PREFETCH_ALL_COLOURS"), reason="set PREFETCH_ALL_COLOURS=1")
@pytest.mark.parametrize("name, factor", [("saturation", 1.3), ("hue", 0.0), ("hue", -0.0871)])
def test_all_colours(library, name, factor):
    for part in np.indices((256, 256, 256), np.uint8).reshape(3, 256, 256, 256).swapaxes(0, 1):
        function = getattr(library.functional, f"adjust_{name}")
        assert compare(function, torch.from_numpy(part), factor) == {True}
