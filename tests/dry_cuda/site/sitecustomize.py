"""Patches the kernels in every Python process, once that imports torch or Triton."""

import importlib
import importlib.abc
import importlib.machinery
import os
import sys

if os.environ.get("DRY_CUDA_VALUES") == "0":
    PATCHES = {"torch": ("dry_torch", "install_without_values")}
else:
    PATCHES = {"torch": ("dry_torch", "install"), "triton": ("dry_triton", "install")}


class PatchAfterImport(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in PATCHES else None
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module):
                execute(module)
                patches, function = PATCHES[name]
                getattr(importlib.import_module(patches), function)()

            spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, PatchAfterImport())
