"""Whether `optimize` has anything to offer a loader, judged without loading a sample."""

import functools
import os
from collections.abc import Iterable, Iterator
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

from prefetch.source import traits

_LIBRARIES = ("PIL", "torchvision", "cv2", "albumentations", "timm")
_DECODERS = ("webdataset.autodecode", "datasets.features.image")
_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp")
_MAX_OBJECTS = 500
_MAX_ITEMS = 12  # of a list or a dict: enough for a pipeline, and a million paths cost nothing


def could_help(loader: Any) -> bool:
    """Whether it is a loader that `optimize` can run, and that seems to load images."""
    if traits.is_timm_loader(loader):
        loader = loader.loader
    elif traits.is_web_loader(loader):
        loader = loader.pipeline[0]
    return traits.is_dataloader(loader) and holds_images(loader.dataset, loader.collate_fn)


def holds_images(dataset: Any, collate_fn: Any) -> bool:
    """Whether their attributes lead to an image library's object, or to an image file's name.

    This is a guess, and so decides no value.
    """
    return any(map(_is_about_images, _reachable(dataset, collate_fn)))


def _reachable(*roots: Any) -> Iterator[Any]:
    """The nearest of the objects that attributes and items lead to."""
    found = list(roots)
    seen = set(map(id, found))
    for value in islice(found, _MAX_OBJECTS):  # breadth first, as the list grows
        yield value
        for part in _parts(value):
            if id(part) not in seen and not isinstance(part, bytes | int | float):
                seen.add(id(part))
                found.append(part)


def _is_about_images(value: Any) -> bool:
    if isinstance(value, str | os.PathLike):
        return str(value)[-5:].lower().endswith(_SUFFIXES)
    module = str((value if isinstance(value, type | FunctionType) else type(value)).__module__)
    return module.partition(".")[0] in _LIBRARIES or module in _DECODERS


def _parts(value: Any) -> Iterable[Any]:
    if type(value) in (list, tuple):
        return list(value[:_MAX_ITEMS])
    if isinstance(value, dict):  # such as the features of a Hugging Face dataset
        return list(islice(dict.values(value), _MAX_ITEMS))
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, type | ModuleType):
        return ()
    return list(getattr(value, "__dict__", {}).values())
