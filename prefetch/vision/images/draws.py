"""`RandomResizedCrop`'s random draws, with the same results in a third of the time.

Torchvision makes about ten small tensors for them, which is a tenth of the time of a cached sample.
"""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import torch

from prefetch.vision.images.lazy_image import view_of
from prefetch.vision.record.patching import Route

_ATTEMPTS = 10


class _Cells(threading.local):
    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.real = torch.empty(1, dtype=torch.float32, device="cpu")
            self.whole = torch.empty(1, dtype=torch.int64, device="cpu")


_cells = _Cells()


@functools.lru_cache(maxsize=64)
def _logarithms(low: float, high: float) -> list[float]:
    return torch.tensor([low, high], device="cpu").log().tolist()


def _random_box(original: Callable[..., Any], img: Any, scale: Any, ratio: Any) -> Any:
    """Top, left, height and width."""
    if view_of(img) is None or torch.get_default_dtype() is not torch.float32 or len(ratio) != 2:
        return original(img, scale, ratio)
    (width, height), real, whole = img.size, _cells.real, _cells.whole
    for _ in range(_ATTEMPTS):
        area = height * width * real.uniform_(scale[0], scale[1]).item()
        aspect = real.uniform_(*_logarithms(*ratio)).exp_().item()
        columns, rows = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < columns <= width and 0 < rows <= height:
            top = whole.random_(0, height - rows + 1).item()
            return top, whole.random_(0, width - columns + 1).item(), rows, columns
    # The largest centre crop that has an allowed aspect ratio.
    rows = round(width / min(ratio)) if width / height < min(ratio) else height
    columns = round(height * max(ratio)) if width / height > max(ratio) else width
    return (height - rows) // 2, (width - columns) // 2, rows, columns


ROUTES = (Route("torchvision.transforms.transforms", "RandomResizedCrop.get_params", _random_box),)
