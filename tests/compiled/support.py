import contextlib

import pytest

from prefetch.compiled.registry import registry


@contextlib.contextmanager
def fresh_kernels(**environment):
    """Have this process load and probe its kernels again, and go back to the old ones after."""
    answers, state = dict(registry), dict(vars(registry))
    try:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in environment.items():
                patch.setenv(name, str(value))
            registry.reset()
            yield
    finally:
        registry.reset()
        registry.store = state["store"]  # Or a later test that moves the cache would compile anew.
        registry.update(answers)
        registry.prepare_fork()  # The loops get the old code back.


def ready(kind):
    assert registry.wait(kind) == {}
    return registry[kind]
