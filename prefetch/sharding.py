"""Refuses a wrapped DataLoader to a framework that would have sharded or rebuilt the plain one.

Accelerate and Lightning's Trainer pass over whatever is no DataLoader, without a word, and every
rank would then read all the data. Their `isinstance` test is the only sign that a wrapper gets, so
these checks go by who is asking. No framework is imported or patched.
"""

from types import FrameType

from torch.utils.data import DataLoader

_ACCELERATE_REMEDY = (
    "The right order is optimize(accelerator.prepare(loader)), or use "
    "prefetch.integrations.accelerate.prepare(accelerator, loader, ...)."
)


def check_type_test(caller: FrameType, wrapped: object) -> None:
    """Raise if `caller` asks for the wrapper's class to decide whether to shard it."""
    module = caller.f_globals.get("__name__", "")
    if module == "accelerate.accelerator":
        accelerator = caller.f_locals.get("self")
        if accelerator is None or not isinstance(wrapped, DataLoader):
            return
        if accelerator.num_processes > 1:
            harm = "every rank would read all the data"
        elif accelerator.gradient_accumulation_steps > 1:
            harm = "gradients would not be synced at the end of an epoch"
        elif accelerator.use_stateful_dataloader:
            harm = "its checkpoints would lack the loader's position"
        else:
            return
        raise TypeError(
            f"Accelerate cannot prepare a PrefetchLoader, so {harm}. {_ACCELERATE_REMEDY}"
        )
    if caller.f_code.co_name == "_prepare_dataloader" and "lightning" in module:
        connector = caller.f_locals["self"]
        is_distributed = isinstance(wrapped, DataLoader) and connector.trainer.world_size > 1
        if is_distributed and connector._requires_distributed_sampler(wrapped):
            raise TypeError(
                "Lightning cannot shard a PrefetchLoader, so every rank would read all the data. "
                "Pass the DataLoader itself, and give the Trainer a PrefetchCallback from "
                "prefetch.integrations.lightning. If each rank has its own data already, give it "
                "use_distributed_sampler=False."
            )


def only_tests_iter(caller: FrameType) -> bool:
    """Whether `caller` is Lightning's check that a loader is iterable, which DataLoaders skip."""
    is_lightning = "lightning" in caller.f_globals.get("__name__", "")
    return is_lightning and caller.f_code.co_name == "_check_dataloader_iterable"


def check_dataset_read(caller: FrameType) -> None:
    """Raise if `caller` reads the wrapper's dataset to build a DataLoader in its place."""
    if caller.f_globals.get("__name__") == "accelerate.data_loader":
        raise TypeError(
            "Accelerate would rebuild this PrefetchLoader as a plain loader, which neither "
            f"normalizes nor transforms. {_ACCELERATE_REMEDY}"
        )
