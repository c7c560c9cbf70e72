"""The extension that `optimize` gives a `PrefetchLoader`."""

import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from prefetch.batch.tree import Tree
from prefetch.extension import Extension, Unfinished
from prefetch.normalize import Normalize
from prefetch.source import traits
from prefetch.stats.figures import CacheFigures
from prefetch.transfer.staging import Staged
from prefetch.vision.advice import advise
from prefetch.vision.attach import loaders
from prefetch.vision.attach.attachment import Attachment
from prefetch.vision.attach.collate import Receiver
from prefetch.vision.attach.scope import Scope
from prefetch.vision.context import current
from prefetch.vision.floats import collate
from prefetch.vision.floats.device import NormalizeRaw, loader_normalizes
from prefetch.vision.options import Options
from prefetch.vision.read.unreadable import spare_indices
from prefetch.vision.report import PathState, Totals
from prefetch.vision.session import Session

OWN_OPTIONS = tuple(vars(Options()))
_FOUND = ("mean", "std", "max_value", "channel_dim", "images")
_TRIED, _TRIED_EVERY = 16, 128  # batches that are patched for, while that gains nothing


class ImageExtension(Extension):
    """Connects an `Attachment` to a `PrefetchLoader`.

    A DataLoader that iterates as torch's does runs as a private copy. Any other iterable runs
    within a `Scope`, which attaches to the DataLoaders inside it.
    """

    keeps_arrays = True

    def __init__(self, own: Options, options: dict[str, Any], *, strict: bool = False) -> None:
        self._attachment = Attachment(own, strict=strict)
        self.cache = self._attachment.cache
        self._step = _MakeFloats(options, self._attachment.totals, strict)
        self.steps = (self._step,)
        self._normalizes_anyway = loader_normalizes(options)
        self._scope: Scope | None = None
        self._name = ""  # of the loader's class
        self._has_read = False
        self.speeds_up_images = not strict
        self._web: loaders.WebPipeline | None = None
        self._session: Session | None = None  # this process's, kept from epoch to epoch
        self._loads_here = False
        self._without_gain = 0  # batches in a row

    def unwrap(self, loader: Any) -> Any:
        if traits.is_timm_loader(loader):
            # Weakly, as the DataLoader inside holds this object if its workers persist.
            self._step.timm_loader, self.is_one_ahead = weakref.proxy(loader), True
            loader = loader.loader
        elif traits.is_web_loader(loader):
            if self._web is None:
                self._web = loaders.WebPipeline(loader, self)
            return self._web if self._web.has_stages else loader.pipeline[0]
        if not traits.can_copy(loader):
            self._scope, self._name = (
                Scope(self._attachment.options, self._attachment),
                type(loader).__name__,
            )
        return loader

    def changes(self, loader: DataLoader[Any]) -> dict[str, Any]:
        has_stages = self._web is not None and self._web.check_stages()
        collate_fn = loader.collate_fn
        if self._step.timm_loader is not None:
            self._step.timm.forget_table()
            collate_fn = loaders.faster_timm_collate(collate_fn)
        self._loads_here = has_stages or not loader.num_workers
        if self._loads_here:
            self._session = self._session or self._attachment.new_session(loader.num_workers)
            self._session.spare_indices = spare_indices(loader, self._session.skip_unreadable)
            if loader.num_workers:  # The stages run here, where no fetch marks a new epoch.
                self._session.begin_epoch()
        receiver = Receiver.STAGES if has_stages else Receiver.DEVICE
        changes = self._attachment.attach(loader, collate_fn, receiver)
        if self._loads_here and self._session is not None:
            # A stream's batches are looked at as they are read, to recognize them in a resume.
            may_overlap = traits.is_indexed(loader) and not has_stages
            self._session.overlaps = may_overlap and self._session.threads > 1
            if self._session.overlaps:
                changes["pin_memory"] = False  # It would copy pixels that are not there yet.
        return changes

    def start(self, loader: Any) -> Iterator[Any]:
        return iter(loader) if self._scope is None else self._scope.call(iter, loader)

    def read(self, batches: Iterator[Any]) -> Any:
        try:
            if self._scope is not None:
                return self._read_within(self._scope, batches)
            if self._loads_here and self._session is not None and self._patches(self._session):
                return self._attachment.load(partial(self._load, batches), self._session)
            return next(batches)
        except StopIteration:
            self._attachment.end_epoch()
            raise

    def close(self) -> None:
        self._attachment.close()
        self.private_loader = None

    def paths(self) -> dict[str, str]:
        return {name: str(state) for name, state in self._states().items()}

    @property
    def sends_uint8(self) -> bool:
        return self._states().get("normalization", PathState(0)).share > 0

    def advise(self, device: torch.device) -> str | None:
        fidelity, states = self._attachment.options.fidelity, self._states()
        return advise(self.sample_times(), states, self.cache_figures(), fidelity, device)

    def _states(self) -> dict[str, PathState]:
        why_not = None
        if self._scope is not None and self._scope.is_idle and self._has_read:
            why_not = f"no DataLoader of images has started inside this {self._name}"
        states = self._attachment.paths(why_not)
        state = states["normalization"]
        if self._scope is not None and not self._scope.is_idle:
            state = PathState.off(f"the {self._name} may use its DataLoader's floats")
        if self._without_gain > _TRIED and state.share:
            state = PathState.off("batches this small load faster as they are")
        if self._step.timm_loader is not None:
            state = PathState(1, collate.UINT8)
        if state.share and (kernel := self._step.path):
            state = state._replace(how=f"{state.how}, {kernel}")
        states["normalization"] = state
        if self._normalizes_anyway and not state.share:
            del states["normalization"]  # the loader's own entry stands
        return states

    def sample_times(self) -> dict[str, float]:
        """Mean seconds a sample by stage, in recent batches. They add up to the whole."""
        return self._attachment.totals.sample_times()

    def costliest_functions(self) -> dict[str, float]:
        return self._attachment.totals.costliest_functions()

    def cache_figures(self) -> CacheFigures | None:
        return None if self.cache is None else self.cache.figures(self._attachment.totals.counts())

    def unreadable_files(self) -> list[str]:
        return self._attachment.totals.unreadable_files()

    def _patches(self, session: Session) -> bool:
        """Whether to patch for the next batch. For tiny ones, that costs more than it saves."""
        has_stages = self._web is not None or self._step.timm_loader is not None
        if session.has_gained or session.strict or session.skip_unreadable or has_stages:
            session.has_gained, self._without_gain = False, 0
        self._without_gain += 1
        return self._without_gain <= _TRIED or not self._without_gain % _TRIED_EVERY

    def _load(self, batches: Iterator[Any]) -> Any:
        """The next batch, where the user's code runs in this process."""
        session = current()
        if self._web is not None and self._web.has_stages:
            try:
                session.tensors.begin_batch(self._web.stages)
                return collate.pack_images(
                    tree := Tree(next(batches)), session, collate.count_in(tree)
                )
            finally:
                session.end_batch()
        if not session.overlaps:
            return next(batches)
        try:
            batch = next(batches)
        finally:  # Those of a batch that has failed are dropped.
            copies, session.tensors.late_copies = session.tensors.late_copies, []
        return Unfinished(batch, partial(self._finish, copies, session))

    def _finish(self, copies: collate.Copies, session: Session) -> None:
        """Wait for the pool's images, and count them now, as the loop may not read again."""
        session.images.jobs.finish()  # which also collects the pool's reports
        collate.copy_all(copies)
        self._attachment.totals.add(session.report.take())

    def _read_within(self, scope: Scope, batches: Iterator[Any]) -> Any:
        batch = scope.call(next, batches)
        if not self._has_read:
            self._has_read = True
            scope.warn_if_idle(f"this {self._name}", "Pass its DataLoader to optimize instead")
        return batch


