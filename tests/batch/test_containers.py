import argparse
import collections
import dataclasses
import logging
import types
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import prefetch
from prefetch import PrefetchLoader, to_cpu, to_cpu_async, to_device
from prefetch.transfer import upload
from tests.support import assert_same


class Pair(NamedTuple):
    x: object
    y: object


def one(value=1.0):
    return torch.full((2,), float(value))


def test_builtin_containers_keep_their_types(move, device):
    batch = (one(), [Pair(one(2), ("text", b"bytes", None))], {1: one(3), "path": Path("a")}, 4.5)
    assert_same(move(batch), batch, device)


@pytest.mark.parametrize(
    "base", [dict, collections.OrderedDict, collections.defaultdict, collections.Counter]
)
def test_dict_subclass_with_its_own_constructor(base, move, device):
    class Named(base):
        def __init__(self, name, /):
            super().__init__()
            self.name, self.weight = name, one(5)

    batch = Named("n")
    batch["b"], batch["a"] = one(1), one(2)
    moved = move(batch)
    assert_same(moved, batch, device)
    assert moved.name == "n"
    assert_same(moved.weight, one(5), device)
    assert batch["a"].is_cpu and batch.weight.is_cpu


@pytest.mark.parametrize("base", [list, tuple, collections.deque])
def test_sequence_subclass_with_its_own_constructor(base, move, device):
    class Tagged(base):
        def __new__(cls, tag, items):
            return super().__new__(cls, items) if base is tuple else super().__new__(cls)

        def __init__(self, tag, items):
            self.tag = tag
            if base is not tuple:
                self.extend(items)

    moved = move(Tagged("t", [one(), "s"]))
    assert type(moved) is Tagged and moved.tag == "t"
    assert_same(list(moved), [one(), "s"], device)


def test_factory_order_and_length_limit_survive(move):
    ordered = collections.OrderedDict(a=one(), b=one())
    ordered.move_to_end("a")
    batch = [collections.defaultdict(list, a=one()), ordered, collections.deque([one()], maxlen=3)]
    default, ordered, queue = move(batch)
    assert (default.default_factory, list(ordered), queue.maxlen) == (list, ["b", "a"], 3)


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda x: collections.UserDict(data=x), lambda c: c["data"]),
        (lambda x: collections.UserList([x]), lambda c: c[0]),
        (lambda x: collections.ChainMap({}, {"a": x}), lambda c: c.maps[1]["a"]),
        (lambda x: types.MappingProxyType({"a": x}), lambda c: c["a"]),
        (lambda x: types.SimpleNamespace(a=x), lambda c: c.a),
        (lambda x: argparse.Namespace(a=x), lambda c: c.a),
        (lambda x: {x}, lambda c: next(iter(c))),
        (lambda x: frozenset([x]), lambda c: next(iter(c))),
        (lambda x: torch.return_types.max((x, x)), lambda c: c.values),
    ],
)
def test_other_standard_containers(make, read, move, device):
    tensor = one()
    batch = make(tensor)
    moved = move(batch)
    assert type(moved) is type(batch)
    assert_same(read(moved), tensor, device)
    assert read(batch) is tensor


