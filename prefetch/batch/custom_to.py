"""Objects with a `.to()` of their own.

Only the object knows which of its tensors move and what else changes with them, so its `.to()`
is called, on a private copy. Its tensors have by then travelled with the rest of the batch, and
each `tensor.to(device)` that it makes is answered with the one that has arrived.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from prefetch.batch.leaves import is_dense
from prefetch.batch.tree import Node, Tree
from prefetch.subclass import like, plain


def rebuild(
    tree: Tree, before: list[Tensor], after: list[Tensor], device: torch.device
) -> tuple[Any, list[Tensor]]:
    """The batch with `after` for its leaves, and every tensor that may be in it.

    `before` is what an object's `.to()` gets to see of those leaves.
    """
    if not tree.has_custom_to:
        return tree.build(after), after
    tensors = list(after)

    def move(node: Node) -> Any:
        shown = {position: _alias(before[position]) for position in node.positions()}
        arrived = {id(tensor): after[position] for position, tensor in shown.items()}
        private = node.build(shown)
        with _Arrivals(arrived, device, tensors):
            moved = private.to(device)
        return private if moved is None else moved

    return tree.build(after, move), tensors


def _alias(tensor: Tensor) -> Tensor:
    """A new object for the same values, since `.to()` may assign to `.data`, as modules do."""
    if is_dense(tensor):
        return like(plain(tensor).detach(), tensor)
    return copy.copy(tensor) if isinstance(tensor, torch.nn.Parameter) else tensor


class _Arrivals(TorchFunctionMode):
    """Answers each `tensor.to(device)` with the copy that is on the device already."""

    def __init__(self, arrived: dict[int, Tensor], device: torch.device, made: list[Tensor]):
        super().__init__()
        self._arrived = arrived
        self._device = device
        self._made = made

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if self._is_move(getattr(func, "__name__", ""), args, kwargs):
            tensor = self._arrived.get(id(args[0]))
            if tensor is not None and tensor.device != self._device:
                return tensor  # named by keep_on_cpu
            # Nothing guards the source of a copy that we did not plan, so it must block.
            options = [False if option is True else option for option in args[1:]]
            args = [args[0] if tensor is None else tensor, *options]
            kwargs = {name: value for name, value in kwargs.items() if name != "non_blocking"}
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            self._made.append(result)
        return result

    def _is_move(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        if name != "to":
            return name == self._device.type
        target = kwargs.get("device", args[1] if len(args) > 1 else None)
        target = target.device if isinstance(target, Tensor) else target
        if not isinstance(target, torch.device | str | int):
            return False
        return torch.device(target).type == self._device.type
