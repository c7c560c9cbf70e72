"""How `optimize` runs a loader: what changes on the private copy, and each read."""

from collections.abc import Iterator
from typing import Any
from weakref import WeakValueDictionary

from torch.utils.data import DataLoader

from prefetch.source import traits
from prefetch.source.setup import WorkerSetup
from prefetch.vision import collate, loading
from prefetch.vision.collate import realize_hidden
from prefetch.vision.loaders import timm, webdataset
from prefetch.vision.record import patching
from prefetch.vision.session import Fidelity, Session
from prefetch.vision.totals import Totals


class VisionSetup(WorkerSetup):
    """Owns one loader's settings and totals. `read` is for the reading thread.

    Attributes:
        timm_loader: timm's prefetching loader, if that is what the user gave.
        obstacle: Why the loader is only prefetched, if it is.
    """

    def __init__(self, fidelity: Fidelity, cache: Any, *, strict: bool = False) -> None:
        self.settings = Session(fidelity, cache, strict)
        self.totals = Totals(cache)
        self.timm_loader: Any = None
        self.obstacle: str | None = None
        self._web: webdataset.Source | None = None
        self._in_process: Session | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_in_process": None, "_web": None}

    def unwrap(self, loader: Any) -> Any:
        if timm.is_prefetcher(loader):
            self.timm_loader = loader
            loader = loader.loader
        elif webdataset.is_loader(loader):
            self._web = webdataset.Source(loader, self)
            return self._web if self._web.has_stages else loader.pipeline[0]
        if not traits.can_copy(loader):
            kind = type(loader).__name__
            self.obstacle = f"this is a {kind}, not a DataLoader that iterates as torch's does"
        return loader

    def changes(self, loader: DataLoader[Any]) -> dict[str, Any]:
        has_stages = self._web is not None and self._web.check_stages()
        if self.settings.cache is not None:
            self.settings.cache.attach()
        collate_fn = (
            loader.collate_fn if self.timm_loader is None else timm.faster(loader.collate_fn)
        )
        is_batched = loader.batch_sampler is not None
        changes: dict[str, Any] = {
            "collate_fn": loading.Collate(
                collate_fn, self.totals.address, is_batched, not has_stages
            )
        }
        if loader.num_workers:
            loading.routes(self.settings)  # imports once what each forked worker would import
            changes["worker_init_fn"] = loading.StartWorker(loader.worker_init_fn, self._session())
        if has_stages or not loader.num_workers:
            self._in_process = self._session()
            self._in_process.lazy_tensors = WeakValueDictionary()
        else:
            self._in_process = None
        return changes

    def read(self, batches: Iterator[Any]) -> Any:
        try:
            return (
                next(batches) if self._in_process is None else self._load(batches, self._in_process)
            )
        except StopIteration:
            self.totals.end_epoch()
            raise

    def _load(self, batches: Iterator[Any], session: Session) -> Any:
        try:
            with patching.patched(loading.routes(session), session):
                batch = next(batches)
                if self._web is not None and self._web.has_stages:
                    batch = collate.finish(batch, session)
        finally:
            self.totals.add(loading.take_report(session))
        realize_hidden(batch, session.lazy_tensors or {})
        return batch

    def _session(self) -> Session:
        return Session(self.settings.fidelity, self.settings.cache, self.settings.strict)
