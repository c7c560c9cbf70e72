"""`PrefetchLoader`: its options, and how it forwards attributes to the loader that it wraps."""

import functools
import inspect
import numbers
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, Self, TypedDict, TypeVar, Unpack, overload

import torch

from prefetch import old_pickles, sharding, stored_names
from prefetch.batch.fields import FieldNames, Fields
from prefetch.device import DeviceLike, resolve_device
from prefetch.engine.engine import Engine
from prefetch.engine.issuer import NormalizeImages
from prefetch.engine.iterator import LoaderIterator
from prefetch.engine.randomness import SeededTransform
from prefetch.extension import Extension
from prefetch.normalize import Normalize
from prefetch.normalize.formula import Statistic
from prefetch.source import traits
from prefetch.source.opening import Source
from prefetch.stats.fast_paths import FastPaths
from prefetch.stats.summary import Stats

Batch = TypeVar("Batch", covariant=True)

_OWN = ("_engine", "_extension", "_options", "_wrapped")
_ARGUMENTS, _PICKLE_FORMAT = "_prefetch_arguments", 2


class LoaderOptions(TypedDict, total=False):
    """`PrefetchLoader`'s keyword options, except `transform`, which decides the batch type."""

    mean: Statistic | None
    std: Statistic | None
    max_value: float | None
    channel_dim: int | None
    dtype: torch.dtype | None
    channels_last: bool
    images: FieldNames | None
    seed: int | None
    keep_on_cpu: FieldNames
    depth: int
    background: bool | None
    shared_buffers: bool | None
    _extension: Extension | None


