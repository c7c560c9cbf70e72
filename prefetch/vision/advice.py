"""The one change that is most likely to make a sample cheaper, given where its time goes."""

from collections.abc import Mapping

import torch

from prefetch.compiled.linking import NO_NUMBA
from prefetch.device import has_streams
from prefetch.stats.figures import CacheFigures
from prefetch.vision.cache.cache import FULL
from prefetch.vision.formats import jpeg
from prefetch.vision.kernels import COMPILING
from prefetch.vision.options import Fidelity
from prefetch.vision.plan import Operation, Resize
from prefetch.vision.report import DATASET, PathState

_LARGE_PHOTO_SECONDS = 0.015  # to decode about two megapixels

_FOR_KERNELS = {
    NO_NUMBA: "pip install numba, for the kernels that resize, blur and change colours faster",
    COMPILING: "nothing yet: the kernels are still compiling, which they do once on each machine",
}
_FOR_STAGES = {
    Resize.name: "resize less: store smaller images, or crop before resizing",
    "reading": (
        "use more workers than cores, as they wait for files, or move those to a faster disk"
    ),
    DATASET: (
        "speed up the dataset's own code. If it waits for a disk or the network, use more "
        "workers than cores"
    ),
    "cache": (
        "if this lasts beyond the epoch that fills the cache, put it on a faster disk, or "
        "choose a cache_size that fits in memory"
    ),
}


def advise(
    times: Mapping[str, float],
    states: Mapping[str, PathState],
    cache: CacheFigures | None,
    fidelity: Fidelity,
    device: torch.device,
) -> str | None:
    if not times:
        return None
    largest = max(times, key=times.__getitem__)
    kernels = states.get("kernels", PathState(1))
    is_operation = any(largest == kind.name for kind in Operation.__subclasses__())
    if is_operation and not kernels.share and kernels.obstacle in _FOR_KERNELS:
        return _FOR_KERNELS[kernels.obstacle]
    if largest in _FOR_STAGES:
        return _FOR_STAGES[largest]
    if largest == "decoding":
        return _less_decoding(times[largest], states, cache, fidelity)
    if largest == "GaussianBlur" and fidelity == "exact" and "kernels" in states:
        return 'fidelity="close", which runs the GaussianBlur of torchvision within one level'
    advice = f"make {largest} cheaper, or apply it less often"
    if largest == "collation":
        advice = "make collate_fn cheaper"
    if has_streams(device):
        advice += ", or do its work on the device for the whole batch, in transform="
    return advice


def _less_decoding(
    seconds: float, states: Mapping[str, PathState], cache: CacheFigures | None, fidelity: Fidelity
) -> str:
    # The kernel decodes a baseline file's crop sooner than libjpeg-turbo decodes a draft.
    is_librarys = states["decode"].how == jpeg.BY_LIBRARY
    if is_librarys and seconds > _LARGE_PHOTO_SECONDS and fidelity != "draft":
        return 'fidelity="draft", which decodes large photos at a reduced scale before a resize'
    if cache is None:
        return "cache=True, so that later epochs decode nothing"
    if states["cache"].share < 1 and states["cache"].obstacle != FULL:
        return "remove what blocks the cache, as named below"
    if states["cache"].obstacle == FULL:
        return "a larger cache_size, as the cache is full; or store smaller images"
    if cache.packed and cache.hits:
        return "a cache_size with room for raw pixels, about six times the files' bytes"
    return "nothing yet: the cache is filling, and will serve these images in the next epoch"
