"""`PrefetchLoader`: its options, and the face of the DataLoader that it wraps."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Self

import torch

from prefetch.batch.fields import FieldNames, Fields
from prefetch.device import DeviceLike, resolve_device
from prefetch.engine.engine import Engine
from prefetch.engine.extension import Extension
from prefetch.engine.iterator import Batches
from prefetch.engine.work import DeviceWork
from prefetch.normalize import Normalize
from prefetch.normalize.formula import Statistic
from prefetch.source.opening import Source
from prefetch.stats.fast_paths import FastPaths
from prefetch.stats.summary import Stats


class PrefetchLoader:
    """Yields the batches of `loader` on `device`, preparing each while the one before is used.

    Args:
        loader: A DataLoader, or any iterable of batches. It is not modified.
        device: Where batches go. None is `get_device()`.
        mean, std, max_value, channel_dim, dtype, channels_last: Make a `Normalize` for the images.
        images: The field or fields to normalize, such as `"image"`, `0` or `"views.*"`.
        transform: Called with each batch after normalization, on the side stream.
        keep_on_cpu: Fields that are not moved.
        depth: How many batches are read but not yet yielded. 0 turns reading ahead off.
        background: Read on a thread. None does where that helps and cannot change the results.
        shared_buffers: Have workers collate into reused memory. None does where it applies.

    Other attributes, such as `dataset` and `sampler`, are those of `loader`.
    """

    _engine: Engine
    _options: dict[str, Any]

    def __init__(
        self,
        loader: Iterable[Any],
        device: DeviceLike = None,
        *,
        mean: Statistic | None = None,
        std: Statistic | None = None,
        max_value: float | None = None,
        channel_dim: int | None = None,
        dtype: torch.dtype | None = None,
        channels_last: bool = False,
        images: FieldNames | None = None,
        transform: Callable[[Any], Any] | None = None,
        keep_on_cpu: FieldNames = (),
        depth: int = 2,
        background: bool | None = None,
        shared_buffers: bool | None = None,
        _extension: Extension | None = None,
    ) -> None:
        _check_loader(loader)
        _check_options(transform, depth, background, shared_buffers)
        device = resolve_device(device)
        normalization: dict[str, Any] = {
            "mean": mean,
            "std": std,
            "max_value": max_value,
            "channel_dim": channel_dim,
            "dtype": dtype,
            "channels_last": channels_last,
        }
        normalize = Normalize(**normalization)
        normalizing = not normalize.is_identity
        self._extension = extension = _extension or Extension()
        self._wrapped = loader
        source = Source(
            loader,
            device,
            depth=depth,
            shared_buffers=shared_buffers,
            normalizing=normalizing or bool(extension.steps),
            setup=extension.worker_setup,
        )
        fields = Fields(images, keep_on_cpu, normalizing=normalizing)
        own = normalize if normalizing else None
        work = DeviceWork(device, fields, own, extension.steps, transform, depth)
        self._engine = Engine(
            source, work, FastPaths(device, own, extension.paths), depth, background
        )
        self._options = normalization | {
            "images": images,
            "transform": transform,
            "keep_on_cpu": keep_on_cpu,
            "depth": depth,
            "background": background,
            "shared_buffers": shared_buffers,
        }

    @property
    def loader(self) -> Any:
        """The object that was wrapped."""
        return self._wrapped

    @property
    def device(self) -> torch.device:
        return self._engine.device

    @property
    def stats(self) -> Stats:
        return self._engine.stats

    def __iter__(self) -> Iterator[Any]:
        return Batches(self._engine.start, self.__len__)

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return bool(self.loader)

    def set_epoch(self, epoch: int) -> None:
        """Tell the samplers, the dataset and the wrapped loader, and seed `transform` by it."""
        self._engine.progress.set_epoch(operator.index(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch yielded."""
        return self._engine.progress.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Have the next iteration go on from a saved position."""
        stop = partial(self._engine.rest, "a state was loaded. Iterate over the loader again")
        self._engine.progress.load_state_dict(state_dict, stop)

    def close(self) -> None:
        """Stop every iterator and worker. A later iteration starts new ones."""
        self._engine.stop("its loader was closed. Iterate over the loader again")
        self._engine.source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        # Protocols such as copying must not find the wrapped loader's methods.
        if name in ("_engine", "_options", "_wrapped") or name.startswith("__"):
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        return getattr(self.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("loader", "device", "stats") or (
            name in vars(self).get("_options", ()) and not hasattr(self.loader, name)
        ):
            raise AttributeError(f"A PrefetchLoader's {name} is fixed. Make a new PrefetchLoader.")
        is_own = name in ("_engine", "_options") or hasattr(type(self), name)
        if is_own or "_engine" not in vars(self) or not hasattr(self.loader, "__dict__"):
            super().__setattr__(name, value)
        else:
            setattr(self.loader, name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the same loader and options, and starts afresh."""
        return vars(self) | {"_engine": self.device}

    def __setstate__(self, state: dict[str, Any]) -> None:
        device = state.pop("_engine")
        vars(self).update(state)
        options: dict[str, Any] = self._options | {"_extension": self._extension}
        PrefetchLoader.__init__(self, self._wrapped, device, **options)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({type(self.loader).__name__}, device='{self.device}')"


def _check_loader(loader: Any) -> None:
    is_iterable = isinstance(loader, Iterable) or hasattr(type(loader), "__getitem__")
    if not is_iterable or isinstance(loader, str | bytes | Mapping):
        raise TypeError(
            f"loader must be a DataLoader or another iterable of batches, not a "
            f"{type(loader).__name__}. For a single batch, use to_device."
        )
    if hasattr(loader, "end_of_dataloader") and hasattr(loader, "gradient_state"):
        raise TypeError(
            "Reading ahead of a loader that Accelerate has prepared would make it sync gradients "
            "and trim metrics on the wrong steps. Use prefetch.integrations.accelerate.prepare."
        )


def _check_options(transform: Any, depth: Any, background: Any, shared_buffers: Any) -> None:
    if transform is not None and not callable(transform):
        raise TypeError(f"transform must be a function from batch to batch, not {transform!r}.")
    if isinstance(depth, bool) or not isinstance(depth, int):
        raise TypeError(f"depth must be a whole number of batches, such as 2, not {depth!r}.")
    if depth < 0:
        raise ValueError(f"depth={depth} is negative. Pass 0 to read nothing ahead, or 2.")
    for name, value in (("background", background), ("shared_buffers", shared_buffers)):
        if value is not None and not isinstance(value, bool):
            raise TypeError(f"{name} must be True, False or None, not {value!r}.")
    if background and depth == 0:
        raise ValueError("background=True reads ahead, which depth=0 forbids. Raise depth.")
