"""Gives kernels their values in every Python process, once that imports torch or Triton."""

import importlib
import importlib.abc
import importlib.machinery
import os
import sys

PATCHES = {"torch": "dry_torch", "triton": "dry_triton"}


class PatchAfterImport(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in PATCHES else None
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module):
                execute(module)
                importlib.import_module(PATCHES[name]).install()

            spec.loader.exec_module = exec_module
        return spec


if os.environ.get("DRY_CUDA_VALUES") != "0":
    sys.meta_path.insert(0, PatchAfterImport())
