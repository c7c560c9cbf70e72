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
    return traits.is_dataloader(loader) and refers_to_images(loader.dataset, loader.collate_fn)


def refers_to_images(dataset: Any, collate_fn: Any) -> bool:
    """Whether their code, or that of the objects that they hold, names an image library."""
    found = [dataset, collate_fn]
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
            for name in _names_in(value.__code__):
                # A function may import the library itself.
                is_library = name.partition(".")[0] in _LIBRARIES
                yield ModuleType(name) if is_library else value.__globals__.get(name)
            yield from _captured(value)
    elif not isinstance(value, type | ModuleType):
        yield from list(getattr(value, "__dict__", {}).values())
        yield from _methods_that_load(type(value))


def _methods_that_load(cls: type) -> Iterator[FunctionType]:
    """Those by which samples are asked for, and the class's methods that they name in turn."""
    names = ["__getitem__", "__getitems__", "__iter__", "__call__"]
    for name in names:
        for base in cls.__mro__:
            method = vars(base).get(name)
            method = method.__func__ if isinstance(method, staticmethod | classmethod) else method
            if isinstance(method, FunctionType) and not traits.is_torchs(method):
                yield method
                names += [each for each in _names_in(method.__code__) if each not in names]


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
