"""Whether `optimize` has anything to offer a loader, judged without loading a sample."""

import functools
from collections.abc import Iterator
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from prefetch.source import traits
from prefetch.stats.fast_paths import FastPaths
from prefetch.vision.loaders import is_timms, is_web_loader

_LIBRARIES = ("PIL", "torchvision", "cv2", "albumentations", "timm")
_DECODERS = ("webdataset.autodecode", "datasets.features.image")
_MAX_OBJECTS = 500
_MAX_ITEMS = 12  # of a list or a dict: enough for a pipeline, and a million paths cost nothing


def could_help(loader: Any) -> bool:
    """Whether it is a loader that `optimize` can run, whose code refers to an image library."""
    if is_timms(loader):
        loader = loader.loader
    elif is_web_loader(loader):
        loader = loader.pipeline[0]
    if not traits.can_copy(loader):
        return False
    found = [loader.dataset, loader.collate_fn]
    seen = set(map(id, found))
    for value in islice(found, _MAX_OBJECTS):  # breadth first, as the list grows
        module = _module_of(value)
        if module.partition(".")[0] in _LIBRARIES or module in _DECODERS:
            return True
        for part in _parts(value):
            if id(part) not in seen and not isinstance(part, str | bytes | int | float):
                seen.add(id(part))
                found.append(part)
    return False


def _module_of(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    return str((value if isinstance(value, type | FunctionType) else type(value)).__module__)


def _parts(value: Any) -> Iterator[Any]:
    """What an object holds, and what its code names."""
    if type(value) in (list, tuple, dict):
        yield from islice(value.values() if type(value) is dict else value, _MAX_ITEMS)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, FunctionType):
        if not traits.is_torchs(value):
            yield from map(value.__globals__.get, _names_in(value.__code__))
            yield from _captured(value)
    elif not isinstance(value, type | ModuleType):
        yield from list(getattr(value, "__dict__", {}).values())
        for name in ("__getitem__", "__iter__", "__call__"):
            yield getattr(type(value), name, None)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _captured(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue


FastPaths.optimize_helps = could_help  # for the advice in `stats`, which may not import this
