"""Lightning's Trainer and Fabric. Each shards the DataLoader first, and then it is wrapped."""

import copy
import inspect
import math
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import import_module
from typing import Any

from prefetch.distributed import all_gather_object
from prefetch.engine.checkpoint.progress import Position
from prefetch.engine.epoch import Epoch
from prefetch.engine.iterator import Batches
from prefetch.integrations.support import check_unwrapped, options_by_stage, require
from prefetch.loader import PrefetchLoader

__all__ = ["PrefetchCallback", "setup_dataloader"]

# Lightning is published under two names, and each one's Trainer takes only its own callbacks.
_CALLBACKS: list[Any] = [
    import_module("lightning.pytorch" if name == "lightning" else name).Callback
    for name in require("lightning", "lightning", "pytorch_lightning")
]
_Callback: Any = type("_Callback", tuple(_CALLBACKS), {})


class PrefetchCallback(_Callback):
    """Has a Trainer prefetch from all its loaders. `options` are `PrefetchLoader`'s.

    `train_transform` takes the place of `transform` for the training loaders.
    """

    def __init__(
        self, *, train_transform: Callable[[Any], Any] | None = None, **options: Any
    ) -> None:
        self._training, self._evaluation = options_by_stage(options, train_transform)
        self._states: list[Mapping[str, Any]] = []
        self._loaders: list[weakref.ref[PrefetchLoader]] = []

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if sum(isinstance(callback, PrefetchCallback) for callback in trainer.callbacks) > 1:
            raise ValueError("This Trainer has several PrefetchCallbacks. Keep one.")
        # The one hook that sees each loader after the distributed sampler has been put in.
        trainer.strategy.process_dataloader = partial(self._wrap, trainer)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # Lightning itself drops these at the end of an epoch, where they still hold the shuffles
        # to come, and whenever `estimated_stepping_batches` has made the loaders early.
        fit_loop = checkpoint.get("loops", {}).get("fit_loop", {})
        self._states = list(fit_loop.get("state_dict", {}).get("combined_loader", ()))

    def teardown(self, trainer: Any, pl_module: Any, stage: str | None) -> None:
        vars(trainer.strategy).pop("process_dataloader", None)
        for reference in self._loaders:
            if (loader := reference()) is not None:
                loader.close()
        self._loaders, self._states = [], []

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, None)

    def _wrap(self, trainer: Any, source: Any) -> PrefetchLoader:
        if isinstance(source, _Loader):  # a CombinedLoader keeps what an earlier run put in it
            source = source.loader
        check_unwrapped(source)
        strategy = trainer.strategy
        source = type(strategy).process_dataloader(strategy, source)
        is_training = _is_making_training_loaders(trainer)
        options = self._training if is_training else self._evaluation
        kind = _TrainingLoader if is_training else _Loader
        loader = kind(source, **{"device": strategy.root_device} | options)
        loader._engine.progress.next_epoch = trainer.current_epoch  # they may be made anew
        if is_training:
            loader._trainer = trainer
            if self._states:
                loader.load_state_dict(self._states.pop(0))
        self._loaders.append(weakref.ref(loader))
        return loader


def _is_making_training_loaders(trainer: Any) -> bool:
    # The batch size finder makes the validation loaders without leaving the training stage.
    is_due = trainer.train_dataloader is None or trainer.fit_loop._should_reload_train_dl
    return bool(trainer.training and is_due)


def setup_dataloader(fabric: Any, loader: Any, **options: Any) -> PrefetchLoader:
    """`fabric.setup_dataloaders(loader)`, with prefetching.

    `options` are `PrefetchLoader`'s, and Fabric's `use_distributed_sampler`.
    """
    check_unwrapped(loader)
    shards = options.pop("use_distributed_sampler", True)
    fabrics = fabric.setup_dataloaders(loader, use_distributed_sampler=shards)
    # Fabric's wrapper would hide the DataLoader, whose workers and sampler we need.
    return _FabricLoader(fabrics._dataloader, **{"device": fabric.device} | options)


class _Loader(PrefetchLoader):
    def state_dict(self) -> dict[str, Any]:
        """The positions of all ranks, as only rank 0's dict is saved. Every rank must call this."""
        states = all_gather_object(super().state_dict())
        return {key: value for state in states for key, value in state.items()}

    def _tell_samplers_the_epoch(self) -> None:
        """As Lightning does, but by a count that stays right across a checkpoint."""
        batch_sampler = getattr(self, "batch_sampler", None)
        for owner in (self, batch_sampler):
            if callable(set_epoch := getattr(getattr(owner, "sampler", None), "set_epoch", None)):
                set_epoch(self._engine.progress.next_epoch)


class _FabricLoader(_Loader):
    def __iter__(self) -> Iterator[Any]:
        return Batches(self._start, self.__len__)

    def _start(self) -> Epoch:
        self._tell_samplers_the_epoch()
        return self._engine.start()


class _TrainingLoader(_Loader):
    _trainer: Any = None
    _before_last: Position | None = None
    _is_resumed = False

    def __iter__(self) -> Iterator[Any]:
        progress = self._engine.progress
        if progress.pending and progress.pending.batches and self._is_at_epoch_start():
            # The Trainer is done with the saved epoch, though it never read to the end of it.
            progress.next_epoch = progress.pending.epoch + 1
            progress.pending.batches = sys.maxsize  # no rest to warn of, under limit_train_batches
        trainers_epoch = self._trainer.fit_loop.epoch_progress.current.processed
        if not self._is_resumed:
            progress.next_epoch = trainers_epoch
        elif progress.next_epoch != trainers_epoch:
            self._tell_samplers_the_epoch()  # under max_steps it counts a resumed epoch twice
        batches = self._engine.start()
        while True:
            self._before_last = copy.copy(progress.current)
            try:
                yield next(batches)
            except StopIteration:
                return

    def state_dict(self) -> dict[str, Any]:
        progress = self._engine.progress
        current = progress.current
        if current is not None and self._trainer_holds_a_batch():
            progress.current = self._before_last
        try:
            return super().state_dict()
        finally:
            progress.current = current

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        try:
            super().load_state_dict(state_dict)
            self._is_resumed = True
        except ValueError as error:
            # Resuming with another batch size or number of devices works without us, too.
            warnings.warn(f"The training loader starts its epoch afresh. {error}", stacklevel=2)

    def _is_at_epoch_start(self) -> bool:
        trainer = self._trainer
        return math.isfinite(trainer.num_training_batches) and trainer.fit_loop.batch_idx < 0

    def _trainer_holds_a_batch(self) -> bool:
        """Where it cannot count the batches, it reads one ahead to know the last."""
        step = inspect.signature(self._trainer.lightning_module.training_step)
        is_unsized = math.isinf(self._trainer.num_training_batches)
        return is_unsized and "dataloader_iter" not in step.parameters
