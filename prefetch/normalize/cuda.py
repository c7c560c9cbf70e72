"""Runs the Triton kernel where it applies, and says why where it does not."""

import importlib.util
import warnings

import torch
from torch import Tensor

from prefetch.forking import fork_safe_lock
from prefetch.normalize.device_table import REPEATS, DeviceTable
from prefetch.normalize.layout import ALIGNMENT, Blocks, Relaunch
from prefetch.torch_private import cuda_index_getter, cuda_stream_handle_getter

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_TARGETS = {  # for each type of source
    torch.uint8: (*_FLOATS, torch.float64),
    **dict.fromkeys((*_FLOATS, torch.uint16, torch.int8, torch.int16, torch.int32), _FLOATS),
}
# The kernel is unrolled over the channels, and takes a column of the table for each.
_MAX_CHANNELS = REPEATS


class Replay:
    """The kernel's launch for one shape, layout, dtype and device, without Triton's dispatch."""

    def __init__(self, relaunch: Relaunch, target: Tensor, table: DeviceTable) -> None:
        self._relaunch = relaunch
        self._table = table  # the launch holds only its address
        self._shape, self._strides = tuple(target.shape), target.stride()
        self._dtype, self._device, self._index = target.dtype, target.device, target.get_device()
        self._current_index, self._handle_on = cuda_index_getter(), cuda_stream_handle_getter()
        self._held_for: int | None = None

    def __call__(self, source: Tensor) -> Tensor | None:
        """The result, or None if this call has to take the general path."""
        address = source.data_ptr()
        if address % ALIGNMENT or source.is_neg() or self._current_index() != self._index:
            return None
        stream = self._handle_on(self._index)
        if stream != self._held_for:
            self._table.hold_for_current_stream()
            self._held_for = stream
        target = torch.empty_strided(
            self._shape, self._strides, dtype=self._dtype, device=self._device
        )
        self._relaunch(stream, address, target.data_ptr())
        return target


class Launcher:
    """Launches through Triton. Once that has failed in this process, `failure` says why."""

    def __init__(self) -> None:
        self.failure: str | None = None
        # Triton lets a second thread launch a kernel that the first has not finished loading.
        self._lock = fork_safe_lock()

    def launch(
        self, source: Tensor, target: Tensor, table: DeviceTable, blocks: Blocks
    ) -> Replay | str | None:
        """Fill `target`, and return a replay if there can be one. Or say why it was not filled."""
        if target.dtype not in _TARGETS.get(source.dtype, ()):
            return f"no kernel from {source.dtype} to {target.dtype}"
        if blocks.channels > _MAX_CHANNELS:
            return f"more than {_MAX_CHANNELS} channels"
        with self._lock:
            if self.failure:
                return self.failure
            try:
                from prefetch.normalize.kernel import launch

                # Triton launches on the current device, whichever one the tensors are on.
                with torch.cuda.device(source.get_device()):
                    relaunch = launch(source, target, table.values, blocks)
                return None if relaunch is None else Replay(relaunch, target, table)
            except Exception as error:  # no compiler, no headers, an old GPU: each has its own type
                is_installed = importlib.util.find_spec("triton") is not None
                problem = "failed to build the kernel" if is_installed else "is not installed"
                self.failure = f"Triton {problem}"
                warnings.warn(
                    f"{self.failure}, so torch operators normalize the images, which may be "
                    f"slower. The cause: {type(error).__name__}: {error}",
                    stacklevel=2,
                )
                return self.failure


launcher = Launcher()
