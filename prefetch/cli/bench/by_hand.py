"""The work as a careful user writes it without this package, for the rows that need it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from prefetch import Timer
from prefetch.batch.tree import Tree
from prefetch.cli.data.datasets import MEAN, STD
from prefetch.cli.measure.workload import Workload
from prefetch.device import has_streams


class ByHand:
    def __init__(self, work: Workload) -> None:
        self.work = work
        mean, std = (255 * torch.tensor(s).view(3, 1, 1).to(work.device) for s in (MEAN, STD))
        self._mean, self._std = mean.to(work.dtype), std.to(work.dtype)
        self._shift, self._scale = -mean / std, 1 / std
        self._normalize: Callable[[Tensor], Tensor] | None = None
        if work.normalizes:
            self._normalize = min(self._three_passes, self._one_operator, key=self._seconds_of)

    @property
    def description(self) -> str:
        if self._normalize is None:
            return "no normalization"
        is_fused = self._normalize == self._one_operator
        return f"uint8 normalized by {'one addcmul' if is_fused else 'to, sub_ and div_'}"

    def loader(self, **settings: Any) -> Any:
        """The source at its best for every row but ours: pinned, and with no needless transpose."""
        work = self.work
        best: dict[str, Any] = {"pin_memory": has_streams(work.device)}
        if work.channels_last and not work.source.is_users:
            best["collate_fn"] = collate_channels_last
        return work.source.open(**best | settings)

    def finish(self, batch: Any, *, non_blocking: bool = True, normalize: bool = True) -> Any:
        """Move what is not on the device yet, and normalize, on the current stream."""
        work, tree = self.work, Tree(batch)
        non_blocking &= has_streams(work.device)  # unsafe on MPS
        leaves = [leaf.to(work.device, non_blocking=non_blocking) for leaf in tree.leaves]
        if self._normalize is not None:
            convert = self._normalize if normalize else self._cast
            for position in work.locate_images(tree):
                leaves[position] = convert(leaves[position])
        return tree.build(leaves)

    def _cast(self, images: Tensor) -> Tensor:
        work = self.work
        return images.to(work.dtype, memory_format=work.layout).contiguous(
            memory_format=work.layout
        )

    def _three_passes(self, images: Tensor) -> Tensor:
        return self._cast(images).sub_(self._mean).div_(self._std)

    def _one_operator(self, images: Tensor) -> Tensor:
        out = torch.empty_like(images, dtype=self.work.dtype, memory_format=self.work.layout)
        return torch.addcmul(self._shift, images, self._scale, out=out)

    def _seconds_of(self, normalize: Callable[[Tensor], Tensor]) -> float:
        work, best = self.work, math.inf
        images = work.images[0].to(work.device)
        if not work.source.is_users:
            images = images.contiguous(memory_format=work.layout)
        for _ in range(5):
            with Timer(work.device) as timer:
                normalize(images)
            best = min(best, timer.seconds)
        return best


def collate_channels_last(samples: list[tuple[Tensor, int]]) -> tuple[Tensor, Tensor]:
    """Stacks pixels in the order that a decoder leaves them in, which is a plain copy."""
    images, labels = default_collate([(image.permute(1, 2, 0), label) for image, label in samples])
    return images.permute(0, 3, 1, 2), labels
