"""What `optimize` adds to a `PrefetchLoader`: how it loads, its step on the device, its figures."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from prefetch.engine.extension import Extension
from prefetch.source import traits
from prefetch.transfer.staging import Staged
from prefetch.vision import collate, loaders, loading
from prefetch.vision.device import NormalizeRaw
from prefetch.vision.obstacles import NOTHING_FOUND
from prefetch.vision.record import patching
from prefetch.vision.report import Totals
from prefetch.vision.run import kernels
from prefetch.vision.session import Fidelity, Session

_NEVER_MET = {
    "decode": "no image is decoded by a reader that it knows",
    "resize": "no image is resized by a step that it knows",
    "kernels": "no image goes through an operation that has one",
    "normalization": NOTHING_FOUND,
    "cache": "nothing is decoded from files or bytes",
}


class Vision(Extension):
    """One loader's settings and totals. `read` is for the reading thread, the figures for any.

    Attributes:
        cache: The loader's image cache, or None.
        strict: Only normalization moves, and an obstacle to that is an error.
    """

    def __init__(
        self, fidelity: Fidelity, cache: Any, options: dict[str, Any], *, strict: bool = False
    ) -> None:
        self.fidelity, self.cache, self.strict = fidelity, cache, strict
        self._totals = Totals(cache)
        self._step = _Step(options, strict)
        self.steps = (self._step,)
        own = ("mean", "std", "max_value")
        self._normalizes_anyway = any(options.get(name) is not None for name in own)
        self._why_only_prefetched: str | None = None
        self._web: loaders.WebPipeline | None = None
        self._session: Session | None = None  # this process's, kept from epoch to epoch
        self._loads_here = False

    def unwrap(self, loader: Any) -> Any:
        if loaders.is_timms(loader):
            self._step.timm_loader = loader
            loader = loader.loader
        elif loaders.is_web_loader(loader):
            self._web = loaders.WebPipeline(loader, self)
            return self._web if self._web.has_stages else loader.pipeline[0]
        if not traits.can_copy(loader):
            self._why_only_prefetched = (
                f"this is a {type(loader).__name__}, not a DataLoader that iterates as torch's does"
            )
        return loader

    def changes(self, loader: DataLoader[Any]) -> dict[str, Any]:
        has_stages = self._web is not None and self._web.check_stages()
        if self.cache is not None:
            self.cache.attach()
        collate_fn = loader.collate_fn
        if self._step.timm_loader is not None:
            collate_fn = loaders.faster_timm_collate(collate_fn)
        is_batched = loader.batch_sampler is not None
        changes: dict[str, Any] = {
            "collate_fn": loading.Collate(
                collate_fn, self._totals.address, is_batched, not has_stages
            )
        }
        if loader.num_workers:
            session = self._new_session()
            # Forked workers inherit what is imported and loaded here, and need not each do it.
            loading.routes(session)
            if self._totals.state_of("kernels") is not None:
                kernels.prepare_fork()
            changes["worker_init_fn"] = loading.StartWorker(loader.worker_init_fn, session)
        self._loads_here = has_stages or not loader.num_workers
        if self._loads_here:
            self._session = self._session or self._new_session()
            self._session.begin_epoch()
        return changes

    def read(self, batches: Iterator[Any]) -> Any:
        try:
            if self._loads_here and self._session is not None:
                return self._load(batches, self._session)
            return next(batches)
        except StopIteration:
            self._totals.end_epoch()
            raise

    def paths(self) -> dict[str, str]:
        names = ("normalization",) if self.strict else _NEVER_MET
        paths = {name: self._totals.state_of(name) or self._unmet(name) for name in names}
        if self._step.timm_loader is not None:
            paths["normalization"] = f"on: {collate.UINT8}"
        elif self._normalizes_anyway and paths["normalization"].startswith("off"):
            del paths["normalization"]  # the loader's own entry stands
        if (kernel := self._step.path) and (state := paths.get("normalization")):
            paths["normalization"] = state.replace(collate.UINT8, f"{collate.UINT8}, {kernel}")
        return paths

    def sample_times(self) -> dict[str, float]:
        """Mean seconds a sample by stage, in recent batches. They add up to the whole."""
        return self._totals.sample_times()

    def cache_figures(self) -> Any:
        return None if self.cache is None else self.cache.figures(self._totals.counts())

    def _load(self, batches: Iterator[Any], session: Session) -> Any:
        """The next batch, where the user's code runs in this process."""
        try:
            with patching.patched(loading.routes(session), session):
                try:
                    batch = next(batches)
                    if self._web is not None and self._web.has_stages:
                        batch = collate.finish(batch, session)
                finally:
                    loading.end_batch(session)
        finally:
            self._totals.add(loading.take_report(session))
        return batch

    def _new_session(self) -> Session:
        return Session(self.fidelity, self.cache, self.strict)

    def _unmet(self, name: str) -> str:
        if name == "cache" and self.cache is None:
            return "off: cache=True is not given"
        unmet = _NEVER_MET[name] if self._totals.has_reports else "not started"
        return f"off: {self._why_only_prefetched or unmet}"


class _Step:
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
