"""The last stretch: raw images become floats, on the device."""

import warnings
from typing import Any

import torch
from torch import Tensor

from prefetch.normalize import Normalize
from prefetch.subclass import plain
from prefetch.transfer.staging import Staged
from prefetch.vision.tensors.normalization import Normalization
from prefetch.vision.tensors.pending import image_at
from prefetch.vision.tensors.raw import RawImages, Recipe

_MAX_KINDS = 16  # statistics that change all the time must not pile up


class NormalizeRaw:
    """A loader's step on the device. The thread that iterates calls it, with every batch.

    The loader's own `Normalize` comes next, for its `images`. Where that only casts or changes the
    layout, this step writes the final form at once, and leaves it nothing to do.

    Attributes:
        path: Which implementation served the last batch.
    """

    def __init__(self, options: dict[str, Any], *, for_all_images: bool = False) -> None:
        self._dtype, self._channels_last = options.get("dtype"), options.get("channels_last", False)
        if self._dtype is not None and not getattr(self._dtype, "is_floating_point", False):
            self._dtype = None
        self._warns = options.get("max_value") is None
        self._is_followed = any(options.get(n) is not None for n in ("mean", "std", "max_value"))
        self._for_all_images = for_all_images
        self._normalizers: dict[tuple[Any, ...], Normalize] = {}
        self.path: str | None = None

    def __call__(self, leaves: list[Tensor], staged: Staged) -> None:
        for position, host in enumerate(staged.leaves):
            if type(host) is RawImages:
                is_named = self._for_all_images or position in staged.images
                leaves[position] = self._floats(plain(leaves[position]), host.recipe, is_named)

    def _floats(self, data: Tensor, recipe: Recipe, is_named: bool) -> Tensor:
        normalization = recipe.normalization
        if is_named and self._is_followed:
            self._warn_of_second_normalization(normalization)
        is_final = is_named and not self._is_followed
        dtype = (is_final and self._dtype) or normalization.dtype
        normalize = self._normalizer(normalization, dtype, is_final and self._channels_last)
        values = normalize(recipe.pixels(data))
        self.path = normalize.path
        if _needs_division(normalization):
            # By a tensor, as CUDA would multiply by a number's reciprocal.
            values.div_(torch.full((), normalization.max_value, dtype=dtype, device=values.device))
        for image, box, patch in recipe.patches_in(data):
            image_at(values, image)[box] = patch
        return values if recipe.kind is Tensor else values.as_subclass(recipe.kind)

    def _normalizer(
        self, normalization: Normalization, dtype: torch.dtype, channels_last: bool
    ) -> Normalize:
        key = normalization, dtype, channels_last
        if key not in self._normalizers:
            if len(self._normalizers) >= _MAX_KINDS:
                self._normalizers.clear()
            self._normalizers[key] = Normalize(
                normalization.mean,
                normalization.std,
                max_value=1 if _needs_division(normalization) else normalization.max_value,
                channel_dim=-3,
                dtype=dtype,
                channels_last=channels_last,
            )
        return self._normalizers[key]

    def _warn_of_second_normalization(self, normalization: Normalization) -> None:
        if self._warns and (normalization.max_value == 1 or not normalization.is_scaling):
            self._warns = False
            warnings.warn(
                f"The dataset's transform already computes {normalization}, and mean and std are "
                "applied on top of that. Leave them out: optimize finds the transform's own.",
                stacklevel=2,
            )


def _needs_division(normalization: Normalization) -> bool:
    """`ToTensor` alone also serves for masks, whose values get compared: no bit may differ."""
    return normalization.is_scaling and normalization.divides and normalization.max_value != 1
