"""From samples with lazy images to a batch with raw ones."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from prefetch.batch.fields import is_empty
from prefetch.batch.tree import Node, Tree
from prefetch.torch_private import COLLATE
from prefetch.vision.obstacles import Kind, refusal
from prefetch.vision.record import tensor as lazies
from prefetch.vision.record.patching import Route
from prefetch.vision.record.tensor import LazyTensor, lazy, pending_of, realize
from prefetch.vision.session import Session, note_obstacle
from prefetch.vision.tensors.raw import RawImages, pack, unpack

UINT8 = "uint8 to the device"


def finish(batch: Any, session: Session, count: int | None = None, *, is_last: bool = True) -> Any:
    """Seal the batch, and note whether its normalization moves."""
    batch, raws = seal(batch)
    obstacle = session.obstacles.verdict([not raw.recipe.normalization.is_scaling for raw in raws])
    is_known = bool(session.obstacles)
    session.obstacles.clear()
    count = count or count_in(batch)
    if obstacle is None:
        if is_last:
            session.report.paths["normalization", True, UINT8] += count
    elif session.strict and not is_empty(Tree(batch)):
        raise ValueError(refusal(obstacle))
    elif is_known:
        session.report.paths["normalization", False, obstacle] += count
    return batch


def count_in(batch: Any) -> int:
    """The samples in what a dataset yields, which may be a batch that it has made itself."""
    fields = batch.values() if isinstance(batch, dict) else batch
    if not isinstance(batch, dict | list | tuple):
        fields = (batch,)
    return next((len(f) for f in fields if isinstance(f, Tensor) and f.ndim > 3), 1) or 1


def end_batch(session: Session) -> None:
    """Called once a batch has been loaded or has failed, and its samples are dropped."""
    session.obstacles.clear()


def seal(batch: Any) -> tuple[Any, list[RawImages]]:
    """The batch with raw images for its lazy ones, and those."""
    tree = Tree(batch)
    sealed: dict[int, Tensor] = {}  # by id, so that a tensor in two places stays one
    for leaf in tree.leaves:
        if isinstance(leaf, LazyTensor) and id(leaf) not in sealed:
            pending = pending_of(leaf)
            # An object with a `.to()`, such as a TensorDict, may not take a flat tensor.
            if pending is None or (pending.patches and tree.has_movers):
                sealed[id(leaf)] = realize(leaf, "to")
            else:
                sealed[id(leaf)] = pack(pending, leaf._kind)
    raws = [tensor for tensor in sealed.values() if type(tensor) is RawImages]
    if tree.hides_parts and not raws:
        note_obstacle(
            Kind.HINT, "no image is found, and the batch holds objects of unknown classes"
        )
    return _replaced(tree, sealed), raws


def unseal(batch: Any) -> Any:
    """The batch with lazy images for its raw ones, for code that goes on to work on it."""
    tree = Tree(batch)
    raws = (leaf for leaf in tree.leaves if type(leaf) is RawImages)
    return _replaced(tree, {id(raw): lazy(unpack(raw), raw.recipe.kind) for raw in raws})


def realize_hidden(batch: Any, alive: Mapping[int, LazyTensor]) -> None:
    """For lazy tensors in objects that `seal` cannot look into. A worker's pickling does this."""
    if alive and Tree(batch).hides_parts:
        for tensor in list(alive.values()):
            realize(tensor, "pickle")


def _replaced(tree: Tree, new: dict[int, Tensor]) -> Any:
    """Unlike `Tree.build`, leaves alone the arrays, and the containers with nothing to replace."""
    if new:
        _replace_in(tree.root, [new.get(id(leaf)) for leaf in tree.leaves])
    return tree.root.parts[0]


def _replace_in(node: Node, leaves: list[Tensor | None]) -> bool:
    is_changed = False
    for key, child in node.children.items():
        if isinstance(child, int):
            if leaves[child] is not None:
                node.parts[key], is_changed = leaves[child], True
        elif _replace_in(child, leaves):
            parts = child.parts if child.close is None else child.close(child.parts)
            node.parts[key], is_changed = parts, True
    return is_changed


def _collate(original: Callable[..., Any], batch: Sequence[Any], **options: Any) -> Any:
    """`default_collate` calls this for the samples, and again for each of their fields."""
    if not isinstance(first := batch[0], LazyTensor):
        return original(batch, **options)
    if custom := _custom_entry(options.get("collate_fn_map") or {}, first._kind):
        note_obstacle(Kind.COMPUTED, f"{custom}, in default_collate_fn_map, is given the images")
    elif (stacked := lazies.stack(batch)) is not None:
        return stacked
    real = [realize(item, "stack") if isinstance(item, LazyTensor) else item for item in batch]
    return original(real, **options)


def _custom_entry(table: dict[Any, Any], kind: type) -> str | None:
    entry = table.get(kind, table.get(Tensor))
    is_stock = getattr(entry, "__module__", "").startswith(("torch.", "prefetch."))
    return None if is_stock else getattr(entry, "__name__", type(entry).__name__)


ROUTES = (Route(*COLLATE, _collate),)
