"""The kernels that this process can use: each is loaded and probed when it is first asked for."""

import importlib
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from prefetch.compiled import linking, sources
from prefetch.compiled.loops import KERNELS, Kernel, Kind
from prefetch.compiled.store import COMPILING, Store
from prefetch.forking import fork_safe_lock

Answer = Callable[..., Any] | str

_POLL_SECONDS = 0.05
_POLL_SECONDS_AFTER_FAILURE = 5.0


class Registry(dict[Kind, Answer]):
    """`registry[kind]` is the kernel or, if that cannot be used now, the reason. It never waits.

    It is a dict of the answers that are final, so that asking again runs no Python code.

    Attributes:
        modules: The names of the modules that declare kernels. Each package adds its own.
        isolation: Makes the context in which files are read and probes run. Code that patches
            `open` or a library sets it, so that its patches stay out of that work.
        lock: Held during that work. A child must inherit neither half-loaded code nor a
            compiler's file lock.
    """

    def __init__(self) -> None:
        self.modules: list[str] = []
        self.isolation: Callable[[], AbstractContextManager[object]] = nullcontext
        self.lock = fork_safe_lock()
        self.reset()

    def reset(self) -> None:
        """Forget every answer, and the settings that were read from the environment."""
        self.clear()
        self.store = Store()
        self._digests: dict[str, str] = {}  # of each imported module's sources
        self._linked: set[str] = set()
        self._postponed: dict[Kind, tuple[str, float]] = {}  # the reason, and when to look again

    def __missing__(self, kind: Kind) -> Answer:
        reason, until = self._postponed.get(kind, ("", 0.0))
        return reason if time.monotonic() < until else self._settle(kind)

    def wait(self, *kinds: Kind) -> dict[Kind, str]:
        """Compile and load these kernels, or all. Return the reason for each that is unusable."""
        if not kinds:
            with self.lock, self.isolation():
                kinds = tuple(self._import_all())
        while COMPILING in (answers := [self._settle(kind) for kind in kinds]):
            time.sleep(_POLL_SECONDS)
        return {kind: why for kind, why in zip(kinds, answers, strict=True) if isinstance(why, str)}

    def prepare_fork(self) -> None:
        """Load the code that is compiled already, so that forked workers inherit it.

        The probes are left to the workers, since one that they do not need may import a library.
        """
        with self.lock, self.isolation():
            for module in {kernel.function.__module__ for kernel in self._import_all().values()}:
                with suppress(Exception):  # The worker that needs the kernel reports the reason.
                    self._link(module)

    def _settle(self, kind: Kind) -> Answer:
        with self.lock, self.isolation():
            if kind in self:
                return self[kind]
            if (kernel := self._find_declaration(kind)) is None:
                return self.setdefault(kind, "there is no kernel for it")
            module = kernel.function.__module__
            try:
                if not self._link(module):
                    reason = self.store.compile(module, self._digests[module], kernel.is_urgent)
                    pause = _POLL_SECONDS if reason == COMPILING else _POLL_SECONDS_AFTER_FAILURE
                    self._postponed[kind] = reason, time.monotonic() + pause
                    return reason
            except linking.Unsupported as error:
                return self.setdefault(kind, str(error))
            except Exception as error:  # The reference gives the same bits, so training goes on.
                return self.setdefault(kind, f"kernels cannot be used here: {error}")
            return self.setdefault(kind, _probe(kernel) or kernel.function)

    def _find_declaration(self, kind: Kind) -> Kernel | None:
        for module in self.modules:
            if kind in KERNELS:
                break
            self._import(module)
        return KERNELS.get(kind)

    def _import_all(self) -> dict[Kind, Kernel]:
        for module in self.modules:
            self._import(module)
        return KERNELS

    def _import(self, module: str) -> None:
        """Import a module and hash its sources together, as an upgrade may replace them later."""
        if module not in self._digests:
            importlib.import_module(module)
            self._digests[module] = sources.digest(sources.read(module))

    def _link(self, module: str) -> bool:
        """Make the module's loops callable, if its code is in the store."""
        if module not in self._linked:
            linking.check_support()
            self._import(module)
            if code := self.store.read(module, self._digests[module]):
                linking.link(module, code)
                self._linked.add(module)
        return module in self._linked


def _probe(kernel: Kernel) -> str | None:
    """The reason not to trust a kernel in this process, if there is one."""
    try:
        return None if kernel.probe() else "the kernel's result differs from the library's own"
    except Exception as error:
        return f"the kernel's probe raised {error!r}"


registry = Registry()
