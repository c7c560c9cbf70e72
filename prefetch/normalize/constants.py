"""The formula's constants on one device."""

from typing import Any

import torch
from torch import Tensor

from prefetch.device import has_streams, stream_getter

# The kernel loads the constants of interleaved channels as vectors, so the table repeats them.
REPEATS = 16


class Constants:
    """Uploaded once, then valid on every stream for as long as queued work needs them."""

    def __init__(self, values: Tensor, device: torch.device) -> None:
        self.channels = values.shape[1]
        # Autograd refuses tensors that were made in inference mode.
        with torch.inference_mode(False):
            # The copy blocks, so no stream has to wait for it.
            self.table = values.repeat(1, REPEATS).to(device)
            _, self.shift, self.divisor = self.table[:, : self.channels]
        self._current_stream = None
        if has_streams(device) and not self.table.is_meta:
            self._current_stream = stream_getter(device)
        self._held_for: Any = None

    def hold_for_current_stream(self) -> None:
        """Keep the allocator from recycling the table before this stream is done with it."""
        if self._current_stream is not None:
            stream = self._current_stream()
            if stream is not self._held_for:  # a record lasts until the memory is freed
                self.table.record_stream(stream)
                self._held_for = stream
