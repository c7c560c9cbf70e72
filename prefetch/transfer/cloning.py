"""Cloning a tensor that its source may write to again."""

import torch
from torch import Tensor

from prefetch.subclass import like, plain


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
