"""Repeatable streams of batches, from our datasets or the user's loader, and comparing them."""

import copy
import dataclasses
import importlib
import os
import random
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler

from prefetch import PrefetchLoader
from prefetch.cli import datasets
from prefetch.cli.errors import BadInput, describe
from prefetch.device import device_module, has_streams, resolve_device
from prefetch.limits import cores
from prefetch.source import traits
from prefetch.source.traits import data_loader_in

Batches = Generator[Any, None, None]

CHECKED_BATCHES = 4  # by `bench`
_ENDLESS = 2**40


class DataSource:
    """Opens the same stream of batches as often as asked, with other DataLoader settings.

    Attributes:
        loader: None unless it is a DataLoader whose settings we can change.
        first_batches: The first `count`, or all if there are fewer.
    """

    def __init__(
        self,
        name: str,
        make: Callable[[], Any],
        count: int,
        *,
        is_users: bool = False,
        workers: int | None = None,
    ) -> None:
        self.name, self._make, self.count, self.is_users = name, make, count, is_users
        _seed()
        with self.errors_as_bad_input():
            loader = make()
        if isinstance(loader, PrefetchLoader):
            raise BadInput(f"--loader {name} returns a PrefetchLoader. Return what it wraps.")
        if not isinstance(loader, Iterable) or isinstance(loader, str | bytes | dict):
            raise BadInput(f"--loader {name} returns a {type(loader).__name__}, not a loader.")
        if workers is not None:
            if not traits.is_stock(loader):
                raise BadInput(f"--workers needs a DataLoader, which {name} does not give.")
            loader = _with_settings(loader, {"num_workers": workers})
        self.loader: Any = loader if traits.is_stock(loader) else None
        self.workers: int = getattr(data_loader_in(loader), "num_workers", 0)
        self.prefetch_factor: int | None = getattr(self.loader, "prefetch_factor", None)
        self._is_one_shot = isinstance(loader, Iterator)
        self._is_in_order: bool = getattr(data_loader_in(loader), "in_order", True)
        self._generators = [(g, g.get_state()) for g in traits.own_generators(self.loader)]
        self.first_batches = self._read_first()
        if not self.first_batches:
            raise BadInput(f"--loader {name} yields no batches.")

    @property
    def reads_files(self) -> bool:
        """Whether it is our own loader of image files."""
        return not self.is_users and isinstance(self.loader.dataset, datasets.Folder)

    def open(self, **settings: Any) -> Any:
        """A new loader, with every random generator reset."""
        _seed()
        if self.loader is None:
            return RestartingIterable(self._make) if self._is_one_shot else self._make()
        for generator, state in self._generators:
            generator.set_state(state)
        return _with_settings(self.loader, settings)

    def open_plain(self, **settings: Any) -> Any:
        """Open the loader of an ordinary script, in which our datasets normalize their images."""
        if not self.is_users:
            settings["dataset"] = datasets.normalized(self.loader.dataset)
        return self.open(**settings)

    @cached_property
    def is_repeatable(self) -> bool:
        """Whether it gives `first_batches` every time, so that other batches are a fault."""
        if not self._is_in_order:
            return False  # The order then depends on timing, and may repeat by chance.
        readings = (self._read_first() for _ in range(3 if self.is_users else 0))
        return not any(difference(batches, self.first_batches) for batches in readings)

    def _read_first(self) -> list[Any]:
        with self.errors_as_bad_input():  # Copies, as a source may refill its tensors.
            return [copy.deepcopy(batch) for batch in islice(self.open(), self.count)]

    @contextmanager
    def errors_as_bad_input(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # They keep a DataLoader's workers alive.
            if isinstance(error, BadInput):
                raise
            what = f"--loader {self.name}" if self.is_users else f"reading the {self.name} data"
            raise BadInput(f"{what} failed with {describe(error)}") from error


class RestartingIterable:
    """Makes a one-shot iterator anew for each epoch."""

    def __init__(self, make: Callable[[], Iterator[Any]]) -> None:
        self._make = make

    def __iter__(self) -> Iterator[Any]:
        return self._make()


def _seed() -> None:
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def _with_settings(loader: Any, settings: dict[str, Any]) -> Any:
    loader = copy.copy(loader)
    vars(loader).update(settings, _iterator=None)  # a DataLoader refuses some assignments
    if loader.num_workers:
        loader.prefetch_factor = loader.prefetch_factor or 2
    else:
        vars(loader).update(prefetch_factor=None, persistent_workers=False, timeout=0)
    return loader


def epochs(loader: Iterable[Any]) -> Batches:
    """One epoch after another, without end. Closing this also closes a `PrefetchLoader`."""
    with loader if isinstance(loader, PrefetchLoader) else nullcontext():
        is_empty = False
        while not is_empty:
            is_empty = True
            for batch in loader:
                is_empty = False
                yield batch
    raise BadInput("--loader ran dry. Have its function make a new loader at each call.")


def choose_device(name: str | None) -> torch.device:
    """The device that `--device` names, which becomes the current one."""
    try:
        device = resolve_device(name)
    except ValueError as error:
        absent = f"--device {name} is not available. Leave it out, or use cpu."
        raise BadInput(absent if name else error) from error
    if has_streams(device):
        device_module(device).set_device(device.index)  # pinning and the rivals use the current one
    return device


def choose_source(options: Namespace, device: torch.device, size: int) -> DataSource:
    """The source that the flags of `bench` and `tune` name."""
    if options.loader:
        for flag in ("batch-size", "size", "recipe"):
            if getattr(options, flag.replace("-", "_")) is not None:
                raise BadInput(f"--{flag} cannot change --loader. Set it in your function.")
        return users_source(options.loader, CHECKED_BATCHES, options.workers)
    name = "folder" if options.data else options.source or "jpeg"
    dataset: Any
    if name in ("folder", "jpeg"):
        folder = options.data or datasets.generated_jpegs()
        dataset = datasets.Folder(folder, size, options.recipe or "basic")
    elif options.recipe:
        raise BadInput(f"--recipe needs image files, and --source {name} has none. Leave one out.")
    else:
        dataset = datasets.Decoded(size) if name == "decoded" else datasets.Detection(size)
    workers = options.workers
    if workers is None:
        only_decodes = name in ("folder", "jpeg") and options.model in (None, "none")
        workers = min(cores(), 16) if only_decodes else min(max(cores() // 2, 1), 8)
    loader = DataLoader(
        dataset,
        options.batch_size or (128 if has_streams(device) and name != "detection" else 16),
        sampler=RandomSampler(dataset, num_samples=_ENDLESS),
        num_workers=workers,
        collate_fn=datasets.collate_lists if name == "detection" else None,
    )
    return DataSource(name, lambda: loader, CHECKED_BATCHES)


def users_source(name: str, count: int, workers: int | None = None) -> DataSource:
    """Import the function that `--loader` names."""
    module_name, _, function_name = name.partition(":")
    if not module_name or not function_name:
        raise BadInput(f"--loader {name} is not MODULE:FUNCTION, such as train:make_loader.")
    if os.getcwd() not in sys.path:  # as `python -m` has it, but not a console script
        sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:  # a script may parse its arguments when imported
        raise BadInput(f"--loader {name}: cannot import it: {describe(error)}") from error
    function = getattr(module, function_name, None)
    if not callable(function):
        raise BadInput(f"--loader {name}: {module_name} has no function {function_name}.")
    return DataSource(name, function, count, is_users=True, workers=workers)


def difference(got: Any, wanted: Any, where: str = "batch") -> str | None:
    """Describe the first difference between two batches, in type or value.

    Devices may differ, and arrays may have become tensors. It does not use `Tree`, since a fault
    there would then hide itself.
    """
    if isinstance(wanted, np.ndarray) and isinstance(got, Tensor):
        got = got.detach().cpu().numpy()
    if type(got) is not type(wanted):
        return f"{where} is a {type(got).__name__}, not a {type(wanted).__name__}"
    ours, theirs = _parts(got), _parts(wanted)
    if ours is None or theirs is None:
        return None if is_equal(got, wanted) else f"{where} has other values"
    if list(ours) != list(theirs):
        return f"{where} has the fields {list(ours)}, not {list(theirs)}"
    found = (difference(ours[key], theirs[key], f"{where}.{key}") for key in theirs)
    return next(filter(None, found), None)


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Tensor):
        return dict(enumerate(value.unbind())) if value.is_nested else None
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, np.ndarray):
        return dict(enumerate(value.flat)) if value.dtype == object else None
    if isinstance(value, type):
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "to_dict"):  # graphs, whose attributes refer back to them
        return dict(value.to_dict())
    if type(value).__eq__ is not object.__eq__ and not hasattr(value, "to"):
        return None
    slots = getattr(value, "__slots__", ())
    attributes = {name: getattr(value, name, None) for name in slots}
    attributes |= getattr(value, "__dict__", {})
    return {name: part for name, part in attributes.items() if not name.startswith("__")} or None


def is_equal(got: Any, wanted: Any) -> bool:
    try:
        if isinstance(wanted, Tensor):
            torch.testing.assert_close(got.cpu(), wanted.cpu(), rtol=0, atol=0, equal_nan=True)
        elif isinstance(wanted, np.ndarray | float):
            np.testing.assert_array_equal(got, wanted, strict=True)  # NaN equals NaN here
        else:
            return bool(got == wanted)
    except AssertionError:
        return False
    return True
