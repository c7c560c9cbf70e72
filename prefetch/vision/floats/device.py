"""Makes floats of a batch's uint8 images, on the device."""

from typing import Any

from torch import Tensor

from prefetch.normalize.layout import CHANNELS_LAST
from prefetch.normalize.lookup import Lookup, by_operators
from prefetch.subclass import plain
from prefetch.transfer.staging import Staged
from prefetch.vision.floats.collate import Packing, RawImages
from prefetch.vision.floats.table import image_at
from prefetch.vision.report import NORMALIZED, Totals


def loader_normalizes(options: dict[str, Any]) -> bool:
    """Whether these options of a `PrefetchLoader` make it compute, beyond a cast or a layout."""
    return any(options.get(name) is not None for name in ("mean", "std", "max_value"))


class NormalizeRaw:
    """Replaces each `RawImages` with its floats. The iterating thread calls it for every batch.

    The loader's own `Normalize` comes next, for its `images`. Where that only casts or changes the
    layout, this step writes the final form at once, and leaves it nothing to do.
    """

    def __init__(
        self, options: dict[str, Any], totals: Totals, *, for_all_images: bool = False
    ) -> None:
        self._dtype, self._channels_last = options.get("dtype"), options.get("channels_last", False)
        if not getattr(self._dtype, "is_floating_point", False):
            self._dtype = None
        self._totals, self._assumes_range = totals, options.get("max_value") is None
        self._is_followed = loader_normalizes(options)
        self._for_all_images = for_all_images
        self._lookup = Lookup()

    @property
    def path(self) -> str | None:
        """Which implementation served the last batch."""
        return self._lookup.path

    def __call__(self, leaves: list[Tensor], staged: Staged) -> None:
        for position, host in enumerate(staged.leaves):
            if type(host) is RawImages:
                is_named = self._for_all_images or position in staged.images
                leaves[position] = self._floats(plain(leaves[position]), host.packing, is_named)
            elif self._is_followed and position in staged.images and host.is_floating_point():
                self._refuse_twice(self._totals.has_counted(NORMALIZED))

    def _floats(self, data: Tensor, packing: Packing, is_named: bool) -> Tensor:
        (pixels, extras), table = packing.split(data), packing.table
        if is_named and self._is_followed:
            self._refuse_twice(table.scale != 1)
        is_final = is_named and not self._is_followed
        dtype = (is_final and self._dtype) or table.dtype
        channels_last = is_final and self._channels_last
        if packing.is_mixed:
            values = pixels.new_empty(pixels.shape, dtype=dtype)
            by_operators(pixels, extras.pop().to(dtype).view(*pixels.shape[:-2], 256), values)
            if channels_last and values.ndim in CHANNELS_LAST:
                values = values.contiguous(memory_format=CHANNELS_LAST[values.ndim])
        else:
            values = self._lookup(pixels, table.cast(dtype), channels_last=channels_last)
        for (image, box), patch in zip(packing.boxes, extras, strict=True):
            image_at(values, image)[box] = patch
        return values if packing.kind is Tensor else values.as_subclass(packing.kind)

    def _refuse_twice(self, is_normalized: bool) -> None:
        if is_normalized and self._assumes_range:
            raise ValueError(
                "mean and std are for values from 0 to 1, but the dataset's transform has already "
                "normalized or scaled the images. Leave them out: optimize finds the transform's "
                "own. To apply them on top of it, pass max_value=1 too."
            )
