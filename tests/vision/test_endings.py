"""The last steps that people write cross as uint8, and give the plain loader's bits."""

import pickle
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, IterableDataset
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import functional, v2

from prefetch import optimize
from prefetch.vision.floats import table
from tests.vision.datasets import (
    MEAN,
    STD,
    Pictures,
    assert_equal,
    loader_of,
    picture,
    pixels,
    seeded_epoch,
    usual,
)

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")

CHANNEL_MEAN, CHANNEL_STD = (torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))


def with_operators(x):
    x *= 2
    x -= CHANNEL_MEAN
    x /= 3
    x += 1
    return abs(-x)


ENDINGS = {
    "operators": with_operators,
    "to -1..1": lambda x: x * 2 - 1,
    "by halves": lambda x: (x - 0.5) / 0.5,
    "reflected": lambda x: 1 - CHANNEL_STD * (2.0 * x),
    "by channel": lambda x: (x - CHANNEL_MEAN) / CHANNEL_STD,
    "NumPy's numbers": lambda x: x / np.float32(0.3),
    "clamp": lambda x: torch.clamp(x * 3, max=1).clamp(0.1),
    "half": lambda x: v1.Normalize(MEAN, STD)(x.half()) * 0.3,
    "bfloat16": lambda x: (x - CHANNEL_MEAN).to(torch.bfloat16) / 0.7,
    "in place": lambda x: x.sub_(CHANNEL_MEAN).div_(0.3).clamp_(-1, 1),
    "flips": v1.Compose([v1.RandomHorizontalFlip(), v2.RandomVerticalFlip(), lambda x: x.flip(0)]),
    "crops": v1.Compose([v1.RandomCrop(10), v2.CenterCrop(8), v1.Normalize(MEAN, STD)]),
    "slice": lambda x: x[:2, 1:, ::2],
    "unsqueeze": lambda x: x.unsqueeze(0).mul_(2),
    "erased in half": lambda x: v1.RandomErasing(0.7, value="random")(x.half()),
    "a random scalar": lambda x: x * random.uniform(0.5, 2),
    "a random scalar, erased": lambda x: v2.RandomErasing(0.7)(x + random.random()),
}


def assert_sent_as_uint8(loader, arrivals, device="cpu", **options):
    expected = seeded_epoch(loader)
    assert_equal(seeded_epoch(optimize(loader, device, **options)), expected)
    assert [dtype for dtype, _ in arrivals] == [torch.uint8] * len(expected)


@pytest.mark.parametrize("name", ENDINGS)
def test_endings(name, device, arrivals):
    dataset = Pictures(v1.Compose([v1.ToTensor(), ENDINGS[name]]), read=partial(picture, side=37))
    assert_sent_as_uint8(loader_of(dataset), arrivals, device)


@pytest.mark.parametrize("shape", [(70, 5, 3), (2, 3, 3, 4, 5), (1, 1, 1)])
def test_uint8_tensors_of_other_shapes(shape, device, arrivals):
    def read(index):
        return torch.randint(256, shape, dtype=torch.uint8)

    dataset = Pictures(v2.ToDtype(torch.float32, scale=True), read=read)
    assert_sent_as_uint8(loader_of(dataset), arrivals, device)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_collate_function_of_diffusers(workers, device, arrivals):
    def collate(samples):
        images = torch.stack([image for image, _ in samples])
        return {"pixel_values": images.to(memory_format=torch.contiguous_format).float()}

    loader = loader_of(
        Pictures(usual(mean=[0.5], std=[0.5])), collate_fn=collate, num_workers=workers
    )
    assert_sent_as_uint8(loader, arrivals, device)


