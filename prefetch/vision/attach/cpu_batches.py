"""Collation for a loader that other code iterates, and which must give ordinary CPU tensors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.utils.data import get_worker_info

from prefetch.batch.tree import Tree
from prefetch.transport.stacking import batch_memory
from prefetch.vision.attach import loading
from prefetch.vision.context import active, count
from prefetch.vision.floats import collate
from prefetch.vision.floats.table import Floats
from prefetch.vision.floats.tensor import floats_of, realize
from prefetch.vision.session import Session

IMAGE_BATCHES = "batches since the first image"


@dataclass
class OnceImagesAppear:
    """A `collate_fn` that is the user's own until its process meets an image, and then ours.

    So batches of text or tensors are not looked into, and take torch's way to the loop.

    Attributes:
        send: Calls `ours`, and puts the batch in a shared buffer if there is one.
        session: That of a loader without workers, which may also be read within another's.
    """

    __wrapped__: Callable[[Any], Any]
    ours: loading.Collate
    send: Callable[[Any], Any]
    session: Session | None
    has_images: bool

    def __call__(self, samples: Any) -> Any:
        session = active.session
        if session is None or self.session not in (None, session):
            return self.__wrapped__(samples)
        # Skipped files are reported with a batch, whatever they hold.
        if self._has_met_images(session) or session.skip_unreadable:
            return self.send(samples)
        batch = self.__wrapped__(samples)
        if self._has_met_images(session):  # The user's `collate_fn` has decoded them.
            return replace(self.ours, __wrapped__=_with_real_floats, is_batched=False)(batch)
        return batch

    def _has_met_images(self, session: Session) -> bool:
        self.has_images = self.has_images or bool(
            session.images.images
            or session.tensors.lazy_tensors
            or any(path not in ("read_ahead", "normalization") for path, *_ in session.report.paths)
        )
        if self.has_images:
            count(IMAGE_BATCHES)
        return self.has_images


@dataclass
class WithRealFloats:
    """A `collate_fn` that computes the lazy images of its batch, straight into the shared buffer.

    Sending uint8 would move that work to the training loop's thread.
    """

    __wrapped__: Callable[[Any], Any]

    def __call__(self, samples: Any) -> Any:
        return _with_real_floats(self.__wrapped__(samples))


def _with_real_floats(batch: Any) -> Any:
    tree = Tree(batch)
    real = {}
    for leaf in tree.leaves:
        if id(leaf) not in real and (floats := floats_of(leaf)) is not None:
            # Without workers it stays the same tensor, which the dataset may share with the loop.
            real[id(leaf)] = _to_send(leaf, floats) if get_worker_info() else realize(leaf, "to")
    return collate.with_leaves(tree, real)


def _to_send(lazy: Any, floats: Floats) -> Tensor:
    layout = floats.empty("meta")
    values = batch_memory((layout.numel(),), layout.dtype).as_strided(layout.shape, layout.stride())
    floats.write_into(values)
    return values if lazy._kind is Tensor else values.as_subclass(lazy._kind)
