import pickle

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as reference

from prefetch.augment import RandomCrop, RandomErasing, RandomHorizontalFlip

AUGMENTATIONS = {
    "flip": RandomHorizontalFlip(),
    "crop": RandomCrop((6, 8), 2),
    "edge": RandomCrop((6, 8), 2, padding_mode="edge"),
    "reflect": RandomCrop((6, 8), 2, padding_mode="reflect"),
    "erase": RandomErasing(),
    "noise": RandomErasing(value="random"),
    "colors": RandomErasing(value="random_color", count=(1, 2)),
}
each_augmentation = pytest.mark.parametrize("augment", AUGMENTATIONS.values(), ids=AUGMENTATIONS)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def batch(count=16, dtype=torch.float32):
    """Copies of one image, all of whose values differ and are above 0."""
    return torch.arange(1, 145).view(3, 6, 8).repeat(count, 1, 1, 1).to(dtype)


def erased_boxes(erase, device, count=2000, sides=(40, 60)):
    """Top, left, height and width of the rectangle in each image that has one."""
    mask = erase(torch.ones(count, 2, *sides, dtype=torch.uint8, device=device)).cpu() == 0
    assert torch.equal(mask[:, 0], mask[:, 1])
    mask = mask[mask.flatten(1).any(1), 0]
    rows, columns = mask.any(2).int(), mask.any(1).int()
    top, left, height, width = rows.argmax(1), columns.argmax(1), rows.sum(1), columns.sum(1)
    assert torch.equal(mask.sum((1, 2)), height * width)
    assert torch.equal(top + height, sides[0] - rows.flip(1).argmax(1))
    assert torch.equal(left + width, sides[1] - columns.flip(1).argmax(1))
    return top, left, height, width


@each_augmentation
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_type_layout_and_input_are_kept(device, augment, layout):
    for dtype in (torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64):
        x = batch(dtype=dtype).contiguous(memory_format=layout).to(device)
        result = augment(x)
        assert (result.shape, result.dtype, result.device) == (x.shape, dtype, x.device)
        assert result.stride() == x.stride()
        assert not torch.equal(result, x)
        result.zero_()
        assert torch.equal(x.cpu(), batch(dtype=dtype))


@each_augmentation
def test_the_seed_decides_the_result(device, augment):
    x = batch().to(device)
    torch.manual_seed(1)
    first, second = augment(x), augment(x)
    torch.manual_seed(1)
    assert torch.equal(pickle.loads(pickle.dumps(augment))(x), first)
    assert not torch.equal(first, second)


@each_augmentation
def test_only_the_generator_of_the_device_is_used(accelerator, augment):
    state = torch.get_rng_state()
    augment(batch().to(accelerator))
    assert torch.equal(torch.get_rng_state(), state)


@each_augmentation
def test_the_host_neither_waits_nor_uploads(sim, augment):
    x = batch().to("sim:0")
    sim.clear_logs()
    augment(x)
    assert (sim.syncs, sim.copies) == ([], [])


@pytest.mark.gpu
@each_augmentation
def test_cuda_reports_no_synchronization(augment):
    x = batch().cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = augment(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(result, x)


@each_augmentation
def test_the_number_of_operators_does_not_grow_with_the_batch(augment):
    class Count(TorchDispatchMode):
        operators = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.operators += 1
            return operator(*args, **kwargs or {})

    counts = []
    for x in (batch(2), batch(64)):
        with Count() as count:
            augment(x.to("meta"))  # which takes an accelerator's path
        counts.append(count.operators)
    assert counts[0] == counts[1] < (100 if augment is AUGMENTATIONS["colors"] else 50)


@each_augmentation
def test_an_empty_batch_and_a_subclass(augment):
    assert augment(batch(0)).shape == (0, 3, 6, 8)
    assert type(augment(tv_tensors.Image(batch()))) is tv_tensors.Image


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("p", [0, 0.25, 1])
def test_each_image_is_flipped_with_probability_p(device, p, layout):
    x = torch.rand(2000, 3, 2, 5).contiguous(memory_format=layout)
    result = RandomHorizontalFlip(p)(x.to(device)).cpu()
    flipped = (result == x.flip(3)).flatten(1).all(1)
    assert torch.equal(result[~flipped], x[~flipped])
    assert flipped.float().mean() == pytest.approx(p, abs=0.2 * p * (1 - p))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "options", [{"fill": 200}, {"padding_mode": "edge"}, {"padding_mode": "reflect"}]
)
def test_crops_are_torchvisions_windows_equally_often(device, options, layout):
    x = torch.rand(1500, 3, 4, 5).contiguous(memory_format=layout)
    result = RandomCrop((4, 7), 2, **options)(x.to(device)).cpu()
    padded = reference.pad(x, [2], **options)
    windows = [reference.crop(padded, top, left, 4, 7) for top in range(5) for left in range(3)]
    matches = torch.stack([(result == window).flatten(1).all(1) for window in windows])
    assert (matches.sum(0) == 1).all()
    assert 60 < matches.sum(1).min() <= matches.sum(1).max() < 140


def test_erased_rectangles_follow_the_options(device):
    erase = RandomErasing(0.75, scale=(0.1, 0.3), ratio=(1, 2))
    top, left, height, width = erased_boxes(erase, device)
    assert len(top) == pytest.approx(1500, abs=80)
    share, ratio = height * width / 2400, height / width
    assert (share.min(), share.mean(), share.max()) == pytest.approx((0.1, 0.2, 0.3), abs=0.012)
    assert (ratio.min(), ratio.median(), ratio.max()) == pytest.approx((1, 2**0.5, 2), rel=0.06)
    assert (top.min(), left.min(), (top + height).max(), (left + width).max()) == (0, 0, 40, 60)
    places = torch.stack([top / (40 - height), left / (60 - width)])
    assert places.mean(1).tolist() == pytest.approx([0.5, 0.5], abs=0.04)
    assert abs(places.corrcoef()[0, 1]) < 0.1


