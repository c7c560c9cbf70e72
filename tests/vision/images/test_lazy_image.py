"""A lazy image is right whatever happens to it."""

import copy
import io
import pickle
import random
import weakref

import numpy as np
import pytest
import torchvision.transforms.functional as F
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps, JpegImagePlugin

from prefetch.vision.images import jpeg, pixels_of
from prefetch.vision.images.lazy_image import LazyImage
from tests.vision.images.support import assert_same, odd_files, optimized, photo

FILES = odd_files()


def random_steps(image, generator):
    for _ in range(generator.randrange(1, 7)):
        x, y = (generator.randrange(-3, side) for side in image.size)
        width, height = generator.randrange(1, 60), generator.randrange(1, 60)
        match generator.randrange(7):
            case 0:
                image = image.crop((x, y + 0.5, x + width + 0.2, y + height + 1))
            case 1 | 2:
                image = image.transpose(generator.choice(list(Image.Transpose)))
            case 3:
                image = image.resize((width, height), generator.randrange(6))
            case 4:
                image = image.convert("RGB")
            case 5:
                image = F.center_crop(image, [height, width])
            case 6:
                padding = generator.choice((2, [1, 3], (0, 1, 2, 3), [4]))
                mode = generator.choice(("constant", "constant", "edge", "reflect", "symmetric"))
                image = F.pad(image, padding, generator.choice((0, 7, (9,))), mode)
    return image


@pytest.mark.parametrize("name", ["420", "gray", "array"])
def test_any_chain_of_steps_gives_pillows_pixels(name):
    array = np.asarray(photo(33, 20))

    def run(seed):
        image = Image.fromarray(array) if name == "array" else Image.open(io.BytesIO(FILES[name]))
        return random_steps(image, random.Random(seed))

    for seed in range(400):
        with optimized("exact"):
            ours = run(seed)
        assert_same(ours, run(seed))


def in_place(edit):
    return lambda image: (edit(image), image)[1]


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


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
    "next frame": in_place(lambda image: image.seek(1)),
    "verify": lambda image: image.verify(),
    "closed": lambda image: (image.close(), image.crop((0, 0, 2, 2)).tobytes()),
    "copy of closed": lambda image: (image.copy(), image.close())[0],
    "bad crop": lambda image: image.crop((5, 5, 1, 1)),
    "bad size": lambda image: image.resize((0, 3)),
    "bad filter": lambda image: image.convert("RGB").resize((3, 3), 77),
}


def result_of(use, image):
    try:
        return use(image)
    except (ValueError, EOFError, AttributeError) as error:
        return type(error)


@pytest.mark.parametrize("use", USES)
def test_any_other_use_behaves_as_in_pillow(use, write, any_cache):
    for name in ("exif-6", "gray", "mpo", "png", "png-palette"):
        path = write(FILES[name], name)
        for derive in (lambda image: image, lambda image: image.crop((1, 2, 50, 60))):
            plain = result_of(USES[use], derive(Image.open(path)))
            for _ in range(2):
                with optimized("exact", any_cache):
                    ours = result_of(USES[use], derive(Image.open(path)))
                    unedited = np.asarray(Image.open(path))
                assert np.array_equal(unedited, Image.open(path))
                if isinstance(plain, Image.Image):
                    assert_same(ours, plain)
                else:
                    assert ours == plain


def test_an_image_does_not_share_the_arrays_of_its_user():
    array = np.array(photo())
    with optimized():
        image = Image.fromarray(array)
        assert isinstance(image, LazyImage)
        array[:] = 0
        assert not np.shares_memory(np.asarray(image), pixels_of(image))
    assert_same(image, photo())


def test_after_the_read_an_image_is_resized_by_pillow():
    with optimized("draft"):
        image = Image.open(io.BytesIO(FILES["420"]))
    assert_same(image.resize((9, 9)), Image.open(io.BytesIO(FILES["420"])).resize((9, 9)))


@pytest.fixture
def decoded(monkeypatch):
    """The arrays that the decoder has returned."""
    arrays, decode = [], jpeg.simplejpeg.decode_jpeg
    monkeypatch.setattr(
        jpeg.simplejpeg,
        "decode_jpeg",
        lambda *args, **kwargs: arrays.append(decode(*args, **kwargs)) or arrays[-1],
    )
    return arrays


def test_rows_below_a_crop_are_not_decoded_unless_images_have_several_views(decoded):
    with optimized():
        for views in (1, 1, 1, 5, 5):
            image = Image.open(io.BytesIO(FILES["420"])).convert("RGB")
            for view in range(views):
                pixels_of(image.crop((0, 0, 9, 10 + 10 * view)))
    assert [len(array) for array in decoded[1:]] == [12, 12, 12, 75, 75]


def test_a_kept_thumbnail_does_not_keep_the_large_image(decoded):
    with optimized():
        thumbnail = Image.open(io.BytesIO(FILES["420"])).convert("RGB").resize((9, 9))
        pixels_of(thumbnail.crop((0, 0, 4, 4)))
    large = weakref.ref(decoded.pop())
    assert large() is None
