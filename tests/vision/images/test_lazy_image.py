"""A lazy image is right whatever happens to it."""

import copy
import io
import pickle
import weakref

import numpy as np
import pytest
import torchvision.transforms.functional as F
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps, JpegImagePlugin

from prefetch.vision.formats.jpeg import Jpeg
from prefetch.vision.plan import image as lazy_images
from prefetch.vision.plan import runner
from prefetch.vision.plan.image import later_pixels_of, pixels_of
from tests.vision.images.support import assert_same, is_lazy, odd_files, optimized, photo

FILES = odd_files()


def in_place(edit):
    return lambda image: (edit(image), image)[1]


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


class Annotated(Image.Image):
    """As fastai changes the class of an image that it has loaded."""


def enhanced_after_an_edit(image):
    image = image.convert("RGB")
    enhancer = ImageEnhance.Contrast(image)
    image.paste(0, (0, 0, 30, 30))
    return enhancer.enhance(0.5)


USES = {
    "draw": in_place(lambda image: ImageDraw.Draw(image).line((0, 0, 30, 30), "white")),
    "paste": in_place(lambda image: image.paste(5, (1, 1, 9, 9))),
    "putalpha": in_place(lambda image: image.putalpha(9)),
    "pixel access": in_place(lambda image: image.load().__setitem__((1, 1), image.load()[9, 9])),
    "thumbnail": in_place(lambda image: image.thumbnail((20, 20))),
    "draft": in_place(lambda image: image.draft("RGB", (20, 20))),
    "draft after load": in_place(lambda image: (image.load(), image.draft("RGB", (20, 20)))),
    "draft after asarray": in_place(lambda image: (np.asarray(image), image.thumbnail((9, 9)))),
    "draft after pad": in_place(lambda image: (F.pad(image, 1), image.thumbnail((9, 9)))),
    "putpalette": lambda image: in_place(lambda i: i.putpalette(bytes(range(256)) * 3, "BGR"))(
        image
    ).convert("RGB"),
    "colour key": lambda image: in_place(lambda i: i.info.update(transparency=9))(image).convert(
        "RGB"
    ),
    "exif in place": in_place(lambda image: ImageOps.exif_transpose(image, in_place=True)),
    "edit, then crop": lambda image: in_place(lambda i: i.paste(0, (0, 0, 5, 5)))(image).crop(
        (2, 2, 9, 9)
    ),
    "edit after a copy": lambda image: (image.copy(), image.paste(0, (0, 0, 5, 5)))[0],
    "edit info": in_place(lambda image: image.info.update(mine=1)),
    "paste from": lambda image: in_place(lambda new: new.paste(image))(Image.new("RGB", (9, 9))),
    "rotate": lambda image: image.rotate(30),
    "filter": lambda image: image.convert("RGB").filter(ImageFilter.GaussianBlur(2)),
    "enhance": lambda image: ImageEnhance.Contrast(image.convert("RGB")).enhance(1.5),
    "to gray": lambda image: image.convert("L"),
    "fit": lambda image: ImageOps.fit(image, (20, 30)),
    "empty crop": lambda image: image.crop((3, 3, 3, 9)).size,
    "pickle": lambda image: type(pickle.loads(pickle.dumps(image))),
    "deepcopy": copy.deepcopy,
    "deepcopy-convert": lambda image: copy.deepcopy(image).convert("L"),
    "save": saved,
    "equality": lambda image: (image.copy() == image.copy(), image.copy() == image.rotate(9)),
    "attributes": lambda image: (
        image.format,
        getattr(image, "filename", None),
        getattr(image, "n_frames", None),
        getattr(image, "quantization", None),
        hasattr(image, "shape"),
        isinstance(image, JpegImagePlugin.JpegImageFile),
        dict(image.getexif()),
    ),
    "class": lambda image: (type(image), type(image.copy()), type(image.convert("L"))),
    "another class": lambda image: in_place(lambda i: setattr(i, "__class__", Annotated))(
        image.copy()
    ),
    "text": lambda image: (image.load() and None, getattr(image, "text", None), image.info),
    "enhancer's parts": lambda image: ImageEnhance.Sharpness(image.convert("RGB")).degenerate,
    "edit between an enhancer's steps": enhanced_after_an_edit,
    "blend": lambda image: Image.blend(image.convert("RGB"), image.convert("RGB").rotate(9), 0.3),
    "next frame after a use": lambda image: (image.copy(), image.seek(1), image.copy())[2],
    "next frame": in_place(lambda image: image.seek(1)),
    "verify": lambda image: image.verify(),
    "closed": lambda image: (image.close(), image.crop((0, 0, 2, 2)).tobytes()),
    "copy of closed": lambda image: (image.copy(), image.close())[0],
    "bad crop": lambda image: image.crop((5, 5, 1, 1)),
    "bad size": lambda image: image.resize((0, 3)),
    "bad filter": lambda image: image.convert("RGB").resize((3, 3), 77),
}
MISUSES = "closed", "bad crop", "bad size", "bad filter"
ERRORS = ValueError, EOFError, AttributeError