@pytest.mark.parametrize("sides", [(4, 100), (100, 4)])
def test_a_rectangle_that_does_not_fit_keeps_its_area(device, sides):
    _, _, height, width = erased_boxes(RandomErasing(1, scale=(0.5, 0.5)), device, 50, sides)
    assert (height * width).tolist() == [200] * 50


def test_erasing_never_or_everything(device):
    x = batch().to(device)
    assert torch.equal(RandomErasing(0)(x), x)
    assert (RandomErasing(1, scale=(1, 1), value=-2.5)(x) == -2.5).all()


@pytest.mark.parametrize(
    ("dtype", "mean", "std"), [(torch.float32, 0, 1), (torch.uint8, 127.5, 74)]
)
def test_noise_is_drawn_for_every_value(device, dtype, mean, std):
    erase = RandomErasing(1, scale=(1, 1), value="random")
    noise = erase(batch(200, dtype).to(device)).cpu().float()
    assert noise.mean() == pytest.approx(mean, abs=0.03 * std)
    for dim in range(4):
        assert noise.var(dim).mean().sqrt() == pytest.approx(std, rel=0.03)


@pytest.mark.parametrize(
    ("count", "expected"), [(3, {3: 1}), ((1, 4), dict.fromkeys(range(1, 5), 0.25))]
)
def test_erased_images_get_their_count_of_rectangles(device, count, expected):
    erase = RandomErasing(0.5, scale=(0.03, 0.03), ratio=(1, 1), value="random_color", count=count)
    result = erase(torch.zeros(800, 1, 40, 40, device=device)).cpu()
    erased = result[result.flatten(1).any(1)]
    assert len(erased) == pytest.approx(400, abs=50)
    counts = torch.tensor([len(image.unique()) - 1 for image in erased])
    shares = {n: (counts == n).float().mean().item() for n in expected}
    assert shares == pytest.approx(expected, abs=0.07)
    assert (erased != 0).float().mean() == pytest.approx(0.03, rel=0.15)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_loop_of_the_cpu_erases_what_the_mask_does(layout, dtype):
    erase = RandomErasing(value=-1.5, count=(1, 3))
    x = torch.rand(16, 3, 100, 120).to(dtype).contiguous(memory_format=layout)
    torch.manual_seed(1)
    looped, other = erase(x), erase(x)
    torch.manual_seed(1)
    masked = pickle.loads(pickle.dumps(erase))(x.requires_grad_())
    assert torch.equal(looped, masked) and not torch.equal(looped, other)
    assert looped.stride() == x.stride()
    masked.sum().backward()
    assert torch.equal(x.grad == 0, looped == -1.5)


@pytest.mark.parametrize("value", [0, "random", "random_color"])
def test_erasing_in_place(device, value):
    x = batch().to(device)[:, :, ::2]
    torch.manual_seed(1)
    expected = RandomErasing(value=value)(x)
    torch.manual_seed(1)
    version = x._version
    assert RandomErasing(value=value, inplace=True)(x) is x
    assert torch.equal(x, expected) and x._version > version


def test_an_erasing_pickled_without_the_later_options_runs():
    erase = RandomErasing.__new__(RandomErasing)
    vars(erase).update(p=1, scale=(1, 1), ratio=(0.3, 3.3), value=0)
    assert not erase(batch()).any()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: RandomHorizontalFlip(50), "p must be a probability"),
        (lambda: RandomErasing(float("nan")), "p must be a probability"),
        (lambda: RandomErasing(scale=(0.5, 0.1)), "scale must be"),
        (lambda: RandomErasing(scale=(0.5, 2)), "scale must be"),
        (lambda: RandomErasing(ratio=1), "ratio must be"),
        (lambda: RandomErasing(value="pixel"), "one number or 'random'"),
        (lambda: RandomErasing(value=(0, 0, 0)), "one number or 'random'"),
        (lambda: RandomErasing(value=0.5)(batch(dtype=torch.uint8)), "not a uint8 value"),
        (lambda: RandomErasing(count=0), "count must be"),
        (lambda: RandomErasing(count=(3, 1)), "count must be"),
        (lambda: RandomErasing(count=1.5), "count must be"),
        (lambda: RandomCrop(0), "size must be"),
        (lambda: RandomCrop((1, 2, 3)), "size must be"),
        (lambda: RandomCrop(4, -1), "padding must be"),
        (lambda: RandomCrop(4, fill=(1, 2, 3)), "fill must be one number"),
        (lambda: RandomCrop(4, padding_mode="wrap"), "padding_mode must be"),
        (lambda: RandomCrop(4, fill=1, padding_mode="edge"), "fill needs"),
        (lambda: RandomCrop(4, 1, fill=-1)(batch(dtype=torch.uint8)), "not a uint8 value"),
        (lambda: RandomCrop(9, 1)(batch()), "pad more or crop less"),
        (lambda: RandomCrop(4, 6, padding_mode="reflect")(batch()), "too small to reflect"),
        (lambda: RandomErasing()(batch()[0]), r"pass image\[None\]"),
        (lambda: RandomErasing()((batch(), 0)), "takes the image tensor, got tuple"),
        (lambda: RandomErasing()(batch(dtype=torch.int64)), "takes uint8 or floats"),
    ],
)
def test_bad_input_names_the_fix(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()