@pytest.mark.parametrize("workers", [0, 1])
def test_images_with_different_tables_in_one_batch(workers, device, arrivals):
    modern = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(MEAN, STD)])
    parts = ConcatDataset([Pictures(), Pictures(modern), Pictures(v1.ToTensor())])
    loader = loader_of(parts, shuffle=True, num_workers=workers)
    assert_sent_as_uint8(loader, arrivals, device)
    ours = optimize(loader, device, dtype=torch.float16, channels_last=True)
    for (got, _), (expected, _) in zip(seeded_epoch(ours), seeded_epoch(loader), strict=True):
        assert torch.equal(got, expected.half())
    assert next(iter(ours))[0].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_web_loaders_stage_gets_different_tables_and_erased_boxes(workers, arrivals):
    import webdataset

    class Stream(IterableDataset):
        def __iter__(self):
            ending = ENDINGS["a random scalar, erased"]
            return ((ending(v1.ToTensor()(picture(index))), index) for index in range(8))

    loader = webdataset.WebLoader(Stream(), batch_size=4, num_workers=workers)
    assert_sent_as_uint8(loader.unbatched().batched(2).map(lambda batch: batch[0]), arrivals)


def test_random_scalars_do_not_pile_up_tables(arrivals):
    transform = v1.Compose([v1.ToTensor(), ENDINGS["a random scalar"]])
    list(optimize(loader_of(Pictures(transform, length=600), batch_size=100), "cpu"))
    assert len(arrivals) == 6
    assert len(table._derived) <= 512 >= table._interned.cache_info().currsize


def test_a_function_whose_loops_disagree_gets_no_table():
    def by_layout(values):
        return values / (3 if values.is_contiguous() else 3.0001)

    assert table.derive_table(table.levels(3), "agrees", None, lambda values: values / 3)
    assert table.derive_table(table.levels(3), "disagrees", None, by_layout) is None


FILL = {tv_tensors.Image: 0.5, "others": 0}


@pytest.mark.parametrize("is_composed", [False, True])
@pytest.mark.parametrize(
    "step",
    [
        v2.Pad(4, fill=FILL),
        v2.RandomRotation((30, 40), fill=FILL),
        v2.RandomAffine((30, 40), fill=FILL),
        v2.RandomZoomOut(FILL, (2, 2), p=1),
        v2.RandomCrop(20, pad_if_needed=True, fill=FILL),
        v2.RandAugment(4, 20, fill=FILL),
        v2.ToDtype({tv_tensors.Image: torch.float64, "others": None}),
        lambda image: image + FILL.get(type(image), 0),
    ],
    ids=lambda step: type(step).__name__,
)
def test_a_step_finds_its_option_for_the_images_class(step, is_composed):
    start = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    transform = v2.Compose([start, step]) if is_composed else lambda image: step(start(image))
    loader = loader_of(Pictures(transform))
    assert_equal(seeded_epoch(optimize(loader, "cpu")), seeded_epoch(loader))


@pytest.mark.parametrize("workers", [0, 1])
def test_compiled_steps(workers):
    def backend(graph, inputs):
        return lambda *inputs: [output + 1 for output in graph(*inputs)]  # shows that it has run

    torch.compiler.reset()
    steps = [
        torch.compile(step, backend=backend) for step in (lambda x: x * 2, v2.Normalize(MEAN, STD))
    ]
    loader = loader_of(Pictures(v1.Compose([v1.ToTensor(), *steps])), num_workers=workers)
    found = seeded_epoch(optimize(loader, "cpu"))
    assert_equal(found, seeded_epoch(loader))
    assert torch.equal(
        found[0][0][0], v2.Normalize(MEAN, STD)(v1.ToTensor()(picture(0)) * 2 + 1) + 1
    )


def test_a_dataset_may_pickle_its_steps():
    def sample(dataset, index):
        return pickle.loads(pickle.dumps(dataset.transform))(picture(index))

    steps = [v1.Lambda(functional.hflip), v1.Lambda(functional.to_tensor), v2.Normalize(MEAN, STD)]
    loader = loader_of(Pictures(v1.Compose(steps), sample))
    assert_equal(seeded_epoch(optimize(loader, "cpu")), seeded_epoch(loader))


def albumentations_loader(*middle, read=pixels, targets=(), **options):
    import albumentations
    from albumentations.pytorch import ToTensorV2

    def sample(dataset, index):
        image = read(index)
        return dataset.transform(image=image, **{name: np.stack([image] * 2) for name in targets})

    steps = [albumentations.Normalize(**options), *middle, ToTensorV2()]
    return loader_of(Pictures(albumentations.Compose(steps), sample))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mean": 0.5, "std": 0.3, "read": lambda index: pixels(index)[..., 0]},
        {"mean": 0.5, "std": 0.3, "read": lambda index: pixels(index, 300)[:, ::-1]},
    ],
)
def test_albumentations(options, arrivals):
    assert_sent_as_uint8(albumentations_loader(**options), arrivals)


