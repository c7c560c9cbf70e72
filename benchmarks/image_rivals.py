"""Other libraries' pipelines for a random resized crop and flip, to normalized float batches.

Each function takes an ImageFolder, and returns a function that runs one epoch on the CPU.
"""

import math
import random
import tempfile

import pytest
import torch

from benchmarks.photos import BATCH, MEAN, STD, WORKERS, epoch
from prefetch import Normalize


def timm(dataset):
    data = pytest.importorskip("timm.data")
    loader = data.create_loader(
        dataset,
        224,
        BATCH,
        is_training=True,
        color_jitter=None,
        interpolation="bilinear",
        num_workers=WORKERS,
        device=torch.device("cpu"),
    )
    return lambda: epoch(loader)


def spdl(dataset):
    """FFmpeg decodes, crops and scales on threads. SPDL does not normalize, so it borrows ours."""
    io, pipelines = pytest.importorskip("spdl.io"), pytest.importorskip("spdl.pipeline")
    normalize = Normalize(MEAN, STD)

    def decode(sample):
        area, aspect = random.uniform(0.08, 1), math.exp(random.uniform(-1, 1) * math.log(4 / 3))
        crop = (
            f"crop='min(iw,sqrt(iw*ih*{area * aspect}))':'min(ih,sqrt(iw*ih*{area / aspect}))'"
            f":'(iw-ow)*{random.random()}':'(ih-oh)*{random.random()}'"
        )
        flip = ",hflip" if random.random() < 0.5 else ""
        filters = f"{crop},scale=224:224:flags=bilinear,format=rgb24{flip}"
        return io.decode_packets(io.demux_image(sample[0]), filter_desc=filters)

    def run():
        pipeline = (
            pipelines.PipelineBuilder()
            .add_source(random.sample(dataset.samples, len(dataset)))
            .pipe(decode, concurrency=WORKERS)
            .aggregate(BATCH)
            .pipe(lambda frames: io.to_torch(io.convert_frames(frames)))
            .add_sink(3)
            .build(num_threads=WORKERS + 1)
        )
        with pipeline.auto_stop():
            count = sum(len(normalize(batch.permute(0, 3, 1, 2))) for batch in pipeline)
        assert count == len(dataset)  # SPDL drops the samples that fail

    return run


def dali(dataset):
    """Decodes only the crop."""
    dali = pytest.importorskip("nvidia.dali")
    files, labels = map(list, zip(*dataset.samples, strict=True))
    pipeline = dali.Pipeline(BATCH, num_threads=WORKERS, device_id=None)
    with pipeline:
        data, labels = dali.fn.readers.file(files=files, labels=labels, shuffle_after_epoch=True)
        images = dali.fn.decoders.image_random_crop(data, random_area=(0.08, 1.0))
        images = dali.fn.crop_mirror_normalize(
            dali.fn.resize(images, size=(224, 224)),
            mean=[255 * value for value in MEAN],
            std=[255 * value for value in STD],
            mirror=dali.fn.random.coin_flip(),
        )
        pipeline.set_outputs(images, labels)
    pipeline.build()

    def run():
        for _ in range(len(dataset) // BATCH):
            pipeline.run()

    return run


def ffcv(dataset):
    """From its own file, which holds JPEGs of quality 90. It borrows our `Normalize`."""
    ffcv = pytest.importorskip("ffcv")
    from ffcv import fields, transforms
    from ffcv.fields import decoders

    folder, normalize = tempfile.TemporaryDirectory(), Normalize(MEAN, STD)
    columns = {"image": fields.RGBImageField("jpg", jpeg_quality=90), "label": fields.IntField()}
    path = f"{folder.name}/photos.beton"
    ffcv.DatasetWriter(path, columns, num_workers=WORKERS).from_indexed_dataset(dataset)
    crop = decoders.RandomResizedCropRGBImageDecoder((224, 224))
    steps = [crop, transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    order = ffcv.loader.OrderOption.RANDOM
    loader = ffcv.Loader(path, BATCH, WORKERS, order=order, pipelines={"image": steps})

    def run(folder=folder):
        for images, _ in loader:
            normalize(images.permute(0, 3, 1, 2))

    return run


RIVALS = {"timm": timm, "SPDL": spdl, "DALI": dali, "FFCV": ffcv}
