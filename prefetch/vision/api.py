"""`optimize`, and its strict form."""

import os
from collections.abc import Iterable
from typing import Any, get_args

from torch.utils.data import DataLoader

from prefetch.device import DeviceLike
from prefetch.loader import PrefetchLoader
from prefetch.normalize import Normalize
from prefetch.source import traits
from prefetch.vision.extension import Vision
from prefetch.vision.loaders import is_timms
from prefetch.vision.obstacles import refusal
from prefetch.vision.session import Fidelity
from prefetch.vision.trial import try_out

_FOUND = ("mean", "std", "max_value", "channel_dim", "images")


def optimize(
    loader: Iterable[Any],
    device: DeviceLike = None,
    *,
    fidelity: Fidelity = "exact",
    cache: bool | str | os.PathLike[str] = False,
    cache_size: int | str | None = None,
    **options: Any,
) -> PrefetchLoader:
    """Wrap `loader` in a `PrefetchLoader`, and speed up the image work in its workers.

    It takes any loader and does not change it. Decoding and resizing get faster, images cross to
    `device` as uint8, and the random draws stay the same. `stats.paths` says what applies.

    Args:
        device: None is `get_device()`, or the device of a loader from timm's `create_loader`.
        fidelity: "exact" gives the loader's own batches, bit for bit. "close" also allows kernels
            that are within one level. "draft" also decodes large images at a reduced scale.
        cache: Keep decoded images for later epochs: True for this job, or a folder to keep them in.
        cache_size: The most that the cache may take, in bytes or as a text such as "40GB".
        options: Those of `PrefetchLoader`.
    """
    if device is None and is_timms(loader):
        device = getattr(loader, "device")  # noqa: B009
    options = loader_options(fidelity=fidelity, cache=cache, cache_size=cache_size, **options)
    return PrefetchLoader(loader, device, **options)


def loader_options(
    *,
    fidelity: Fidelity = "exact",
    cache: bool | str | os.PathLike[str] = False,
    cache_size: int | str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """`optimize`'s options as those of a `PrefetchLoader`. Call it once for each loader."""
    from prefetch.vision.cache import open_cache

    if fidelity not in get_args(Fidelity):
        raise ValueError(f"fidelity must be 'exact', 'close' or 'draft', not {fidelity!r}.")
    extension = Vision(fidelity, open_cache(cache, cache_size), options)
    if cache and cache is not True:  # a copy may be made in another working directory
        cache = os.path.abspath(os.path.expanduser(cache))
    extension.function = "optimize"
    extension.arguments = {"fidelity": fidelity, "cache": cache, "cache_size": cache_size}
    return options | {"_extension": extension}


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
    options = _strict_options(**options)
    try_out(loader)
    return PrefetchLoader(loader, device, **options)


def _strict_options(**options: Any) -> dict[str, Any]:
    if given := [name for name in _FOUND if options.pop(name, None) is not None]:
        raise TypeError(
            f"normalize_on_device finds {' and '.join(given)} in the dataset's transform. Leave "
            "that out, or choose it yourself with PrefetchLoader(loader, mean=..., std=...)."
        )
    # These two apply to every image, in whichever field it is.
    form = {name: options.pop(name) for name in list(options) if name in ("dtype", "channels_last")}
    Normalize(max_value=255, **form)  # checks them
    extension = Vision("exact", None, form, strict=True)
    extension.function, extension.arguments = "normalize_on_device", form
    return options | {"_extension": extension}


def options_for(function: str, options: dict[str, Any]) -> dict[str, Any]:
    """The options of a `PrefetchLoader`, from those of the public function of that name."""
    if function == "PrefetchLoader":
        return options
    return (loader_options if function == "optimize" else _strict_options)(**options)