def result_of(use, image):
    try:
        return use(image)
    except ERRORS as error:
        return type(error)


@pytest.mark.parametrize("use", USES)
def test_any_other_use_behaves_as_in_pillow(use, write, any_cache, settled):
    has_worked = False
    for name in ("exif-6", "gray", "mpo", "png-late-text", "png-palette"):
        path = write(FILES[name], name)
        for derive in (lambda image: image, lambda image: image.crop((1, 2, 50, 60))):
            plain = result_of(USES[use], derive(Image.open(path)))
            has_worked |= plain not in ERRORS
            for _ in range(2):
                with optimized("exact", any_cache):
                    ours = result_of(USES[use], derive(Image.open(path)))
                    unedited = np.asarray(Image.open(path))
                assert np.array_equal(unedited, Image.open(path))
                if isinstance(plain, Image.Image):
                    assert_same(ours, plain)
                else:
                    assert ours == plain
    assert has_worked == (use not in MISUSES)


def test_an_image_does_not_share_the_arrays_of_its_user():
    array = np.array(photo())
    with optimized():
        image = Image.fromarray(array)
        assert is_lazy(image)
        array[:] = 0
        assert not np.shares_memory(np.asarray(image), pixels_of(image))
    assert_same(image, photo())


def test_after_the_read_an_image_is_resized_by_pillow():
    with optimized("draft"):
        image = Image.open(io.BytesIO(FILES["420"]))
    assert_same(image.resize((9, 9)), Image.open(io.BytesIO(FILES["420"])).resize((9, 9)))


@pytest.fixture
def decoded(monkeypatch):
    """The pixels that the decoder has returned, each with the box where they are valid."""
    pytest.importorskip("simplejpeg")
    results, decode = [], Jpeg.decode
    monkeypatch.setattr(Jpeg, "decode", lambda *args: results.append(decode(*args)) or results[-1])
    return results


def test_rows_below_a_crop_are_not_decoded_unless_images_have_several_views(decoded):
    with optimized():
        for views in (1, 5, 1):
            image = Image.open(io.BytesIO(FILES["420"])).convert("RGB")
            for view in range(views):
                later_pixels_of(image.crop((0, 0, 9, 10 + 10 * view)))
        del image  # The end of the batch would decode all of an image that is kept.
    assert [box[3] for _, box in decoded] == [10, 75, 10]


def test_a_small_result_does_not_keep_the_large_image(decoded):
    with optimized():
        image = Image.open(io.BytesIO(FILES["420"])).convert("RGB").crop((3, 3, 12, 12))
        crop = pixels_of(image)
        large = weakref.ref(decoded.pop()[0].base)
        assert large() is None and crop.shape == (3, 9, 9)


def test_small_images_let_go_of_their_sources_in_time(decoded, monkeypatch):
    monkeypatch.setattr(lazy_images, "_MAX_HELD_BYTES", 5 * 97 * 75 * 3)
    with optimized():
        crops = [Image.open(io.BytesIO(FILES["420"])).crop((3, 3, 9, 9)) for _ in range(40)]
        assert 0 < sum(not isinstance(crop._plan.source, np.ndarray) for crop in crops) <= 5
    assert_same(crops[0], Image.open(io.BytesIO(FILES["420"])).crop((3, 3, 9, 9)))


def test_nothing_lazy_outlives_its_batch(any_cache):
    with optimized(cache=any_cache):
        opened = Image.open(io.BytesIO(FILES["420"]))
        thumbnail, closed = opened.resize((9, 9)), opened.copy()
        closed.close()
        assert is_lazy(thumbnail)
    for image in (opened, thumbnail, closed):
        assert not is_lazy(image) and "_plan" not in vars(image)


def test_views_share_the_work_before_them(decoded, monkeypatch):
    operations, apply = [], runner.apply
    monkeypatch.setattr(runner, "apply", lambda *a: operations.extend(a[1]) or apply(*a))
    with optimized():
        image = Image.open(io.BytesIO(FILES["420"])).rotate(9)
        for view in range(6):
            pixels_of(image.crop((view, 0, 20, 20)))
    assert sum(type(operation).__name__ == "Affine" for operation in operations) == 2
    assert len(decoded) == 1
