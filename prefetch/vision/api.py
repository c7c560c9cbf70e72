"""`optimize`, its strict form, and `enable`."""

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

from torch.utils.data import DataLoader

from prefetch.device import DeviceLike, parse_device
from prefetch.loader import PrefetchLoader
from prefetch.source import traits
from prefetch.vision.attach.attachment import Attachment
from prefetch.vision.attach.extension import loader_options, strict_options
from prefetch.vision.attach.scope import Scope
from prefetch.vision.attach.trial import try_out
from prefetch.vision.floats.obstacles import refusal
from prefetch.vision.options import AUTO, Fidelity, Options


def optimize(
    loader: Iterable[Any],
    device: DeviceLike = None,
    *,
    fidelity: Fidelity = "exact",
    cache: bool | str | os.PathLike[str] = False,
    cache_size: int | str | None = None,
    threads: int | None = None,
    skip_unreadable: int = 0,
    **options: Any,
) -> PrefetchLoader:
    """Wrap `loader` in a `PrefetchLoader`, and speed up the image work in its workers.

    It takes any loader, also one that runs DataLoaders inside, and does not change it. Decoding
    and augmenting get faster, images cross to `device` as uint8, and the random draws stay the
    same. `stats.paths` says what applies. An optimized loader's original gets the new options.

    A loader that Accelerate has prepared must stay on top, to see where an epoch ends. So that
    one is changed in place, and returned.

    Args:
        device: None is `get_device()`, or the device of timm's or Accelerate's loader.
        fidelity: "exact" gives the loader's own batches, bit for bit. "close" also allows kernels
            that are within one level. "draft" also decodes large images at a reduced scale.
        cache: Keep decoded images: True until the process ends, or a folder to keep them in.
        cache_size: The most that the cache may take, in bytes or as a text such as "40GB".
        threads: How many compute images in each loading process. None is its share of the cores.
        skip_unreadable: How many files may fail to read or decode. Other samples take their place.
        options: Those of `PrefetchLoader`.
    """
    options |= vars(Options(fidelity, cache, cache_size, threads, skip_unreadable))
    if type(loader) is PrefetchLoader and loader._extension.function == "optimize":
        loader = loader.loader
    if traits.is_accelerate_loader(loader):
        from prefetch.integrations import accelerate  # which imports Accelerate

        return accelerate.optimize_prepared(loader, device, options)
    if device is None and traits.is_timm_loader(loader):
        device = getattr(loader, "device")  # noqa: B009
    return PrefetchLoader(loader, device, **loader_options(**options))


def enable(
    *,
    device: DeviceLike = None,
    fidelity: Fidelity = "exact",
    cache: bool | str | os.PathLike[str] = False,
    cache_size: int | str | None = None,
    threads: int | None = None,
    skip_unreadable: int = 0,
) -> AbstractContextManager[object]:
    """Speed up every DataLoader of images that starts from now on, or within a `with` block.

    Args:
        device: Where images go, on the side stream. "auto" is `get_device()` as each loader starts.
            All else in a batch stays as it is. With None, so do the images, and nothing is read
            ahead.
        fidelity, cache, cache_size, threads, skip_unreadable: Those of `optimize`.
    """
    if device is not None and device != AUTO and type(device) is not int:
        parse_device(device)  # To ask whether it is there would start the driver too early.
    options = Options(fidelity, cache, cache_size, threads, skip_unreadable)
    Attachment(options)  # checks the cache's options now, rather than inside a trainer
    return Scope(options, device=device).open()


def normalize_on_device(
    loader: DataLoader[Any], device: DeviceLike = None, **options: Any
) -> PrefetchLoader:
    """The strict form of `optimize`: the workers send uint8, `device` normalizes, and no more.

    The pixels are the loader's own, and neither it nor its dataset is changed. `options` go to
    `PrefetchLoader`.

    Raises:
        ValueError: The normalization cannot move. This call tries a sample of each part of the
            dataset, and the workers check every batch.
    """
    if not traits.can_copy(loader):
        kind = type(loader).__name__
        raise TypeError(
            refusal(f"it copies a DataLoader that iterates as torch's does, and this is a {kind}")
        )
    options = strict_options(**options)
    try_out(loader)
    return PrefetchLoader(loader, device, **options)
