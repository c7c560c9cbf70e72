"""The dataset that the workers read: the user's, with uint8 images, checked on every sample."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from prefetch.batch import naming
from prefetch.batch.tree import Tree
from prefetch.offload.collation import check_extensions
from prefetch.offload.deferred import Deferred, Normalization
from prefetch.offload.obstacles import deferring, refusal
from prefetch.offload.twin import twin

_NOTHING_FOUND = (
    "a sample has no image that comes from a .transform or .transforms that ends in ToTensor, "
    "ToDtype or ConvertImageDtype, and perhaps Normalize"
)


class Plan(NamedTuple):
    """What the device does to which fields."""

    normalization: Normalization
    fields: tuple[str, ...]

    @classmethod
    def for_sample(cls, sample: Any) -> "Plan":
        walk = naming.walk(naming.whole(Tree(sample)))
        images = {name: field.value for name, field in walk if isinstance(field.value, Deferred)}
        if not images:
            raise ValueError(refusal(_NOTHING_FOUND))
        return cls(next(iter(images.values())).normalization, tuple(images))

    def raw(self, sample: Any) -> Any:
        """The sample with uint8 images, if the device will make of it what the dataset would."""
        tree = Tree(sample)
        images = {i: leaf for i, leaf in enumerate(tree.leaves) if isinstance(leaf, Deferred)}
        named = [_positions(tree, name) for name in self.fields]
        if len(named) != len(images) or any([position] not in named for position in images):
            found = Plan.for_sample(sample).fields
            raise ValueError(
                refusal(f"the images are fields {self.fields} of one sample and {found} of another")
            )
        for position, image in images.items():
            if image.normalization != self.normalization:
                raise ValueError(
                    refusal(
                        f"the statistics disagree, or have changed: one image gets "
                        f"{self.normalization}, and another {image.normalization}"
                    )
                )
            tree.leaves[position] = image.pixels
        sample = tree.build(tree.leaves)
        check_extensions(sample, self.fields)
        return sample


def _positions(tree: Tree, name: str) -> list[Any]:
    fields = naming.select(naming.whole(tree), name.split(".") if name else ())
    return [field.child for field in fields]


class RawDataset:
    """In all but loading it is the user's dataset, which is what `worker_init_fn` expects."""

    def __init__(self, dataset: Any, plan: Plan) -> None:
        self.__dict__.update(_dataset=dataset, _twin=twin(dataset), _plan=plan)

    def __getitem__(self, index: Any) -> Any:
        with deferring():
            sample = self._twin[index]
        return self._plan.raw(sample)

    def __getitems__(self, indices: list[Any]) -> list[Any]:
        with deferring():
            samples = load(self._twin, indices)
        return [self._plan.raw(sample) for sample in samples]

    def __iter__(self) -> Iterator[Any]:
        with deferring():
            samples = iter(self._twin)
        return map(self._plan.raw, _Deferring(samples))

    def __len__(self) -> int:
        return len(self._dataset)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._dataset)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return RawDataset, (self._dataset, self._plan)


class _Deferring(Iterator[Any]):
    """Not a generator, which would end at the first error of a source that can go on."""

    def __init__(self, samples: Iterator[Any]) -> None:
        self._samples = samples

    def __next__(self) -> Any:
        with deferring():
            return next(self._samples)


def load(dataset: Any, indices: list[Any]) -> Any:
    """The samples of one batch, by the same calls as a DataLoader's."""
    if load_all := getattr(dataset, "__getitems__", None):
        return load_all(indices)
    return [dataset[index] for index in indices]
