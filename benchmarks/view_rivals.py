"""The MoCo v2 and DINO recipes, rewritten for albumentations and for DALI's CPU pipeline.

Both give other pixels than torchvision does. OpenCV also resizes without antialiasing, which is
less work. Each function takes files with their labels, and returns a function that runs one epoch.
"""

from typing import NamedTuple

import pytest
from torch.utils.data import Dataset

from benchmarks.photos import BATCH, MEAN, STD, WORKERS, epoch, source
from prefetch import Normalize


class View(NamedTuple):
    """`blur` and `solarize` are probabilities."""

    side: int
    area: tuple[float, float]
    bicubic: bool
    saturation: float
    blur: float
    solarize: float = 0


VIEWS = {
    "MoCo": [View(224, (0.2, 1), False, 0.4, blur=0.5)] * 2,
    "DINO": [
        View(224, (0.4, 1), True, 0.2, blur=1),
        View(224, (0.4, 1), True, 0.2, blur=0.1, solarize=0.2),
        *[View(96, (0.05, 0.4), True, 0.2, blur=0.5)] * 8,
    ],
}


class Albumented(Dataset):
    def __init__(self, samples, views, normalizes):
        import albumentations as A
        import cv2

        def transform(view):
            interpolation = cv2.INTER_CUBIC if view.bicubic else cv2.INTER_LINEAR
            return A.Compose(
                [
                    A.RandomResizedCrop((view.side,) * 2, view.area, interpolation=interpolation),
                    A.HorizontalFlip(),
                    A.ColorJitter(0.4, 0.4, view.saturation, 0.1, p=0.8),
                    A.ToGray(p=0.2),
                    A.GaussianBlur(blur_limit=0, sigma_limit=(0.1, 2), p=view.blur),
                    *([A.Solarize((0.5, 0.5), p=view.solarize)] if view.solarize else []),
                    *([A.Normalize(MEAN, STD), A.ToTensorV2()] if normalizes else []),
                ]
            )

        self.samples, self.transforms = samples, [transform(view) for view in views]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        import cv2

        path, label = self.samples[index]
        image = cv2.imread(path, cv2.IMREAD_COLOR_RGB)
        return [transform(image=image)["image"] for transform in self.transforms], label


def one_opencv_thread(worker):
    import cv2

    cv2.setNumThreads(0)


def albumentations(samples, views):
    """As its manual has it: OpenCV decodes, and the workers normalize."""
    pytest.importorskip("albumentations")
    loader = source(Albumented(samples, views, normalizes=True), worker_init_fn=one_opencv_thread)
    return lambda: epoch(loader)


def albumentations_in_uint8(samples, views):
    """Tuned further: the workers send uint8, and the loop normalizes into channels-last."""
    pytest.importorskip("albumentations")
    loader = source(Albumented(samples, views, normalizes=False), worker_init_fn=one_opencv_thread)
    normalize = Normalize(MEAN, STD, channels_last=True)

    def run():
        for batches, _ in loader:
            for images in batches:
                normalize(images.permute(0, 3, 1, 2))

    return run


def dali(samples, views):
    """One `color_twist` does the jitter and the grayscale, and a step that is not drawn is skipped.

    It does not work ahead, as it would then prepare batches during a rival's turn.
    """
    dali = pytest.importorskip("nvidia.dali")
    fn, types = dali.fn, dali.types
    files, labels = map(list, zip(*samples, strict=True))

    def drawn(probability):
        return fn.random.coin_flip(probability=probability, dtype=types.BOOL)

    def augment(image, view):
        image = fn.random_resized_crop(
            image,
            size=view.side,
            random_area=view.area,
            interp_type=types.INTERP_CUBIC if view.bicubic else types.INTERP_LINEAR,
        )
        jitters, is_gray = drawn(0.8), drawn(0.2)
        if jitters | is_gray:
            image = fn.color_twist(
                image,
                brightness=1 + jitters * fn.random.uniform(range=(-0.4, 0.4)),
                contrast=1 + jitters * fn.random.uniform(range=(-0.4, 0.4)),
                saturation=(1 - is_gray) * (1 + view.saturation * fn.random.uniform(range=(-1, 1))),
                hue=jitters * fn.random.uniform(range=(-36, 36)),
            )
        if drawn(view.blur):
            image = fn.gaussian_blur(image, sigma=fn.random.uniform(range=(0.1, 2)))
        if view.solarize:  # noqa: SIM102 (DALI traces the inner condition.)
            if drawn(view.solarize):
                values = [min(value, 255 - value) for value in range(256)]
                image = fn.lookup_table(
                    image, keys=list(range(256)), values=values, dtype=types.UINT8
                )
        return fn.crop_mirror_normalize(
            image,
            mean=[255 * value for value in MEAN],
            std=[255 * value for value in STD],
            mirror=fn.random.coin_flip(),
        )

    @dali.pipeline_def(enable_conditionals=True, exec_async=False, exec_pipelined=False)
    def define():
        data, label = fn.readers.file(files=files, labels=labels, shuffle_after_epoch=True)
        image = fn.decoders.image(data)
        return *[augment(image, view) for view in views], label

    pipeline = define(batch_size=BATCH, num_threads=WORKERS, device_id=None)
    pipeline.build()

    def run():
        for _ in range(len(samples) // BATCH):
            pipeline.run()

    return run


VIEW_RIVALS = {
    "albumentations": albumentations,
    "albumentations sending uint8": albumentations_in_uint8,
    "DALI": dali,
}