class PrefetchLoader(Generic[Batch]):
    """Yields the batches of `loader` on `device`, preparing each while the one before is used.

    Args:
        loader: A DataLoader, or any iterable of batches. Its settings are not changed.
        device: Where batches go. None is `get_device()`.
        mean, std, max_value, channel_dim, dtype, channels_last: Make a `Normalize` for the images.
        images: The field or fields to normalize, such as `"image"`, `0` or `"views.*"`.
        transform: Called with each batch after normalization, on the side stream.
        seed: Of the random numbers in `transform`, on all ranks alike. None derives it from
            `torch.initial_seed()` and the rank.
        keep_on_cpu: Fields that are not moved.
        depth: How many batches are read but not yet yielded. 0 turns reading ahead off.
        background: Read on a thread. None does where that helps and cannot change the results.
        shared_buffers: Have workers collate into reused memory. None does where it applies.

    Other attributes, such as `dataset` and `sampler`, are those of `loader`.
    """

    _engine: Engine
    _options: dict[str, Any]

    @overload
    def __init__(
        self,
        loader: Iterable[Batch],
        device: DeviceLike = None,
        *,
        transform: None = None,
        **options: Unpack[LoaderOptions],
    ) -> None: ...

    @overload
    def __init__(
        self,
        loader: Iterable[Any],
        device: DeviceLike = None,
        *,
        transform: Callable[[Any], Batch] | None,
        **options: Unpack[LoaderOptions],
    ) -> None: ...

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
        seed: int | None = None,
        keep_on_cpu: FieldNames = (),
        depth: int = 2,
        background: bool | None = None,
        shared_buffers: bool | None = None,
        _extension: Extension | None = None,
    ) -> None:
        _check_loader(loader)
        _check_options(transform, seed, depth, background, shared_buffers)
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
        extension = _extension or Extension()
        self._wrapped = loader
        source = Source(
            loader,
            device,
            depth=depth,
            shared_buffers=shared_buffers,
            normalization=normalization,
            normalizing=normalizing or bool(extension.steps),
            extension=extension,
        )
        self._extension = extension = source.kept.extension
        seed = None if seed is None else int(seed)
        fields = Fields(
            images,
            keep_on_cpu,
            normalizing=normalizing,
            scaling=normalize.has_arithmetic,
            keeps_arrays=extension.keeps_arrays and not normalizing and transform is None,
        )
        self._engine = Engine(
            source,
            device,
            fields,
            [*extension.steps, NormalizeImages(normalize)] if normalizing else extension.steps,
            None if transform is None else SeededTransform(transform, seed, device),
            FastPaths(device, normalize if normalizing else None, extension),
            depth,
            background,
        )
        self._options = normalization | {
            "images": images,
            "transform": transform,
            "seed": seed,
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

    def __iter__(self) -> Iterator[Batch]:
        iterator = LoaderIterator(self._engine, self.__len__)
        # Opening draws a seed, and would shift the shuffles from those of the plain loader.
        is_test = sharding.only_tests_iter(sys._getframe(1)) and traits.is_dataloader(self.loader)
        return iterator if is_test else iterator.open()

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        try:
            return bool(self.loader)
        except TypeError:  # a DataLoader over a stream has a `__len__` that raises
            return True

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the samplers, the dataset, the wrapped loader and `transform`."""
        self._engine.progress.set_epoch(operator.index(epoch))

    def state_dict(self) -> dict[str, Any]:
        """Save the position after the last batch yielded."""
        return self._engine.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any], *, strict: bool = True) -> None:
        """Make the next iteration continue from a saved position.

        That iteration raises if the source does not repeat the saved epoch. With `strict=False` it
        warns.
        """
        self._engine.load_state_dict(state_dict, strict=strict)

    def close(self) -> None:
        """Stop every iterator and worker. A later iteration starts new ones."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property  # type: ignore[misc]
    def __class__(self) -> type[Self]:
        """The real class. `isinstance` reads this before it says that we are no DataLoader."""
        loader = vars(self).get("_wrapped")
        while issubclass(type(loader), PrefetchLoader):
            loader = vars(loader)["_wrapped"]
        sharding.check_type_test(sys._getframe(1), loader)
        return type(self)

    def __getattr__(self, name: str) -> Any:
        if name == "dataset":
            sharding.check_dataset_read(sys._getframe(1))
        # Protocols such as copying must not find the wrapped loader's methods.
        if name in _OWN or name.startswith("__"):
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        loader = self._wrapped
        if name in self._options and not hasattr(loader, name):
            return self._options[name]
        value = getattr(loader, name)
        if inspect.ismethod(value) and value.__self__ is loader and hasattr(type(loader), name):
            return self._wrapping_result(value)
        return value

    def _wrapping_result(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Keep the wrapper around a loader that `method` returns, as `.with_epoch(3)` does."""

        @functools.wraps(method)
        def call(*arguments: Any, **options: Any) -> Any:
            result = method(*arguments, **options)
            if result is self._wrapped:
                return self
            if type(result) is not type(self._wrapped):
                return result
            other = object.__new__(type(self))
            state = self.__getstate__()
            state[_ARGUMENTS]["loader"] = result
            other.__setstate__(state)
            return other

        return call

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("loader", "device", "stats") or self._is_option(name):
            raise AttributeError(f"A PrefetchLoader's {name} is fixed. Make a new PrefetchLoader.")
        if self._is_own(name):
            super().__setattr__(name, value)
        else:
            self._engine.source.set_attribute(name, value)

    def __delattr__(self, name: str) -> None:
        if self._is_own(name):
            super().__delattr__(name)
        else:
            delattr(self._wrapped, name)

    def _is_option(self, name: str) -> bool:
        """Whether a write to `name` can only be meant for one of our options."""
        options = vars(self).get("_options", {})
        if name not in options or name in vars(self) or hasattr(self._wrapped, name):
            return False
        return name != "seed" or options["seed"] is not None  # programs keep their own there

    def _is_own(self, name: str) -> bool:
        """Whether the attribute belongs on the wrapper, and not on the wrapped loader."""
        if name in _OWN or name.startswith("__") or "_options" not in vars(self):
            return True
        if name in vars(self) or hasattr(type(self), name):
            return True
        is_subclass = not type(self).__module__.startswith("prefetch.")
        can_take_it = hasattr(self._wrapped, "__dict__")
        return not hasattr(self._wrapped, name) and (is_subclass or not can_take_it)

    def __getstate__(self) -> dict[str, Any]:
        """Return the arguments that rebuild this loader, and a subclass's attributes."""
        arguments = {
            "format": _PICKLE_FORMAT,
            "function": self._extension.function,
            "loader": self._wrapped,
            "device": self.device,
            "options": {**self._options, **self._extension.arguments},
        }
        attributes = {name: value for name, value in vars(self).items() if name not in _OWN}
        return attributes | {_ARGUMENTS: arguments}

    def __setstate__(self, state: dict[str, Any]) -> None:
        arguments = state.pop(_ARGUMENTS, None) or old_pickles.loader_arguments(state)
        if arguments.get("format", 0) > _PICKLE_FORMAT:
            raise ValueError("A newer version of prefetch has pickled this loader. Upgrade it.")
        vars(self).update(state)
        options = old_pickles.accepted_options(arguments["options"])
        options = stored_names.options_for(arguments["function"], options)
        PrefetchLoader.__init__(self, arguments["loader"], arguments["device"], **options)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({type(self.loader).__name__}, device='{self.device}')"


def _check_loader(loader: object) -> None:
    is_iterable = isinstance(loader, Iterable) or hasattr(type(loader), "__getitem__")
    if not is_iterable or isinstance(loader, str | bytes | Mapping):
        raise TypeError(
            f"loader must be a DataLoader or another iterable of batches, not a "
            f"{type(loader).__name__}. For a single batch, use to_device."
        )
    if hasattr(loader, "end_of_dataloader") and hasattr(loader, "gradient_state"):
        raise TypeError(
            "Reading ahead of a loader that Accelerate has prepared would make it sync gradients "
            "and trim metrics on the wrong steps. Use prefetch.optimize, or "
            "prefetch.integrations.accelerate.prepare."
        )


def _check_options(
    transform: object, seed: object, depth: object, background: object, shared_buffers: object
) -> None:
    if transform is not None and not callable(transform):
        raise TypeError(f"transform must be a function from batch to batch, not {transform!r}.")
    if seed is not None and (isinstance(seed, bool) or not isinstance(seed, numbers.Integral)):
        raise TypeError(f"seed must be a whole number or None, not {seed!r}.")
    if isinstance(depth, bool) or not isinstance(depth, int):
        raise TypeError(f"depth must be a whole number of batches, such as 2, not {depth!r}.")
    if depth < 0:
        raise ValueError(f"depth={depth} is negative. Pass 0 to read nothing ahead, or 2.")
    for name, value in (("background", background), ("shared_buffers", shared_buffers)):
        if value is not None and not isinstance(value, bool):
            raise TypeError(f"{name} must be True, False or None, not {value!r}.")
    if background and depth == 0:
        raise ValueError("background=True reads ahead, which depth=0 forbids. Raise depth.")