def test_attribute_style_dicts_stay_consistent(move, device):
    class Mirror(dict):
        def __init__(self, **items):
            super().__init__(items)
            vars(self).update(items)

    class OwnDict(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    for moved in move([Mirror(a=one()), OwnDict(a=one())]):
        assert moved.a is moved["a"] and moved.a.device == device and list(moved) == ["a"]


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("slots", [False, True])
def test_dataclasses(frozen, slots, move, device):
    @dataclasses.dataclass(frozen=frozen, slots=slots, kw_only=True)
    class Sample:
        x: torch.Tensor
        scale: dataclasses.InitVar[int]
        to: str = "a field, not a method"
        scaled: torch.Tensor = dataclasses.field(init=False)

        def __post_init__(self, scale):
            object.__setattr__(self, "scaled", self.x * scale)

    batch = Sample(x=one(), scale=3)
    moved = move(batch)
    assert type(moved) is Sample and moved.to == batch.to
    assert_same([moved.x, moved.scaled], [one(), one(3)], device)
    assert batch.x.is_cpu


class InPlace:
    """Its `to` takes no `non_blocking`, changes nested state, and leaves one tensor behind."""

    def __init__(self):
        self.parts = {"x": one()}
        self.inner = Plain(one(2))
        self.lengths = torch.tensor([1, 2])
        self.log = logging.getLogger("cyclic")
        self.where = None

    def to(self, device):
        self.parts["x"] = self.parts["x"].to(device)
        self.inner.tensor = self.inner.tensor.to(device=device, dtype=torch.float64)
        self.derived = (self.lengths * 2).to(device, non_blocking=True)
        self.where = device
        return self


class Plain:
    def __init__(self, tensor):
        self.tensor = tensor


def test_own_to_decides_what_moves_and_never_changes_the_source(move, device):
    batch = InPlace()
    x, inner = batch.parts["x"], batch.inner.tensor
    moved = move(batch)
    assert type(moved) is InPlace and moved.where == device and moved.lengths.is_cpu
    expected = [one(), one(2).double(), torch.tensor([2, 4])]
    assert_same([moved.parts["x"], moved.inner.tensor, moved.derived], expected, device)
    assert batch.where is None and batch.parts["x"] is x and batch.inner.tensor is inner


def test_a_module_in_the_batch_is_not_moved_in_place(move, device):
    layer = torch.nn.Linear(2, 2)
    assert move(layer).weight.device == device and layer.weight.is_cpu


def test_an_error_inside_to_is_not_hidden(move):
    class Faulty:
        def to(self, device, non_blocking=False):
            raise TypeError("a real fault")

    with pytest.raises(TypeError, match="a real fault"):
        move(Faulty())


def test_a_registered_type(move, device):
    class Boxed(Plain):
        def to(self, device):
            raise AssertionError("registration takes its place")

    class Subclass(Boxed):
        pass

    prefetch.register_container(
        Boxed, lambda box: {"content": box.tensor}, lambda box, fields: type(box)(fields["content"])
    )
    moved, kept = move([Subclass(one()), Boxed(one())], keep_on_cpu="1.content")
    assert type(moved) is Subclass and moved.tensor.device == device and kept.tensor.is_cpu


def test_a_stranger_is_reported_once_for_each_loader(caplog):
    stranger = Plain(one())
    batches = [{"meta": [stranger], "names": ["a"], "path": Path("p"), "none": None}] * 3
    for count in (1, 2):
        assert all(batch["meta"][0] is stranger for batch in PrefetchLoader(batches, "cpu"))
        assert len(caplog.messages) == count
    assert "Plain in field 'meta.0'" in caplog.messages[0]
    list(PrefetchLoader(batches, "cpu", keep_on_cpu="meta"))
    assert len(caplog.messages) == 2


def test_a_stranger_is_reported_once_for_the_process_by_the_helpers(caplog):
    upload.reported_types.clear()
    to_device([Plain(1)], "cpu"), to_device([Plain(1)], "cpu"), to_cpu([Plain(1)])
    assert len(caplog.messages) == 1


def test_cycles_and_deep_nesting_are_refused():
    cycle = []
    cycle += [cycle, cycle]
    deep = one()
    for _ in range(100):
        deep = types.SimpleNamespace(inner=deep)
    assert type(to_device(deep, "cpu")) is types.SimpleNamespace
    for batch in (cycle, [deep]):
        with pytest.raises(ValueError, match="contains itself, or is nested more than 100"):
            to_device(batch, "cpu")


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.sampled_from([0, 1, 2, 5, 30]), max_size=3))
    dtype = draw(
        st.sampled_from([torch.bool, torch.uint8, torch.long, torch.bfloat16, torch.float])
    )
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    tensor = torch.randint(0, 100, shape, generator=generator).to(dtype)
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    return tensor[::2] if shape and draw(st.booleans()) else tensor


structures = st.recursive(
    tensors() | st.none() | st.integers() | st.text("ab", max_size=2),
    lambda inner: (
        st.lists(inner, max_size=5)
        | st.tuples(inner, inner)
        | st.builds(Pair, inner, inner)
        | st.dictionaries(st.sampled_from("abc"), inner)
        | st.dictionaries(st.integers(0, 3), inner).map(collections.OrderedDict)
    ),
    max_leaves=20,
)


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(batch=structures)
def test_random_structures_make_the_round_trip(batch, device):
    moved = to_device(batch, device)
    assert_same(moved, batch, device)
    assert_same(to_cpu(moved), batch)
    for moved in PrefetchLoader((batch for _ in range(2)), device):
        assert_same(moved, batch, device)
        assert_same(to_cpu_async(moved).result(), batch)
