"""Tells whether the code that made a tensor may write to it again, and clones such a tensor."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from prefetch.batch.flat import take_apart
from prefetch.batch.leaves import is_dense
from prefetch.batch.tree import Tree, in_attributes
from prefetch.subclass import like, plain
from prefetch.torch_private import other_users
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
    is_ours = _may_be_taken(tensor) and other_users(tensor) == 0
    return tensor if is_ours else clone_tensor(tensor)


def call_for_own_tensors(
    call: Callable[[Any], Any], batch: Any, tensors: Iterable[Tensor]
) -> tuple[Any, list[Tensor] | None]:
    """`call(batch)`, with a clone of each plain tensor whose memory `call` may have kept.

    Also returns its tensors, unless it holds others that `call` may have kept. `tensors` are those
    of `batch`. A storage's count of users tells, as version counters miss a CUDA graph's writes.
    """
    before = {_memory(one): other_users(one) + 1 for one in tensors if is_dense(one)}
    tree = take_apart(call(_with_new_objects(take_apart(batch, raw=True))[0]), raw=True)
    result, leaves = _with_new_objects(tree)
    is_known = _has_only_plain_tensors(tree)
    del tree  # and with it the objects that `call` has returned
    if kept := _kept(leaves, before):
        # The host would clone a pinned one before a copy from the device has arrived.
        clones = {
            id(one): _clone_expanded(one) for one in kept if not (one.is_cpu and one.is_pinned())
        }
        is_known &= len(clones) == len(kept)
        tree = take_apart(result, raw=True)
        result = tree.build(leaves := [clones.get(id(leaf), leaf) for leaf in tree.leaves])
    return result, leaves if is_known else None


def _has_only_plain_tensors(tree: Tree) -> bool:
    inner = in_attributes(tree)
    has_others = tree.hides_parts or inner.hides_parts or inner.leaves
    return not has_others and all(map(is_dense, tree.leaves))


def _kept(results: list[Tensor], before: dict[int, int]) -> list[Tensor]:
    """Those whose storage has more users than it had `before`, and among the results."""
    users, places = before.copy(), list(map(_memory, results))
    for place in places:
        users[place] = users.get(place, 0) + 1
    return [
        tensor
        for tensor, place in zip(results, places, strict=True)
        if other_users(tensor) >= users[place] or not (place in before or _owns_memory(tensor))
    ]


def _clone_expanded(tensor: Tensor) -> Tensor:
    """A clone that repeats its values as the tensor does, without room for each repeat."""
    if all(strides := plain(tensor).stride()):
        return clone_tensor(tensor)
    values = plain(tensor)[tuple(slice(None if stride else 1) for stride in strides)]
    return _new_object(tensor, on=values.clone().expand(tensor.shape))


def _with_new_objects(tree: Tree) -> tuple[Any, list[Tensor]]:
    """The batch with a new object for each plain tensor, and these objects."""
    new = {id(leaf): _new_object(leaf) for leaf in tree.leaves if is_dense(leaf)}
    return tree.build([new.get(id(leaf), leaf) for leaf in tree.leaves]), list(new.values())


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _owns_memory(tensor: Tensor) -> bool:
    """Whether only its storage reaches its memory. One that an array shares cannot be resized."""
    return tensor.untyped_storage().resizable()


def _may_be_taken(tensor: Tensor) -> bool:
    is_large = tensor.is_cpu and is_dense(tensor) and tensor.nbytes > SMALL_BYTES
    return is_large and _owns_memory(tensor) and not tensor.untyped_storage().is_shared()


def _new_object(tensor: Tensor, on: Tensor | None = None) -> Tensor:
    """One with its class and attributes, and its memory or that of the plain tensor `on`."""
    alias = plain(tensor).detach() if on is None else on
    if type(tensor) is not Tensor:
        alias.__class__ = type(tensor)  # `as_subclass` would make a view, which is a second user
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
