"""The extension that `optimize` gives a `PrefetchLoader`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from prefetch.extension import Extension, Unfinished
from prefetch.source import traits
from prefetch.transfer.staging import Staged
from prefetch.vision.attach import loaders
from prefetch.vision.attach.scope import Scope
from prefetch.vision.attach.setup import Setup
from prefetch.vision.context import current
from prefetch.vision.floats import collate
from prefetch.vision.floats.device import NormalizeRaw, loader_normalizes
from prefetch.vision.options import Options
from prefetch.vision.session import Session


class ImageExtension(Extension):
    """Connects a `Setup` to a loader.

    A DataLoader that iterates as torch's does runs as a private copy. Any other iterable runs
    within a `Scope`, which sets up the DataLoaders inside it.
    """

    def __init__(self, own: Options, options: dict[str, Any], *, strict: bool = False) -> None:
        self._setup = Setup(own, strict=strict)
        self.cache = self._setup.cache
        self._step = _MakeFloats(options, strict)
        self.steps = (self._step,)
        self._normalizes_anyway = loader_normalizes(options)
        self._scope: Scope | None = None
        self._name = ""  # of the loader's class
        self._has_read = False
        self._web: loaders.WebPipeline | None = None
        self._session: Session | None = None  # this process's, kept from epoch to epoch
        self._loads_here = False

    def unwrap(self, loader: Any) -> Any:
        if traits.is_timm_loader(loader):
            self._step.timm_loader = loader
            loader = loader.loader
        elif traits.is_web_loader(loader):
            self._web = loaders.WebPipeline(loader, self)
            return self._web if self._web.has_stages else loader.pipeline[0]
        if not traits.can_copy(loader):
            self._scope, self._name = Scope(self._setup.options, self._setup), type(loader).__name__
        return loader

    def changes(self, loader: DataLoader[Any]) -> dict[str, Any]:
        has_stages = self._web is not None and self._web.check_stages()
        collate_fn = loader.collate_fn
        if self._step.timm_loader is not None:
            collate_fn = loaders.faster_timm_collate(collate_fn)
        self._loads_here = has_stages or not loader.num_workers
        if self._loads_here:
            self._session = self._session or self._setup.new_session(loader.num_workers)
            if loader.num_workers:  # The stages run here, where no fetch marks a new epoch.
                self._session.files.begin_epoch()
        changes = self._setup.changes(loader, collate_fn, is_last=not has_stages)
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
            if self._loads_here and self._session is not None:
                return self._setup.load(partial(self._load, batches), self._session)
            return next(batches)
        except StopIteration:
            self._setup.end_epoch()
            raise

    def close(self) -> None:
        self._setup.close()

    def paths(self) -> dict[str, str]:
        why_not = None
        if self._scope is not None and self._scope.is_idle and self._has_read:
            why_not = f"no DataLoader of images has started inside this {self._name}"
        paths = self._setup.paths(why_not)
        if self._scope is not None and not self._scope.is_idle:
            paths["normalization"] = f"off: the {self._name} may use its DataLoader's floats"
        if self._step.timm_loader is not None:
            paths["normalization"] = f"on: {collate.UINT8}"
        elif self._normalizes_anyway and paths["normalization"].startswith("off"):
            del paths["normalization"]  # the loader's own entry stands
        if (kernel := self._step.path) and (state := paths.get("normalization")):
            paths["normalization"] = state.replace(collate.UINT8, f"{collate.UINT8}, {kernel}")
        return paths

    def sample_times(self) -> dict[str, float]:
        """Mean seconds a sample by stage, in recent batches. They add up to the whole."""
        return self._setup.totals.sample_times()

    def cache_figures(self) -> Any:
        return None if self.cache is None else self.cache.figures(self._setup.totals.counts())

    def unreadable_files(self) -> list[str]:
        return self._setup.totals.unreadable_files()

    def _load(self, batches: Iterator[Any]) -> Any:
        """The next batch, where the user's code runs in this process."""
        batch, session = next(batches), current()
        if self._web is not None and self._web.has_stages:
            return collate.finish(batch, session)
        if session.overlaps:
            batch = collate.with_late_copies(batch, session)
        if type(batch) is Unfinished:
            return Unfinished(batch.batch, partial(self._finish, batch, session))
        return batch

    def _finish(self, batch: Unfinished, session: Session) -> None:
        """Wait for the pool's images, and count them now, as the loop may not read again."""
        batch.finish()
        self._setup.totals.add(session.report.take())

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

    def __init__(self, options: dict[str, Any], strict: bool) -> None:
        self.timm_loader: Any = None
        self._raw = NormalizeRaw(options, for_all_images=strict)
        self._timm = loaders.TimmStep(channels_last=options.get("channels_last", False))

    @property
    def path(self) -> str | None:
        return self._timm.lookup.path or self._raw.path

    def __call__(self, leaves: list[Tensor], staged: Staged) -> None:
        self._raw(leaves, staged)
        if self.timm_loader is not None:
            leaves[0] = self._timm(self.timm_loader, leaves[0])
