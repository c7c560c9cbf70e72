"""Plain data and RNGs as bytes, in a pickle whose loading calls only the functions named here."""

import io
import pickle
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from prefetch.source.generators import is_rng, rng_state, set_rng_state

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_CLASSES = (bool, int, float, complex, str, bytes, list, tuple, set, dict, range, slice)
_COLLECTIONS = (OrderedDict, Counter, defaultdict, deque)


def dumps(value: Any) -> bytes:
    """Pickle `value`, with equal bytes for equal values. Raises TypeError if `loads` would fail."""
    file = io.BytesIO()
    pickler = _Pickler(file, 5)
    pickler.fast = True  # no memo, which would make the bytes depend on object identity
    pickler.dump(value)
    return file.getvalue()


def loads(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


def is_portable_rng(value: Any) -> bool:
    """Whether it is an RNG that any process can read, and that `loads` can make again."""
    if type(value) is torch.Generator:
        return value.device.type == "cpu"
    is_numpys = is_rng(value) and type(value) is not random.Random
    return rng_state(value)["bit_generator"] in _BIT_GENERATORS if is_numpys else is_rng(value)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Reduce all but numbers, strings and built-in containers to the allowed functions."""
        kind = type(value)
        if kind in (*_COLLECTIONS, complex, range, slice) or id(value) in _NAMED_IDS:
            return NotImplemented
        if isinstance(value, np.number | np.bool_):  # there may be millions, and `np.save` is slow
            return _scalar, (value.dtype.str, value.tobytes())
        if is_rng(value):
            device = str(value.device) if kind is torch.Generator else None
            return _rng, (kind.__name__, device, rng_state(value))
        if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
            file = io.BytesIO()
            np.save(file, _narrowed(value), allow_pickle=False)
            return _array, (
                file.getvalue(),
                value.dtype.kind in "iu" and value.dtype.str,
                kind is np.ndarray,
            )
        if kind is torch.Tensor and _is_array(value):
            return _tensor, (value.numpy(),)
        return _by_torch, (_saved_by_torch(value),)


def _narrowed(array: Any) -> Any:
    """Large int64 arrays as int32 where they fit, which halves a saved permutation."""
    is_wide = array.dtype == np.int64 and array.size > 1000
    return (
        array.astype(np.int32)
        if is_wide and np.abs(array).max() < 2**31 and array.min() >= 0
        else array
    )


def _is_array(tensor: torch.Tensor) -> bool:
    dtypes = (torch.uint8, torch.int32, torch.int64, torch.float32, torch.float64, torch.bool)
    is_plain = tensor.is_cpu and tensor.layout == torch.strided and not tensor.requires_grad
    return is_plain and tensor.dtype in dtypes


def _saved_by_torch(value: Any) -> bytes:
    file = io.BytesIO()
    try:
        torch.save(value, file)
        _by_torch(file.getvalue())
    except Exception as error:
        name = getattr(value, "__qualname__", type(value).__qualname__)
        raise TypeError(
            f"The state of the loader or its sampler holds a {name}, which could not be loaded "
            "without running its code. Have state_dict() return plain data, arrays and tensors, "
            "or allow the class with torch.serialization.add_safe_globals, in both programs."
        ) from error
    return file.getvalue()


# The names of these five are part of the saved format.


def _rng(kind: str, device: str | None, state: Any) -> Any:
    rng: Any = random.Random(0)
    if device is not None:
        rng = torch.Generator(device)
    elif kind != "Random":
        name = _BIT_GENERATORS[_BIT_GENERATORS.index(state["bit_generator"])]
        wrap = np.random.Generator if kind == "Generator" else np.random.RandomState
        rng = wrap(getattr(np.random, name)(0))
    set_rng_state(rng, state)
    return rng


def _array(data: bytes, integer_type: Any, is_array: bool) -> Any:
    array = np.load(io.BytesIO(data), allow_pickle=False)
    array = array.astype(integer_type, copy=False) if integer_type else array
    return array if is_array else array[()]


def _scalar(dtype: str, data: bytes) -> np.generic:
    return np.frombuffer(data, dtype)[0]


def _tensor(array: Any) -> torch.Tensor:
    return torch.from_numpy(array)


def _by_torch(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=True)


_NAMED: tuple[Callable[..., Any], ...] = (
    *_CLASSES,
    *_COLLECTIONS,
    _rng,
    _array,
    _scalar,
    _tensor,
    _by_torch,
)
_NAMED_IDS = frozenset(map(id, _NAMED))


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = next((named for named in _NAMED if named.__name__ == name), None)
        if found is None:
            raise pickle.UnpicklingError(f"{module}.{name} is not plain data.")
        if found in _CLASSES:
            return found
        return lambda *arguments: found(*arguments)  # a pickle can set attributes of what it gets
