"""Faster code for plans' operations, with the reference's bits."""

from collections.abc import Callable
from typing import Any


def find(kind: type | str) -> Callable[..., Any] | str:
    """The kernel for a class of operation, or for a name. If it cannot be used now, the reason."""
    return "there is no kernel for it"
