"""The formula's constants on one device."""

import torch
from torch import Tensor

# Interleaved channels are read as vectors from a table that repeats them this often.
REPEATS = 16


class Constants:
    """Uploaded once, then valid on every stream for as long as queued work needs them."""

    def __init__(self, values: Tensor, device: torch.device) -> None:
        self.channels = values.shape[1]
        # The copy blocks, so no stream has to wait for it. Autograd refuses inference tensors.
        with torch.inference_mode(False):
            self.table = values.repeat(1, REPEATS).to(device)
        has_streams = device.type not in ("cpu", "mps", "meta")
        self._streams = torch.get_device_module(device) if has_streams else None

    def along(self, dim: int, ndim: int) -> tuple[Tensor, Tensor]:
        """`divisor` and `shift`, shaped to broadcast over a tensor whose channels are at `dim`."""
        shape = [self.channels if each == dim else 1 for each in range(ndim)]
        with torch.inference_mode(False):
            divisor, shift = self.table[:, : self.channels]
            return divisor.view(shape), shift.view(shape)

    def hold_for_current_stream(self) -> None:
        """Keep the allocator from recycling the table before this stream is done with it."""
        if self._streams is not None:
            self.table.record_stream(self._streams.current_stream(self.table.device))
