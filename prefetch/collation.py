"""The table by which `default_collate` treats each type."""

from typing import Any

from torch.utils.data import default_collate


def collate_table() -> dict[Any, Any]:
    """Torch's documented way to extend collation, which has no public import path."""
    from torch.utils.data._utils.collate import default_collate_fn_map

    return default_collate_fn_map


def is_torchs_own(entry: object) -> bool:
    return getattr(entry, "__module__", None) == default_collate.__module__
