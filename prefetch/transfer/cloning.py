"""Cloning a tensor that its source may write to again."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from prefetch.batch.flat import take_apart
from prefetch.batch.leaves import is_dense
from prefetch.batch.tree import Tree
from prefetch.subclass import like, plain
from prefetch.torch_private import other_users
from prefetch.transfer.copy_plan import SMALL_BYTES

# A batch, its tensors, and whether it may hide further ones.
Listed = tuple[Any, list[Tensor], bool]


def with_new_tensor_objects(batch: Any, keeps_arrays: bool) -> Any:
    """The batch with a new object for each large tensor, on the same memory.

    Once the caller has dropped `batch`, a storage's count of users shows if the source keeps it.
    """
    tree = take_apart(batch, raw=keeps_arrays)
    return _renewed(tree, _may_be_taken)[0] if any(map(_may_be_taken, tree.leaves)) else batch


def take_or_clone(tensor: Tensor) -> Tensor:
    """A tensor of `with_new_tensor_objects` if nothing else reaches its memory, or else a clone."""
    is_ours = _may_be_taken(tensor) and other_users(tensor) == 0
    return tensor if is_ours else clone_tensor(tensor)


def call_and_unshare(call: Callable[[Any], Any], batch: Any, tensors: Iterable[Tensor]) -> Listed:
    """`call(batch)`, with a clone of each tensor whose memory `call` may have kept.

    Its next call may write there, unseen if by a CUDA graph. `tensors` are those of `batch`.
    """
    # The users that each storage has if `call` keeps none: these, and the result's.
    users = Counter({_memory(one): other_users(one) + 1 for one in filter(is_dense, tensors)})
    result = call(_renewed(take_apart(batch, raw=True), is_dense)[0])
    result, leaves, hides_parts = _renewed(take_apart(result, owned=True, raw=True), is_dense)
    users.update(map(_memory, filter(is_dense, leaves)))
    are_ours = [_owns_memory(leaf) and other_users(leaf) < users[_memory(leaf)] for leaf in leaves]
    if not all(are_ours):
        pairs = zip(leaves, are_ours, strict=True)
        leaves = [leaf if is_ours else clone_tensor(leaf) for leaf, is_ours in pairs]
        result = take_apart(result, owned=True, raw=True).build(leaves)
    return result, leaves, hides_parts


def _renewed(tree: Tree, is_chosen: Callable[[Tensor], bool]) -> Listed:
    leaves = [_new_object(leaf) if is_chosen(leaf) else leaf for leaf in tree.leaves]
    return tree.build(leaves), leaves, tree.hides_parts


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _owns_memory(tensor: Tensor) -> bool:
    """Whether only its storage reaches its memory. One that an array shares cannot be resized."""
    return is_dense(tensor) and tensor.untyped_storage().resizable()


def _may_be_taken(tensor: Tensor) -> bool:
    is_large = tensor.is_cpu and is_dense(tensor) and tensor.nbytes > SMALL_BYTES
    return is_large and _owns_memory(tensor) and not tensor.untyped_storage().is_shared()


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
