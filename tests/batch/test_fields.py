import dataclasses
from collections import namedtuple

import pytest
import torch

from prefetch import PrefetchLoader
from tests.support import assert_same

RAW = torch.full((2, 3, 4, 4), 255, dtype=torch.uint8)
DONE = torch.ones(2, 3, 4, 4)
LABEL = torch.tensor([1, 2])
Named = namedtuple("Named", "label image")
Unnamed = namedtuple("Unnamed", "x y")


def normalized(batches, device="cpu", **options):
    return list(PrefetchLoader(batches, device, mean=0.5, std=0.5, **options))


@pytest.mark.parametrize(
    ("make", "images"),
    [
        (lambda x: x, None),
        (lambda x: (x, RAW), None),
        (lambda x: [[x, x], LABEL], None),
        (lambda x: Named(LABEL, x), None),
        (lambda x: Unnamed(x, RAW), None),
        (lambda x: {"mask": RAW, "pixel_values": x}, None),
        (lambda x: {"images": (x[0], x[1])}, None),
        (lambda x: (LABEL, x), 1),
        (lambda x: (LABEL, x), -1),
        (lambda x: [x, x], "*"),
        (lambda x: Unnamed(RAW, x), "y"),
        (lambda x: {"left": x, "right": x, "image": RAW}, ["left", "right", "left"]),
        (lambda x: {"views": [{"rgb": x, "id": LABEL}] * 2}, "views.*.rgb"),
        (lambda x: {"camera.front": x, "camera": {"id": LABEL}}, "camera.front"),
        (lambda x: {7: x, 0: RAW}, 7),
    ],
)
def test_only_the_images_are_normalized(make, images, device):
    assert_same(normalized([make(RAW)], device, images=images), [make(DONE)], device)


def test_attributes_and_properties_name_fields(device):
    @dataclasses.dataclass
    class Sample:
        _pixels: torch.Tensor
        label: torch.Tensor

        @property
        def image(self):
            return self._pixels

    (batch,) = normalized([Sample(RAW, LABEL)], device, keep_on_cpu="label")
    assert_same(batch.image, DONE, device)
    assert batch.label.is_cpu


def test_images_are_normalized_even_if_their_owner_would_not_move_them(device):
    class Lazy:
        def __init__(self):
            self.image = RAW

        def to(self, device):
            return self

    assert_same(normalized([Lazy()], device)[0].image, DONE, device)


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        ({"x": RAW, "y": LABEL}, {}, r"none of image.*images=.*fields are: x, y"),
        ({"image": RAW, "input": RAW}, {}, "both image and input.*images="),
        (("name", RAW), {}, "field '0' is a str.*images="),
        (({"a": RAW}, LABEL), {}, "is a dict.*images="),
        ("text", {}, "the batch is a str"),
        ({"image": [RAW, None]}, {}, "is a NoneType"),
        ({"a": {"b": RAW}}, {"images": "a.c"}, r"images='a.c' matches nothing.*a, a\.b"),
        ((RAW, LABEL), {"keep_on_cpu": 2}, "keep_on_cpu='2' matches nothing"),
        ((RAW, LABEL), {"keep_on_cpu": 0}, "keep_on_cpu names the images"),
        ((RAW, LABEL), {"images": [1.5]}, "images= takes field names"),
        ((RAW, LABEL), {"images": []}, "images= names no field"),
    ],
)
def test_unclear_fields_are_refused(batch, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        normalized([batch], **options)


def test_none_and_empty_batches_pass(device):
    def batches(image):
        return [None, {}, {"image": image}, None, [], ((), ()), (None, None), {"image": image}]

    got = normalized(batches(RAW), device, images="image", transform=lambda b: dict(b.items()))
    assert_same(got, batches(DONE), device)


def test_a_later_batch_may_lack_a_kept_field_but_not_the_images():
    first = {"rgb": RAW, "id": LABEL}
    assert len(normalized([first, {"rgb": RAW}], images="rgb", keep_on_cpu="id")) == 2
    with pytest.raises(ValueError, match="images='rgb' matches nothing"):
        normalized([first, {"RGB": RAW}], images="rgb")


def test_kept_fields_stay_on_the_cpu(move, device):
    batch = {"x": RAW, "lengths": LABEL, "targets": [{"id": LABEL, "box": LABEL}] * 2, "none": []}
    moved = move(batch, keep_on_cpu=["lengths", "targets.*.id", "none.*.id"])
    assert moved["lengths"].is_cpu and all(target["id"].is_cpu for target in moved["targets"])
    assert {moved["x"].device, *(target["box"].device for target in moved["targets"])} == {device}
    with pytest.raises(ValueError, match=r"'lenghts' matches nothing.*x, lengths, targets"):
        move(batch, keep_on_cpu="lenghts")
