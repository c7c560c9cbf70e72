"""Lightning's Trainer and Fabric. Each shards the DataLoader first, and then it is wrapped."""

import inspect
import math
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import import_module
from typing import Any

from prefetch.distributed import all_gather_object
from prefetch.engine.iterator import LoaderIterator
from prefetch.integrations.support import check_unwrapped, for_one_loader, options_by_stage, require
from prefetch.loader import PrefetchLoader
from prefetch.resume.compatibility import IncompleteState
from prefetch.stats.summary import Stats

__all__ = ["PrefetchCallback", "setup_dataloader"]

# Lightning is published under two names, and each one's Trainer takes only its own callbacks.
_CALLBACKS: list[Any] = [
    import_module("lightning.pytorch" if name == "lightning" else name).Callback
    for name in require("lightning", "lightning", "pytorch_lightning")
]
_Callback: Any = type("_Callback", tuple(_CALLBACKS), {})

from lightning_utilities import apply_to_collection  # noqa: E402

# Lightning keeps the training loaders' states in its fit loop's state. We move them to our own key,
# at the top of the checkpoint.
_LIGHTNING_KEY, _OUR_KEY = "combined_loader", "prefetch_loaders"


class PrefetchCallback(_Callback):
    """Has a Trainer prefetch from all its loaders.

    Args:
        options: `PrefetchLoader`'s or, with `optimize=True`, `prefetch.optimize`'s.
        train_transform: Takes the place of `transform` for the training loaders.
        strict_resume: `load_state_dict`'s `strict`, for the position in a checkpoint.

    Attributes:
        stats: The statistics of the latest "train", "validate", "test" and "predict" loader. A
            stage's further loaders are "validate/1" and so on.
    """

    def __init__(
        self,
        *,
        train_transform: Callable[[Any], Any] | None = None,
        strict_resume: bool = True,
        **options: Any,
    ) -> None:
        self._training, self._evaluation = options_by_stage(options, train_transform)
        self._is_strict = strict_resume
        self.stats: dict[str, Stats] = {}
        self._states: list[Mapping[str, Any]] = []
        self._loaders: list[weakref.ref[_TrainersLoader]] = []

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if sum(isinstance(callback, PrefetchCallback) for callback in trainer.callbacks) > 1:
            raise ValueError("This Trainer has several PrefetchCallbacks. Keep one.")
        # The one hook that sees each loader after the distributed sampler has been put in.
        trainer.strategy.process_dataloader = partial(self._wrap, trainer)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # Where Lightning has put the states, a Trainer without this callback would raise.
        if states := _fit_loop_state(checkpoint).pop(_LIGHTNING_KEY, None):
            checkpoint[_OUR_KEY] = states

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        fit_loop = _fit_loop_state(checkpoint)
        if _OUR_KEY in checkpoint:
            fit_loop[_LIGHTNING_KEY] = checkpoint[_OUR_KEY]
        # Lightning itself drops these at the end of an epoch, where they still hold the shuffles
        # to come, and whenever `estimated_stepping_batches` has made the loaders early.
        self._states = list(fit_loop.get(_LIGHTNING_KEY, ()))

    def teardown(self, trainer: Any, pl_module: Any, stage: str | None) -> None:
        vars(trainer.strategy).pop("process_dataloader", None)
        for reference in self._loaders:
            if (loader := reference()) is not None:
                loader.detach()
        self._loaders, self._states = [], []

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, None)

    def _wrap(self, trainer: Any, source: Any) -> PrefetchLoader:
        # A CombinedLoader keeps what an earlier run put in it.
        if isinstance(source, _LightningLoader):
            source = source.loader
        check_unwrapped(source)
        strategy = trainer.strategy
        source = type(strategy).process_dataloader(strategy, source)
        is_training = _is_making_training_loaders(trainer)
        options = self._training if is_training else self._evaluation
        kind = _TrainingLoader if is_training else _TrainersLoader
        loader = kind(source, **for_one_loader(options, strategy.root_device))
        loader.attach(trainer, self._is_strict, self.stats)
        if is_training and self._states:
            loader.load_state_dict(self._states.pop(0))
        self._loaders.append(weakref.ref(loader))
        return loader


def _fit_loop_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})


def _is_making_training_loaders(trainer: Any) -> bool:
    # The batch size finder makes the validation loaders without leaving the training stage.
    is_due = trainer.train_dataloader is None or trainer.fit_loop._should_reload_train_dl
    return bool(trainer.training and is_due)


def setup_dataloader(fabric: Any, loader: Any, **options: Any) -> PrefetchLoader:
    """`fabric.setup_dataloaders(loader)`, with prefetching.

    `options` are `PrefetchLoader`'s or, with `optimize=True`, `prefetch.optimize`'s. Besides, it
    takes Fabric's `use_distributed_sampler`, and `strict_resume` as `PrefetchCallback` does.
    """
    check_unwrapped(loader)
    shards = options.pop("use_distributed_sampler", True)
    is_strict = options.pop("strict_resume", True)
    sharded = fabric.setup_dataloaders(loader, use_distributed_sampler=shards)
    # Fabric's wrapper would hide the DataLoader, whose workers and sampler we need.
    prefetching = _FabricLoader(sharded._dataloader, **for_one_loader(options, fabric.device))
    prefetching._is_strict = is_strict
    return prefetching


