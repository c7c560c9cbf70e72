"""Imported by our fork server alone, after the user's own preloads. It imports the libraries."""

import json
import os
import sys
from functools import partial
from importlib import import_module

from prefetch.source.forkserver import PRELOAD_VARIABLE, Preload, top_level_files
from prefetch.source.reseeding import reseed_after


def _run(preload: Preload) -> None:
    sys.path[:] = preload.path
    if unfit := reseed_after(partial(_import_until_unfit, preload)):
        # An import cannot be undone, so the server starts again. It keeps its socket.
        preload.libraries.remove(unfit)
        environment = os.environ | {PRELOAD_VARIABLE: json.dumps(preload)}
        os.execve(sys.executable, sys.orig_argv, environment)


def _import_until_unfit(preload: Preload) -> str | None:
    """Returns the first library that fails, or that imports one of the user's modules."""
    users_files = set(preload.users_files) - top_level_files()  # The user may preload some.
    for library in preload.libraries:
        try:
            import_module(library)
        except Exception:
            return library
        if users_files & top_level_files():
            return library
    return None


if _given := os.environ.pop(PRELOAD_VARIABLE, None):
    _run(Preload(*json.loads(_given)))
