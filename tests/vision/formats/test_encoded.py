"""What an encoded image asks of its decoder: no less than a plan reads, and at a scale it has."""

import numpy as np
import pytest
from PIL.Image import Resampling

from prefetch.vision.formats import Decoded
from prefetch.vision.formats.encoded import EncodedImage
from prefetch.vision.plan import Crop, Flip, Resize, ToGray, ToRGB


class Recorder:
    """A decoder whose pixels are valid in no more than the box that is asked for."""

    mode = "L"

    def __init__(self, size=(800, 400), can_reduce=True):
        self.size, self.can_reduce, self.boxes = size, can_reduce, []

    def decode(self, box, scale):
        self.boxes.append(box)
        return np.empty((1, *self.size[::-1]), np.uint8), box


FIRST, WHOLE = (10, 10, 20, 20), (0, 0, 800, 400)


@pytest.mark.parametrize(
    ("second", "more"),
    [
        (FIRST, []),
        ((9, 10, 20, 20), [WHOLE]),
        ((10, 9, 20, 20), [WHOLE]),
        ((10, 10, 21, 20), [WHOLE]),
        ((10, 10, 20, 21), [WHOLE]),
    ],
)
def test_pixels_are_used_again_only_where_they_are_valid(second, more):
    image = EncodedImage(decoder := Recorder(), is_draft=False)
    for box in (FIRST, second):
        image.start((Crop(box),))
    assert decoder.boxes == [FIRST, *more]


def test_an_image_with_views_is_decoded_whole_at_once():
    image = EncodedImage(decoder := Recorder(), is_draft=False)
    image.has_views = True
    image.start((Crop(FIRST),))
    assert decoder.boxes == [WHOLE]


def resize(width=100, height=50, filter=Resampling.BILINEAR, box=None):
    return Resize((width, height), filter, box, (0, 0, width, height))


MIRROR, TRANSPOSE = Flip(True, False, False), Flip(False, False, True)
SCALES = {
    "no operation": ((), 1),
    "no resize": ((MIRROR,), 1),
    **{f"a resize to 1/{n}": ((resize(800 // n, 400 // n),), n) for n in (1, 2, 4, 8)},
    "a resize that shrinks one side less": ((resize(100, 200),), 2),
    "a resize that shrinks the other less": ((resize(400, 50),), 2),
    "a resize of a part": ((resize(box=(0.5, 0, 700, 400)),), 1),
    "a resize that may be a mask's": ((resize(filter=Resampling.NEAREST),), 1),
    "a resize after views": ((MIRROR, ToRGB(), resize()), 8),
    "a resize after a turn": ((TRANSPOSE, resize()), 4),
    "a resize after another operation": ((ToGray(), resize()), 1),
    "a small crop": ((Crop((0, 0, 100, 50)), resize()), 1),
    "a large crop, at a scale of the likely ones": ((Crop((0, 0, 800, 399)), resize(80, 40)), 2),
}


@pytest.mark.parametrize("name", SCALES)
def test_the_scale_of_a_draft(name):
    operations, expected = SCALES[name]
    scale, _, drafted = EncodedImage(Recorder(), is_draft=True).draft(operations)
    assert scale == expected and (drafted == operations) == (scale == 1)


@pytest.mark.parametrize(
    ("size", "side", "scales"),
    [((800, 400), 60, (2, 4)), ((800, 400), 300, (1, 1)), ((8000, 100), 60, (1, 1))],
)
def test_the_scales_of_other_crops_leave_the_shorter_side_enough(size, side, scales):
    operations = Crop((0, 0, 90, 90)), resize(side, side)
    assert EncodedImage(Recorder(size), is_draft=True).draft(operations)[1] == scales


@pytest.mark.parametrize(
    ("decoder", "is_draft"),
    [(Recorder(), False), (Recorder(can_reduce=False), True), (Recorder((63, 400)), True)],
    ids=["exact", "a decoder that cannot", "too narrow"],
)
def test_images_that_are_never_reduced(decoder, is_draft):
    assert EncodedImage(decoder, is_draft=is_draft).draft((resize(7, 50),))[0] == 1


def test_a_decoded_file_serves_the_scale_that_a_cache_has_promised():
    pixels = np.arange(0, 150, 10, np.uint8).reshape(1, 3, 5)
    reduced, valid = Decoded(b"", pixels, (5, 3), "L").decode((0, 0, 1, 1), 2)
    assert reduced.tolist() == [[[30, 50, 65], [105, 125, 140]]] and valid == (0, 0, 3, 2)
