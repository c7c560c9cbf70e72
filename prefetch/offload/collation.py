"""Only torch's own collation does the same to uint8 images as to normalized ones."""

from collections.abc import Sequence
from typing import Any

from torch.utils.data import DataLoader, default_collate, default_convert

from prefetch.batch import naming
from prefetch.batch.tree import Tree
from prefetch.offload.obstacles import refusal
from prefetch.torch_private import collate_table, is_torchs_own


def check_collate_fn(loader: DataLoader[Any]) -> None:
    default = default_convert if loader.batch_sampler is None else default_collate
    if loader.collate_fn is not default:
        raise ValueError(_refusal(loader.collate_fn, "the custom collate_fn {}"))


def check_extensions(sample: Any, images: Sequence[str]) -> None:
    """Refuse the program's additions to `default_collate` for the images or their containers."""
    for kind, collate in collate_table().items():
        if is_torchs_own(collate):
            continue
        for name, field in naming.walk(naming.whole(Tree(sample))):
            has_images = not name or any(f"{image}.".startswith(f"{name}.") for image in images)
            if has_images and isinstance(field.value, kind):
                raise ValueError(_refusal(collate, "{}, in default_collate_fn_map,"))


def _refusal(collate: Any, subject: str) -> str:
    name = getattr(collate, "__name__", type(collate).__name__)
    return refusal(
        f"{subject.format(name)} would get uint8 images, which changes the meaning of padding "
        "and mixing"
    )
