"""Tensor subclasses that only add metadata, such as torchvision's `BoundingBoxes`."""

import torch
from torch import Tensor


def is_metadata_subclass(cls: type[Tensor]) -> bool:
    """Whether an instance is just a plain tensor and the attributes in its `__dict__`."""
    return (
        cls.__torch_dispatch__ is Tensor.__torch_dispatch__
        and cls.to is Tensor.to
        and not issubclass(cls, torch.nn.Parameter)
        and not getattr(cls, "__slots__", ())
    )


def plain(tensor: Tensor) -> Tensor:
    """The same memory as a plain tensor, so that no subclass hook sees our operations."""
    if type(tensor) is Tensor or not is_metadata_subclass(type(tensor)):
        return tensor
    return Tensor.as_subclass(tensor, Tensor)


def like(result: Tensor, original: Tensor) -> Tensor:
    """Undo `plain`: give `result` the class and the metadata of `original`."""
    if type(original) is Tensor or not is_metadata_subclass(type(original)):
        return result
    return with_metadata(result, type(original), vars(original))


def with_metadata(tensor: Tensor, cls: type[Tensor], metadata: dict[str, object]) -> Tensor:
    wrapped = Tensor.as_subclass(tensor, cls)
    for name, value in metadata.items():
        # A later operation may append to these, and the source must not see that.
        vars(wrapped)[name] = value.copy() if isinstance(value, dict | list) else value
    return wrapped