class _LightningLoader(PrefetchLoader[Any]):
    _is_strict = True

    def state_dict(self) -> dict[str, Any]:
        """Gather the positions of all ranks, as only rank 0's is saved. Every rank must call it."""
        states = all_gather_object(self._engine.state_dict(without_last=self._unused_batches()))
        return {key: value for state in states for key, value in state.items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], *, strict: bool = True) -> None:
        super().load_state_dict(state_dict, strict=strict and self._is_strict)

    def _unused_batches(self) -> int:
        return 0

    def _set_samplers_epoch(self) -> None:
        """Call the samplers' `set_epoch` as Lightning does, by a count that survives a resume."""
        batch_sampler = getattr(self, "batch_sampler", None)
        samplers = (getattr(owner, "sampler", None) for owner in (self, batch_sampler))
        for sampler in {id(sampler): sampler for sampler in samplers}.values():
            if callable(set_epoch := getattr(sampler, "set_epoch", None)):
                set_epoch(self._engine.next_epoch)


class _FabricLoader(_LightningLoader):
    def __iter__(self) -> Iterator[Any]:
        # Not opened yet, since Fabric's own loader starts only at the first `next()` too.
        return LoaderIterator(self._engine, self.__len__, self._set_samplers_epoch)


class _TrainersLoader(_LightningLoader):
    """The loader for any stage of a Trainer. It is attached to that for one run."""

    _trainer: Any = None
    _stats_by_stage: dict[str, Stats]  # the callback's `stats`
    _is_detached = False

    def attach(self, trainer: Any, is_strict: bool, stats_by_stage: dict[str, Stats]) -> None:
        self._trainer, self._is_strict, self._stats_by_stage = trainer, is_strict, stats_by_stage
        self._engine.next_epoch = trainer.current_epoch  # the loaders may be made anew for each

    def detach(self) -> None:
        self._is_detached = True
        self.close()

    def __iter__(self) -> Iterator[Any]:
        # A later Trainer finds it in a CombinedLoader, and calls this only to see that it can.
        if self._is_detached:
            return LoaderIterator(self._engine, self.__len__)
        return self._iterate()

    def _iterate(self) -> Iterator[Any]:
        trainer = self._trainer
        if trainer.testing:
            self._report("test", trainer.test_dataloaders)
        elif trainer.predicting:
            self._report("predict", trainer.predict_dataloaders)
        else:
            self._report("validate", trainer.val_dataloaders)
        return super().__iter__()

    def _report(self, stage: str, loaders: object) -> None:
        flat: list[PrefetchLoader] = []
        apply_to_collection(loaders, PrefetchLoader, flat.append)
        index = next((index for index, loader in enumerate(flat) if loader is self), 0)
        self._stats_by_stage[f"{stage}/{index}" if index else stage] = self.stats


class _TrainingLoader(_TrainersLoader):
    """The loader for the training stage, whose position goes into checkpoints."""

    _is_resumed = False
    _is_just_loaded = False

    def _iterate(self) -> Iterator[Any]:
        self._report("train", self._trainer.train_dataloader)
        iterator = LoaderIterator(self._engine, self.__len__, self._follow_trainers_epoch)
        # After a load, the Trainer knows only at the first `next()` which epoch goes on.
        return iterator if self._is_just_loaded else iterator.open()

    def _follow_trainers_epoch(self) -> None:
        """Make the loader's epoch agree with the Trainer's, before the first batch is read."""
        if self._is_at_epoch_start():
            self._engine.leave_saved_epoch()
        trainers_epoch = self._trainer.fit_loop.epoch_progress.current.processed
        if not self._is_resumed:
            self._engine.next_epoch = trainers_epoch
        elif self._engine.next_epoch != trainers_epoch:
            self._set_samplers_epoch()  # under max_steps it counts a resumed epoch twice
        self._is_just_loaded = False

    def load_state_dict(self, state_dict: Mapping[str, Any], *, strict: bool = True) -> None:
        try:
            super().load_state_dict(state_dict, strict=strict)
            self._is_resumed = self._is_just_loaded = True
        except IncompleteState as error:  # to start afresh would be even less exact
            error.add_note("For a Trainer, that is PrefetchCallback(strict_resume=False).")
            raise
        except ValueError as error:
            # Resuming with another batch size or number of devices works without us, too.
            warnings.warn(f"The training loader starts its epoch afresh. {error}", stacklevel=2)

    def _is_at_epoch_start(self) -> bool:
        trainer = self._trainer
        return math.isfinite(trainer.num_training_batches) and trainer.fit_loop.batch_idx < 0

    def _unused_batches(self) -> int:
        """How many of the batches that were yielded the model has not been trained on."""
        trainer, loop = self._trainer, self._trainer.fit_loop
        if (
            "dataloader_iter"
            in inspect.signature(trainer.lightning_module.training_step).parameters
        ):
            return 0
        # Where the Trainer cannot count the batches, it reads one ahead to know the last.
        ahead = math.isinf(trainer.num_training_batches)
        fetcher = loop._data_fetcher
        taken = 0 if fetcher is None else fetcher.fetched - len(fetcher.batches)
        is_step_unfinished = taken > loop.epoch_loop.batch_progress.current.processed
        return int(ahead + is_step_unfinished)