def test_albumentations_on_a_buffer_that_the_dataset_refills(arrivals):
    buffer = pixels(0)

    def read(index):
        buffer[:] = pixels(index)
        return buffer

    assert_sent_as_uint8(albumentations_loader(read=read), arrivals)


def test_albumentations_where_normalize_has_to_run(arrivals):
    import albumentations

    for loader in (
        albumentations_loader(albumentations.NoOp()),
        albumentations_loader(normalization="min_max"),
        albumentations_loader(read=lambda index: pixels(index).astype(np.float32)),
        albumentations_loader(targets=["images"]),
    ):
        assert_equal(seeded_epoch(optimize(loader, "cpu")), seeded_epoch(loader))
    assert not arrivals


def test_albumentations_that_copies_between_the_two_steps_is_an_error(monkeypatch):
    loader = albumentations_loader()

    def copying(data):
        return data | {"image": data["image"] * 1}

    monkeypatch.setattr(loader.dataset.transform, "check_data_post_transform", copying)
    with pytest.raises(RuntimeError, match=r"Put A\.NoOp\(\) between"):
        list(optimize(loader, "cpu"))


def processor_of(name):
    import transformers

    if transformers.__version__.startswith("4."):
        if name.endswith("Pil"):
            pytest.skip("transformers 4 has no Pillow back end that its processors share")
        name += "Fast"
    sizes = {"size": {"height": 16, "width": 16}}
    if name.startswith("CLIP"):
        sizes = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
    return getattr(transformers, name)(**sizes)


class Rows(Pictures):
    """Transforms a batch at once and then splits it, as `datasets` does with `set_transform`."""

    def __getitems__(self, indices):
        values = self.transform([picture(index) for index in indices])["pixel_values"]
        return [{"pixel_values": values[row]} for row in range(len(values))]


IDIOMS = {
    "index": lambda process: loader_of(Pictures(lambda x: process(x)["pixel_values"][0])),
    "squeeze": lambda process: loader_of(Pictures(lambda x: process(x).pixel_values.squeeze())),
    "set_transform": lambda process: loader_of(Rows(process)),
    "collate_fn": lambda process: loader_of([*map(picture, range(8))], collate_fn=process),
    "features": lambda process: loader_of(Pictures(process), num_workers=1),
    "cat": lambda process: loader_of(
        Pictures(process), collate_fn=lambda rows: torch.cat([x.pixel_values for x, _ in rows])
    ),
}


@pytest.mark.parametrize(
    ("model", "idiom"),
    [*(("ViT", idiom) for idiom in IDIOMS), ("CLIP", "index"), ("CLIP", "collate_fn")],
)
@pytest.mark.parametrize("backend", ["", "Pil"])
def test_hugging_face_processors(model, backend, idiom, arrivals):
    processor = processor_of(f"{model}ImageProcessor{backend}")
    assert_sent_as_uint8(IDIOMS[idiom](partial(processor, return_tensors="pt")), arrivals)


def test_a_processor_on_a_buffer_that_the_dataset_refills(arrivals):
    processor, buffer = processor_of("ViTImageProcessorPil"), pixels(0)

    def read(index):
        buffer[:] = pixels(index)
        return buffer

    def transform(image):
        return processor(image, do_resize=False, return_tensors="pt")["pixel_values"][0]

    assert_sent_as_uint8(loader_of(Pictures(transform, read=read)), arrivals)


@pytest.mark.parametrize("backend", ["", "Pil"])
def test_a_processor_with_a_normalize_of_its_own(backend):
    class Centring(type(processor_of(f"ViTImageProcessor{backend}"))):
        def normalize(self, image, *args, **kwargs):
            return image - image.max()

    process = partial(Centring(size={"height": 4, "width": 4}), return_tensors="pt")
    loader = IDIOMS["index"](process)
    ours = optimize(loader, "cpu")
    assert_equal(seeded_epoch(ours), seeded_epoch(loader))
    assert "Centring" in ours.stats.sample_times
