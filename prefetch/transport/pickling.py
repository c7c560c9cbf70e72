"""Pickles a batch without the data of its tensors and large arrays."""

import io
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
from torch import Tensor

from prefetch.batch.leaves import is_dense
from prefetch.subclass import plain, with_metadata
from prefetch.transfer.copy_plan import SMALL_BYTES
from prefetch.transport.regions import empty


def dumps(batch: Any) -> tuple[bytes, list[Tensor], list[memoryview]]:
    """The pickle, and the tensors and the arrays' buffers that `loads` needs with it."""
    buffers: list[memoryview] = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        data = buffer.raw()
        if data.nbytes > SMALL_BYTES:
            buffers.append(data)
        return data.nbytes <= SMALL_BYTES

    file = io.BytesIO()
    pickler = _Pickler(file, 5, True, stays_in_pickle)
    pickler.tensors = []
    pickler.dump(batch)
    return file.getvalue(), pickler.tensors, buffers


def loads(pickled: bytes, tensors: dict[int, Tensor], buffers: list[Any]) -> Any:
    unpickler = _Unpickler(io.BytesIO(pickled), buffers=buffers)
    unpickler.tensors = tensors
    return unpickler.load()


class _Pickler(ForkingPickler):
    """Takes the plain CPU tensors out of the pickle. Torch's own reducers handle the others."""

    tensors: list[Tensor]

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if cls is np.ndarray and not value.flags.writeable:
            # The DataLoader's older pickle protocol delivers every array writable.
            return value.copy("K").__reduce_ex__(5)
        # By the class first: a subclass may compute its values on any look at an instance.
        if cls is not Tensor and (not issubclass(cls, Tensor) or self._pickles_itself(cls)):
            return NotImplemented
        if not (is_dense(value) and value.is_cpu):
            return NotImplemented
        if cls is not Tensor:
            return with_metadata, (plain(value), cls, vars(value))
        if not value.numel():
            return empty, (value.dtype, tuple(value.shape))
        self.tensors.append(value)
        return _Tensor, (len(self.tensors) - 1,)

    def _pickles_itself(self, cls: type[Tensor]) -> bool:
        hooks = ("__reduce_ex__", "__getstate__", "__setstate__")
        overrides = any(getattr(cls, hook) is not getattr(Tensor, hook) for hook in hooks)
        return overrides or cls in self.dispatch_table


class _Tensor:
    """The name under which a pickle asks for a tensor by its number."""


class _Unpickler(pickle.Unpickler):
    tensors: dict[int, Tensor]

    def find_class(self, module: str, name: str) -> Any:
        if name == _Tensor.__name__ and module == __name__:
            return self.tensors.__getitem__
        return super().find_class(module, name)