class _MakeFloats:
    """Makes floats of a batch's uint8 images, on the device.

    Attributes:
        timm_loader: timm's prefetching loader, if that is what the user gave.
    """

    def __init__(self, options: dict[str, Any], totals: Totals, strict: bool) -> None:
        self.timm_loader: Any = None
        self._raw = NormalizeRaw(options, totals, for_all_images=strict)
        self.timm = loaders.TimmStep(channels_last=options.get("channels_last", False))

    @property
    def path(self) -> str | None:
        return self.timm.lookup.path or self._raw.path

    def __call__(self, leaves: list[Tensor], staged: Staged) -> None:
        self._raw(leaves, staged)
        if self.timm_loader is not None:
            leaves[0] = self.timm(self.timm_loader, leaves[0])


def loader_options(**options: Any) -> dict[str, Any]:
    """`optimize`'s options as those of a `PrefetchLoader`. Call it once for each loader."""
    own = Options(**{name: options.pop(name) for name in OWN_OPTIONS if name in options})
    extension = ImageExtension(own, options)
    extension.function, extension.arguments = "optimize", vars(own)
    return options | {"_extension": extension}


def strict_options(**options: Any) -> dict[str, Any]:
    if given := [name for name in _FOUND if options.pop(name, None) is not None]:
        raise TypeError(
            f"normalize_on_device finds {' and '.join(given)} in the dataset's transform. Leave "
            "that out, or choose it yourself with PrefetchLoader(loader, mean=..., std=...)."
        )
    # These two apply to every image, in whichever field it is.
    form = {name: options.pop(name) for name in list(options) if name in ("dtype", "channels_last")}
    Normalize(max_value=255, **form)  # checks them
    extension = ImageExtension(Options(), form, strict=True)
    extension.function, extension.arguments = "normalize_on_device", form
    return options | {"_extension": extension}


def options_for(function: str, options: dict[str, Any]) -> dict[str, Any]:
    """The options of a `PrefetchLoader`, from those of the public function of that name."""
    if function == "PrefetchLoader":
        return options
    return (loader_options if function == "optimize" else strict_options)(**options)
