"""transformers' Trainer, whose loaders are Accelerate's."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from prefetch.integrations.support import options_by_stage, require
from prefetch.stats.summary import Stats

require("transformers", "transformers")
require("transformers", "accelerate")

from transformers import Trainer  # noqa: E402
from transformers import trainer as trainer_module  # noqa: E402

from prefetch.integrations import accelerate  # noqa: E402

__all__ = ["prepare"]

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)


def prepare(
    trainer: AnyTrainer, *, train_transform: Callable[[Any], Any] | None = None, **options: Any
) -> AnyTrainer:
    """Have `trainer` prefetch from all its loaders, and return it.

    `options` are `PrefetchLoader`'s or, with `optimize=True`, `prefetch.optimize`'s.
    `train_transform` takes the place of `transform` in training. `trainer.prefetch_stats` then has
    the statistics of the latest "train", "eval" and "test" loader.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"prepare takes a transformers.Trainer, not a {type(trainer).__name__}.")
    if "get_train_dataloader" in vars(trainer):
        raise ValueError(
            "This Trainer prefetches already. Call prepare once, with all the options."
        )
    training, evaluation = options_by_stage(options, train_transform)
    stats: dict[str, Stats] = {}
    vars(trainer)["prefetch_stats"] = stats
    # On the object, so that it serves every subclass and comes after whatever that overrides.
    for stage, chosen in (("train", training), ("eval", evaluation), ("test", evaluation)):
        name, report = f"get_{stage}_dataloader", partial(stats.__setitem__, stage)
        vars(trainer)[name] = partial(
            _get_loader, trainer, getattr(trainer, name), chosen, report, stage != "train"
        )
    resume = "get_resumed_dataloader"
    if not hasattr(Trainer, resume):
        vars(trainer)["train"] = partial(_train_with_our_skipping, trainer.train)
    elif getattr(type(trainer), resume) is getattr(Trainer, resume):
        vars(trainer)[resume] = accelerate.skip_first_batches
    return trainer


def _train_with_our_skipping(train: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
    """Train with our `skip_first_batches` in the Trainer's module. Older ones have no hook."""
    names = vars(trainer_module)
    theirs, names["skip_first_batches"] = names["skip_first_batches"], accelerate.skip_first_batches
    try:
        return train(*args, **named)
    finally:
        names["skip_first_batches"] = theirs


def _get_loader(
    trainer: Trainer,
    make: Callable[..., Any],
    options: dict[str, Any],
    report: Callable[[Stats], None],
    is_for_one_epoch: bool,
    /,
    *args: Any,
    **named: Any,
) -> accelerate.Prepared:
    loader = make(*args, **named)
    if accelerate.is_prefetching(loader):  # the Trainer keeps those with persistent workers
        return loader
    if not accelerate.is_prepared(loader):
        raise TypeError(
            f"This Trainer makes a {type(loader).__name__} that Accelerate has not prepared. "
            "Return self.accelerator.prepare(loader), or wrap it in a PrefetchLoader yourself."
        )
    loader = accelerate.prepare(trainer.accelerator, loader, **options)
    accelerate.report_stats(loader, report)
    if is_for_one_epoch:  # the Accelerator keeps every loader that it has ever prepared
        accelerate.close_after_each_epoch(loader)
    else:
        accelerate.continue_first_loader(loader)
    return loader
