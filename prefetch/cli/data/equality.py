"""Comparing two batches, with none of the code that moves them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def difference(got: Any, wanted: Any, where: str = "batch") -> str | None:
    """The first difference in type or value. Devices may differ, and arrays may become tensors."""
    if isinstance(wanted, np.ndarray) and isinstance(got, Tensor):
        got = got.detach().cpu().numpy()
    if type(got) is not type(wanted):
        return f"{where} is a {type(got).__name__}, not a {type(wanted).__name__}"
    ours, theirs = _parts(got), _parts(wanted)
    if ours is None or theirs is None:
        return None if _is_equal(got, wanted) else f"{where} has other values"
    if list(ours) != list(theirs):
        return f"{where} has the fields {list(ours)}, not {list(theirs)}"
    found = (difference(ours[key], theirs[key], f"{where}.{key}") for key in theirs)
    return next(filter(None, found), None)


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Tensor):
        return dict(enumerate(value.unbind())) if value.is_nested else None
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, np.ndarray):
        return dict(enumerate(value.flat)) if value.dtype == object else None
    if isinstance(value, type):
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "to_dict"):  # graphs, whose attributes refer back to them
        return dict(value.to_dict())
    if type(value).__eq__ is not object.__eq__ and not hasattr(value, "to"):
        return None
    slots = getattr(value, "__slots__", ())
    attributes = {name: getattr(value, name, None) for name in slots}
    attributes |= getattr(value, "__dict__", {})
    return {name: part for name, part in attributes.items() if not name.startswith("__")} or None


def _is_equal(got: Any, wanted: Any) -> bool:
    try:
        if isinstance(wanted, Tensor):
            torch.testing.assert_close(got.cpu(), wanted.cpu(), rtol=0, atol=0, equal_nan=True)
        elif isinstance(wanted, np.ndarray | float):
            np.testing.assert_array_equal(got, wanted, strict=True)  # NaN equals NaN here
        else:
            return bool(got == wanted)
    except AssertionError:
        return False
    return True
