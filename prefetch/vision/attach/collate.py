"""The wrapper round the user's `collate_fn`."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from torch.utils.data import get_worker_info

from prefetch.batch.tree import Tree
from prefetch.vision.context import active, count, timed
from prefetch.vision.floats.collate import count_in, materialize_images, pack_images
from prefetch.vision.patching import Function
from prefetch.vision.report import IMAGE_BATCHES, Delivery
from prefetch.vision.session import Session


class Receiver(Enum):
    """Who gets a batch next, which decides the form of its float images."""

    DEVICE = auto()  # uint8 pixels and their tables
    STAGES = auto()  # the same, but more of the user's code works on the batch before the device
    LOOP = auto()  # ordinary CPU tensors. Sending uint8 would move that work to the loop's thread
    LOOP_ON_DEVICE = auto()  # as for the device, which gets nothing else of the batch


@dataclass
class ImageCollate:
    """Runs the user's `collate_fn`, resolves the lazy images that it returns, and adds the report.

    A batch for the loop is not looked into until its process has met an image. So text and
    tensors are collated by the user's `collate_fn` alone, and sent by torch's own IPC.

    Attributes:
        address: Of the loader's `Totals`.
        collate_to_buffer: Does the same as this, and puts the batch in a shared buffer.
    """

    __wrapped__: Function
    address: str
    is_batched: bool
    receiver: Receiver
    collate_to_buffer: Function | None = None

    def __call__(self, samples: Any) -> Any:
        session = active.session
        if session is None or session.address != self.address:  # or read within another loader
            return self.__wrapped__(samples)
        if self.collate_to_buffer is not None and session.has_met_images():
            return self.collate_to_buffer(samples)
        with timed("collation"):
            size = len(samples) if self.is_batched and isinstance(samples, list | tuple) else 0
            batch = self.__wrapped__(samples)
            if self.receiver in (Receiver.DEVICE, Receiver.STAGES):
                tree, is_last = Tree(batch), self.receiver is Receiver.DEVICE
                size = size or count_in(tree)
                batch = pack_images(tree, session, size, is_last=is_last)
            elif session.has_met_images():
                count(IMAGE_BATCHES)
                batch, size = _for_loop(batch, session, size, self.receiver)
            elif not session.skip_unreadable:  # Skipped files are reported with any batch.
                session.report.stopwatch = None
                return batch
        session.stop_timing(size or 1)
        if get_worker_info() is None:
            return batch
        return Delivery(self.address, session.report.take(), batch)


def _for_loop(batch: Any, session: Session, size: int, receiver: Receiver) -> tuple[Any, int]:
    try:
        tree = Tree(batch)
    except ValueError:  # It contains itself, which the loop may not mind.
        session.tensors.batch_hides_parts = True
        return batch, size
    size = size or count_in(tree)
    if receiver is Receiver.LOOP_ON_DEVICE:
        if not tree.has_custom_to:  # Such an object may refuse tensors on several devices.
            return pack_images(tree, session, size), size
        session.report.paths["normalization", False, "the batch has a .to() of its own"] += size
    return materialize_images(tree, session), size
