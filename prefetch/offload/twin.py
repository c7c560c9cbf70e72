"""Loading from the user's dataset with other transforms, without changing it."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from torch.utils.data import Dataset

from prefetch.offload.obstacles import is_deferring
from prefetch.offload.steps import stand_in_for

TRANSFORMS = ("transform", "transforms")


class _Twin:
    def __init_subclass__(cls) -> None:
        """The dataset's own might enter the twin's class in a registry, in place of the user's."""

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if not is_deferring():
            return value
        if name in TRANSFORMS:
            return stand_in_for(value)
        if name == "datasets" and type(value) in (list, tuple):
            return _Twins(value)
        return twin(value) if is_dataset(value) else value

    def __del__(self) -> None:
        """The files that the dataset's own `__del__` would close are still in use."""


class _Twins(Sequence[Any]):
    def __init__(self, datasets: Sequence[Any]) -> None:
        self._datasets = datasets

    def __len__(self) -> int:
        return len(self._datasets)

    def __getitem__(self, index: Any) -> Any:
        found = self._datasets[index]
        return _Twins(found) if isinstance(index, slice) else twin(found)


def is_dataset(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):  # whose items no twin could share
        return False
    if isinstance(value, Dataset):
        return True
    attributes = getattr(value, "__dict__", ()) if hasattr(type(value), "__getitem__") else ()
    return any(name in attributes for name in TRANSFORMS)


def twin(dataset: Any, attributes: dict[str, Any] | None = None) -> Any:
    """An object like `dataset` whose transforms, and its inner datasets', can be deferred.

    It has the very same attributes unless given others. A copy would go stale when the user
    assigns to the dataset, and would lose what the dataset counts from epoch to epoch.
    """
    if isinstance(dataset, _Twin) or not is_dataset(dataset):
        return dataset
    other: Any = object.__new__(_twin_class(dataset.__class__))
    object.__setattr__(other, "__dict__", vars(dataset) if attributes is None else attributes)
    return other


@cache
def _twin_class(cls: type) -> type:
    return type(cls.__name__, (_Twin, cls), {"__module__": cls.__module__})
