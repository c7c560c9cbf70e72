"""`WebLoader`: a DataLoader, and perhaps stages that work on its batches in this process."""

import copy
import sys
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from prefetch.source.copying import private_copy
from prefetch.source.setup import WorkerSetup
from prefetch.vision.collate import unseal


def is_loader(loader: Any) -> bool:
    pipeline = getattr(sys.modules.get("webdataset"), "DataPipeline", None)
    return (
        pipeline is not None
        and getattr(type(loader), "__iter__", None) is pipeline.__iter__
        and [type(stage) for stage in loader.pipeline[:1]] == [DataLoader]
    )


class Source:
    """Reads in place of the user's pipeline, which stays as it is.

    Attributes:
        has_stages: If not, the engine runs the DataLoader itself, with shared buffers.
    """

    def __init__(self, pipeline: Any, setup: WorkerSetup) -> None:
        self._pipeline = pipeline
        self._setup = weakref.proxy(setup)  # which holds this object
        self.has_stages = _has_stages(pipeline)
        self._persistent: DataLoader[Any] | None = None

    def check_stages(self) -> bool:
        if _has_stages(self._pipeline) and not self.has_stages:
            raise RuntimeError(
                "The WebLoader was given a stage or an epoch length after prefetch.optimize took "
                "it. Finish building it first, then call optimize."
            )
        return self.has_stages

    def __len__(self) -> int:
        return len(self._pipeline)

    def __iter__(self) -> Iterator[Any]:
        users, *stages = self._pipeline.pipeline
        loader = self._persistent
        if loader is None:
            loader = private_copy(users)
            vars(loader).update(self._setup.changes(loader))
            self._persistent = loader if loader.persistent_workers else None
        private = copy.copy(self._pipeline)
        private.pipeline = [loader, partial(map, unseal), *stages]
        return iter(private)


def _has_stages(pipeline: Any) -> bool:
    return len(pipeline.pipeline) > 1 or pipeline.repetitions != 1
