"""Cloning a tensor that its source may write to again."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from prefetch.batch.flat import take_apart
from prefetch.batch.leaves import is_dense
from prefetch.subclass import like, plain
from prefetch.torch_private import has_own_storage
from prefetch.transfer.copy_plan import SMALL_BYTES


def with_new_tensor_objects(batch: Any, keeps_arrays: bool) -> Any:
    """The batch with a new object for each large tensor, on the same memory.

    Once the caller has dropped `batch`, a storage's count of users shows if the source keeps it.
    """
    tree = take_apart(batch, raw=keeps_arrays)
    if not any(map(_may_be_taken, tree.leaves)):
        return batch
    return tree.build([_new_object(leaf) if _may_be_taken(leaf) else leaf for leaf in tree.leaves])


def take_or_clone(tensor: Tensor) -> Tensor:
    """A tensor of `with_new_tensor_objects` if nothing else reaches its memory, or else a clone."""
    is_ours = _may_be_taken(tensor) and has_own_storage(tensor)
    return tensor if is_ours else clone_tensor(tensor)


def call_for_new_tensors(call: Callable[[], Any], inputs: Iterable[Tensor]) -> Any:
    """The batch that `call` returns, with a clone of each tensor whose memory it also keeps.

    Its next call may write to that, unseen if by a CUDA graph. Views of `inputs` stay as they are.
    """
    given = {_memory(tensor) for tensor in inputs}
    tree = take_apart(batch := call(), raw=True)
    places = [_memory(leaf) for leaf in tree.leaves]
    views = Counter(place for place in places if place and place not in given)
    if not views:
        return batch
    pairs = zip(tree.leaves, places, strict=True)
    batch = tree.build([_new_object(leaf) if place in views else leaf for leaf, place in pairs])
    del pairs
    tree = take_apart(batch, raw=True)  # which drops the objects that `call` has returned

    def is_kept(leaf: Tensor) -> bool:
        return (place := _memory(leaf)) in views and not has_own_storage(leaf, views[place])

    return tree.build([clone_tensor(leaf) if is_kept(leaf) else leaf for leaf in tree.leaves])


def _memory(tensor: Tensor) -> int:
    """The address of its storage, or 0 if it cannot be replaced by a new object."""
    return tensor.untyped_storage().data_ptr() if is_dense(tensor) else 0


def _may_be_taken(tensor: Tensor) -> bool:
    if not (is_dense(tensor) and tensor.is_cpu and tensor.nbytes > SMALL_BYTES):
        return False
    storage = tensor.untyped_storage()
    # One that an array, a buffer or a file shares cannot be resized.
    return storage.resizable() and not storage.is_shared()


def _new_object(tensor: Tensor) -> Tensor:
    alias = like(plain(tensor).detach(), tensor)
    vars(alias).update(vars(tensor))
    return alias


def clone_tensor(tensor: Tensor) -> Tensor:
    """A copy with the same class and attributes, and an autograd leaf if `tensor` is one."""
    if isinstance(tensor, torch.nn.Parameter):
        return tensor  # an optimizer knows it by its identity
    if tensor.requires_grad and tensor.is_leaf:
        copy = like(plain(tensor).detach().clone(), tensor).requires_grad_()
        _forward_gradients(copy, tensor)
    else:
        copy = like(plain(tensor).clone(), tensor)
    if type(tensor) is Tensor and (attributes := vars(tensor)):
        vars(copy).update(attributes)
    return copy


def _forward_gradients(copy: Tensor, original: Tensor) -> None:
    """Make backward fill `.grad` on both, as they are one tensor in the plain loader."""
    latest: list[Tensor] = []

    def remember(gradient: Tensor) -> None:
        latest[:] = [gradient]

    def accumulate(_: Tensor) -> None:  # not called by `torch.autograd.grad`
        gradient = latest.pop()
        original.grad = gradient.clone() if original.grad is None else original.grad + gradient

    copy.register_hook(remember)
    copy.register_post_accumulate_grad_hook(accumulate)
