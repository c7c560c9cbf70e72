"""`normalize_on_device`: its checks of the loader and the options."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe

from prefetch.device import DeviceLike
from prefetch.engine.extension import Extension
from prefetch.loader import PrefetchLoader
from prefetch.offload.collation import check_collate_fn
from prefetch.offload.obstacles import refusal
from prefetch.source.setup import WorkerSetup

if TYPE_CHECKING:
    from prefetch.offload.dataset import Plan

_FOUND = ("mean", "std", "max_value", "channel_dim", "images")


def normalize_on_device(
    loader: DataLoader[Any], device: DeviceLike = None, **options: Any
) -> PrefetchLoader:
    """Wrap `loader` so that its workers send uint8, and `device` does the normalization.

    That is the end of the dataset's torchvision transform: `ToTensor`, `ToDtype` or
    `ConvertImageDtype`, then `Normalize`. The batches have the same values as the loader's own,
    and neither the loader nor its dataset is changed. `options` go to `PrefetchLoader`.

    Raises:
        ValueError: The values might differ. This call checks a sample of each part of the
            dataset, and the workers check every sample that they load.
    """
    from prefetch.offload.probe import find_plan  # imports torchvision

    _check_loader(loader)
    if given := [name for name in _FOUND if options.pop(name, None) is not None]:
        raise TypeError(
            f"normalize_on_device finds {' and '.join(given)} in the dataset's transform. Leave "
            "that out, or choose it yourself with PrefetchLoader(loader, mean=..., std=...)."
        )
    plan = find_plan(loader)
    if plan is None:  # if samples are added later, the workers normalize them
        return PrefetchLoader(loader, device, **options)
    found = plan.normalization.options()
    found["dtype"] = options.pop("dtype", None) or found["dtype"]
    images = None if plan.fields == ("",) else plan.fields
    extension = Extension()
    extension.worker_setup = _Rewrite(plan)
    return PrefetchLoader(loader, device, images=images, _extension=extension, **found, **options)


@dataclass
class _Rewrite(WorkerSetup):
    plan: "Plan"

    def changes(self, loader: DataLoader[Any]) -> dict[str, Any]:
        from prefetch.offload.dataset import RawDataset

        check_collate_fn(loader)  # which can be assigned at any time
        return {"dataset": RawDataset(loader.dataset, self.plan)}


def _check_loader(loader: Any) -> None:
    if type(loader) is not DataLoader:
        kind = type(loader).__name__
        raise TypeError(refusal(f"it copies a plain DataLoader, and this is a {kind}"))
    if isinstance(loader.dataset, IterDataPipe | MapDataPipe):
        raise TypeError(refusal("the dataset is a DataPipe, whose steps cannot be replaced"))
    check_collate_fn(loader)
