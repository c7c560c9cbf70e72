"""A small table that stays on a device."""

import torch
from torch import Tensor

from prefetch.device import device_module, has_streams

# The kernel loads the constants of interleaved channels as vectors, so the table repeats them.
REPEATS = 16


class DeviceTable:
    """A table that is uploaded once, and stays valid on every stream whose queued work needs it."""

    def __init__(self, values: Tensor, device: torch.device) -> None:
        # Autograd refuses tensors that were made in inference mode.
        with torch.inference_mode(False):
            # The copy blocks, so no stream has to wait for it.
            self.values = values.to(device, copy=True)
        self._streams = (
            device_module(device) if has_streams(device) and not self.values.is_meta else None
        )

    def hold_for_current_stream(self) -> None:
        """Keep the allocator from recycling the table before this stream is done with it.

        The record lasts until the table is freed, so once for each stream is enough.
        """
        if self._streams is not None:
            self.values.record_stream(self._streams.current_stream(self.values.device))
