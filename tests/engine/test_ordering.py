"""Each scenario runs on the simulated device and on CUDA, and must fail without its guard."""

import contextlib
import datetime
import time
import uuid
from collections import defaultdict, namedtuple

import numpy as np
import pytest
import torch
from torchvision import tv_tensors

from prefetch import PrefetchLoader
from prefetch.batch.flat import take_apart
from prefetch.device import device_module
from prefetch.transfer.cloning import call_for_own_tensors
from prefetch.transfer.stream import SideStream
from tests.support import eventually, filled, made_by, numbered_loader

Pair = namedtuple("Pair", "a b")
SHAPE = (16, 3, 64, 64)


@contextlib.contextmanager
def slow_copies(delay):
    """Holds up the side stream before each batch's copies."""
    enter = SideStream.__enter__

    def delayed(self):
        enter(self)
        delay(3)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SideStream, "__enter__", delayed)
        yield


def span(tensor):
    return torch.stack([tensor.min(), tensor.max()]).float()


def are_counting(spans):
    return [found.tolist() for found in spans] == [[n, n] for n in range(len(spans))]


def late_copy(device, delay, **options):
    """The step reads a batch whose copy is slow, from a source that refills one pinned tensor."""
    buffer = filled(0, SHAPE).pin_memory()
    source = (buffer.fill_(number) for number in range(20))
    with slow_copies(delay):
        return are_counting([span(batch) for batch in PrefetchLoader(source, device, **options)])


def late_step(device, delay, **options):
    """The step reads each leaf long after the loop has dropped the batch."""

    def batch(n):
        return n, filled(n, SHAPE), [Pair(filled(n, (5,)), filled(n, (7,), torch.long))]

    spans = []
    count = 200 if device.type == "cuda" else 20  # the simulator needs no luck
    for _, images, (pair,) in PrefetchLoader(made_by(batch, count), device, **options):
        delay(2)
        spans.append(span(torch.cat([span(leaf) for leaf in (images, *pair)])))
        del images, pair
    return are_counting(spans)


def late_step_in_an_opaque_result(device, delay, **options):
    class Result:
        def __init__(self, batch):
            self.tensor = batch

    spans = []
    source = made_by(lambda number: filled(number, SHAPE), 20)
    for result in PrefetchLoader(source, device, transform=Result, **options):
        delay(5)
        spans.append(span(result.tensor))
        del result
    return are_counting(spans)


def late_step_in_a_closed_result(device, delay, **options):
    """No walk can find the tensor that the transform returns."""

    class Enclose:  # a new kind of transform, which gets a stream without extra waits
        def __call__(self, batch):
            return lambda: batch

    spans = []
    source = made_by(lambda number: filled(number, SHAPE), 20)
    for result in PrefetchLoader(source, device, transform=Enclose(), **options):
        delay(5)
        spans.append(span(result()))
        del result
    return are_counting(spans)


def late_weights(device, delay, **options):
    """The transform reads a tensor that the caller's stream is slow to write."""
    offset = torch.full((1,), 99.0, device=device)
    loader = PrefetchLoader(
        map(filled, range(5)), device, transform=lambda x: x + offset, **options
    )
    list(loader)  # so that nothing below waits for a first allocation
    loader = PrefetchLoader(
        map(filled, range(5)), device, transform=lambda x: x + offset, **options
    )
    delay(100)
    offset.zero_()
    return are_counting([span(batch) for batch in loader])


def late_resident_input(device, delay, **options):
    def make(number):
        delay(3)
        return torch.full(SHAPE, number, dtype=torch.uint8, device=device)

    loader = PrefetchLoader(made_by(make, 20), device, max_value=1, **options)
    with slow_copies(delay):
        return are_counting([span(batch) for batch in loader])


def late_copy_from_shared_buffers(device, delay, **options):
    loader = PrefetchLoader(numbered_loader(80, num_workers=2), device, **options)
    with slow_copies(delay):
        spans = [(span(images[0] // 4), time.sleep(0.003))[0] for images, _ in loader]
    assert loader.stats.paths["shared_buffers"].startswith("on: page-locked")
    return are_counting(spans)


SCENARIOS = [
    late_copy,
    late_step,
    late_step_in_an_opaque_result,
    late_step_in_a_closed_result,
    late_weights,
    late_resident_input,
    late_copy_from_shared_buffers,
]


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("own_stream", [False, True])
def test_no_race(scenario, background, own_stream, accelerator, delay):
    module = device_module(accelerator)
    with module.stream(module.Stream() if own_stream else module.current_stream()):
        assert scenario(accelerator, delay, background=background)


def without_wait_before_yield(patch):
    def hand_over(self, tensors, has_hidden=False):
        self._guard_memory(tensors, self.callers_stream())

    patch.setattr(SideStream, "hand_over", hand_over)


def without_reuse_guard(patch):
    patch.setattr(SideStream, "_guard_memory", lambda *arguments: None)


def without_guard_for_hidden_tensors(patch):
    hand_over = SideStream.hand_over
    patch.setattr(
        SideStream, "hand_over", lambda self, tensors, has_hidden: hand_over(self, tensors)
    )


def without_holding_sources(patch):
    patch.setattr(SideStream, "hold", lambda *arguments: None)


def without_wait_before_rewriting(patch):
    patch.setattr(SideStream, "release", lambda self, in_flight=0: self._copies.clear())


def without_wait_for_the_caller(patch):
    patch.setattr(SideStream, "wait_for", lambda *arguments: None)


REMOVALS = [
    (without_wait_before_yield, late_copy, "unordered access"),
    (without_reuse_guard, late_step, "freed memory reused early"),
    (without_reuse_guard, late_step_in_an_opaque_result, "freed memory reused early"),
    (without_holding_sources, late_copy, "was rewritten"),
    (without_wait_before_rewriting, late_copy, "was rewritten"),
    (without_wait_before_rewriting, late_copy_from_shared_buffers, "was rewritten"),
    (without_wait_for_the_caller, late_weights, "unordered access"),
    (without_wait_for_the_caller, late_resident_input, "unordered access"),
    (without_guard_for_hidden_tensors, late_step_in_a_closed_result, "freed memory reused early"),
]


@pytest.mark.parametrize(("remove", "scenario", "race"), REMOVALS)
def test_the_simulator_catches_each_missing_guard(remove, scenario, race, sim, delay, monkeypatch):
    remove(monkeypatch)
    with sim.expect_race(race):
        scenario(torch.device("sim:0"), delay)


@pytest.mark.gpu
@pytest.mark.real_gpu("nothing is late on dry CUDA")
@pytest.mark.parametrize(("remove", "scenario"), [REMOVALS[i][:2] for i in (0, 1, 4, 6)])
def test_cuda_gives_wrong_values_without_each_guard(remove, scenario, delay, monkeypatch):
    device = torch.device("cuda:0")
    assert scenario(device, delay)  # also loads the kernels, which synchronizes
    remove(monkeypatch)
    assert not scenario(device, delay)


def resident_input_that_is_dropped(device, delay):
    """Its memory belongs to the caller's stream, which allocates while the side stream reads."""
    source = made_by(lambda number: torch.full(SHAPE, number, dtype=torch.uint8, device=device), 9)
    spans = []
    for batch in PrefetchLoader(source, device, max_value=1):
        spans.append(span(batch + torch.zeros(SHAPE, dtype=torch.uint8, device=device)))
    return are_counting(spans)


@pytest.fixture
def pluggable(sim, monkeypatch):
    sim.pluggable = True
    monkeypatch.setattr("prefetch.transfer.stream._idle", defaultdict(list))  # they keep the waits


@pytest.mark.parametrize("scenario", [*SCENARIOS, resident_input_that_is_dropped])
def test_no_race_with_a_pluggable_allocator(scenario, pluggable, delay):
    assert scenario(torch.device("sim:0"), delay)


@pytest.mark.parametrize("scenario", [late_step, resident_input_that_is_dropped])
def test_a_pluggable_allocator_races_if_unnoticed(scenario, pluggable, sim, delay, monkeypatch):
    monkeypatch.setattr(torch.sim, "get_allocator_backend", lambda: "native")
    with sim.expect_race("freed memory reused early"):
        scenario(torch.device("sim:0"), delay)


def test_a_resident_input_is_awaited_on_the_stream_that_made_it(accelerator, delay):
    module = device_module(accelerator)

    def source():
        for number in range(9):
            delay(3)
            yield torch.full(SHAPE, number, dtype=torch.uint8, device=accelerator)

    batches = iter(PrefetchLoader(source(), accelerator, max_value=1, background=True))
    spans = []
    for _ in range(9):
        with module.stream(module.Stream()):  # the reader stays on the first of these
            spans.append(span(next(batches)))
    module.synchronize()
    assert are_counting(spans)


def test_a_resident_input_is_awaited_on_the_callers_stream_too(accelerator, delay):
    module = device_module(accelerator)
    source = [filled(99).to(accelerator) for _ in range(6)]
    batches = iter(PrefetchLoader(source, accelerator, max_value=1, background=True))
    next(batches)  # the reader stays on this stream
    module.synchronize()
    with module.stream(module.Stream()):
        delay(50)
        source[2].fill_(7)  # not issued yet, and too soon for the limit on running ahead to cover
        assert span(list(batches)[1]).tolist() == [7, 7]


REUSING = {
    "out=": lambda batch, output: torch.add(batch, 1, out=output),
    "unseen, as by a graph": lambda batch, output: (output.data.copy_(batch + 1), output)[1],
    "a view": lambda batch, output: output.data.copy_(batch + 1)[:],
}


@pytest.mark.parametrize("is_inference", [False, True])
@pytest.mark.parametrize("write", REUSING.values(), ids=REUSING)
@pytest.mark.parametrize("depth", [0, 2])
def test_a_transform_may_reuse_its_output(depth, write, is_inference, device):
    """The loop may hold several batches, as Accelerate's and the Trainers' loops do."""
    with torch.inference_mode(is_inference):
        constant, output = (torch.ones(1, device=device) for _ in range(2))
        source = [torch.full((1,), float(n)) for n in range(5)]

        def transform(batch):
            return {"parts": [write(batch, output), constant], "input": batch}

        batches = list(PrefetchLoader(source, device, transform=transform, depth=depth))
    assert [sum(batch["parts"]).item() for batch in batches] == [2, 3, 4, 5, 6]


def test_it_may_reuse_one_that_cannot_be_cloned_once_the_step_has_ended(accelerator, delay):
    output, spans = filled(0).to(accelerator), []
    source = list(map(filled, range(6)))
    for batch in PrefetchLoader(source, accelerator, transform=lambda x: Holder(output.copy_(x))):
        delay(3)
        spans.append(span(batch.tensor))
    assert are_counting(spans)


def test_it_may_reuse_a_pinned_output(accelerator):
    def transform(batch):
        return output.copy_(batch, non_blocking=True)

    output, spans = filled(9).pin_memory(), []
    for batch in PrefetchLoader(list(map(filled, range(4))), accelerator, transform=transform):
        device_module(accelerator).synchronize()
        spans.append(span(batch))
    assert are_counting(spans)


NEW_RESULTS = {
    "views": lambda batch: [batch[:1], (batch + 1).t(), *(batch * 2).chunk(2)],
    "one twice": lambda batch: 2 * (batch + 1,),
    "a subclass": lambda batch: tv_tensors.Image(batch + 1),
}


@pytest.mark.parametrize("transform", NEW_RESULTS.values(), ids=NEW_RESULTS)
def test_new_results_are_made_ahead_and_not_cloned(transform, accelerator):
    def described(batch):
        return [(type(leaf), leaf.data_ptr()) for leaf in take_apart(batch).leaves]

    def noting(batch):
        made.append(described(result := transform(batch)))
        return result

    made, loader = [], PrefetchLoader([torch.ones(2, 2)] * 3, accelerator, transform=noting)
    seen = [(described(batch), len(made)) for batch in loader]
    assert seen == list(zip(made, [2, 3, 3], strict=True))


PLAIN_VALUES = [datetime.date.min, uuid.UUID(int=0), dict, np.array(["a", None], dtype=object)]


@pytest.mark.parametrize("value", PLAIN_VALUES, ids=type)
def test_plain_values_beside_the_tensors_do_not_make_it_wait(value, accelerator):
    calls, source = [], [(torch.ones(2), value)] * 3
    loader = PrefetchLoader(source, accelerator, transform=lambda b: calls.append(None) or b)
    assert [len(calls) for _ in loader] == [2, 3, 3]


@pytest.mark.parametrize("dtype", [object, [("field", object)]])
def test_an_array_of_objects_may_hide_a_tensor(dtype):
    array = np.empty(1, dtype)
    array.view(np.ndarray)[0] = (Holder(torch.ones(1)),)
    assert call_for_own_tensors(lambda _: array, None, [])[1] is None


def test_a_kept_tensor_that_is_expanded_is_copied_once(device):
    kept = torch.zeros(2, 1, 3, device=device)

    def transform(_):
        return tv_tensors.Image(kept.add_(1).expand(4, 2, 5, 3))

    batches = list(PrefetchLoader([torch.ones(1)] * 3, device, transform=transform))
    for number, batch in enumerate(batches, 1):
        assert type(batch) is tv_tensors.Image and batch.stride() == (0, 3, 0, 1)
        assert batch.shape == (4, 2, 5, 3) and batch.unique().tolist() == [number]


def test_a_transform_is_not_taken_to_keep_the_memory_that_it_is_given():
    labels = torch.frombuffer(bytearray(8), dtype=torch.long)  # as a worker's arrive
    result, _ = call_for_own_tensors(torch.atleast_2d, labels, [labels])
    assert result.data_ptr() == labels.data_ptr()


def test_the_copies_stay_ahead_of_a_transform_that_waits(sim):
    output, source = torch.zeros(filled(0).shape, device="sim"), list(map(filled, range(4)))
    sim.clear_logs()
    loader = PrefetchLoader(source, "sim", transform=lambda batch: Holder(output.copy_(batch)))
    assert [len(sim.copies) for _ in loader] == [2, 3, 4, 4]


def test_an_error_of_a_transform_that_waits_arrives_in_its_turn(accelerator):
    def transform(batch):
        return Holder(batch + next(numbers) // next(numbers))

    numbers = iter([1, 1, 1, 0, 6, 2])
    batches = iter(PrefetchLoader([torch.ones(1)] * 4, accelerator, transform=transform))
    assert next(batches).tensor.item() == 2
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert next(batches).tensor.item() == 4
    with pytest.raises(RuntimeError, match="transform raised StopIteration"):
        next(batches)


def test_a_transform_that_waits_gets_the_same_seeds(accelerator):
    def draws(wrap):
        source, transform = [torch.zeros(2)] * 3, lambda batch: [wrap(torch.rand_like(batch))]
        loader = PrefetchLoader(source, accelerator, transform=transform, seed=0)
        return [getattr(each, "tensor", each).tolist() for [each] in loader]

    assert draws(Holder) == draws(torch.clone)


def test_a_transforms_outputs_stay_in_their_graph(accelerator):
    def transform(batch):
        return batch.requires_grad_(), 3 * batch

    for leaf, result in PrefetchLoader([torch.ones(1)] * 3, accelerator, transform=transform):
        assert torch.autograd.grad(result.sum(), leaf)[0].item() == 3


def test_an_object_that_a_transform_passes_on_is_the_sources(accelerator):
    source = [(torch.ones(1), Holder(torch.ones(1))) for _ in range(3)]
    loader = PrefetchLoader(source, accelerator, transform=lambda batch: batch)
    assert [batch[1] for batch in loader] == [batch[1] for batch in source]


def with_attribute(tensor):
    (holder := torch.zeros(1)).tensor = tensor
    return holder


class Holder:
    def __init__(self, tensor):
        self.tensor = tensor


def innermost(value):
    return innermost(value.tensor) if hasattr(value, "tensor") else value


@pytest.mark.parametrize("wrap", [torch.clone, lambda batch: Holder(batch + 0)])
def test_a_tensor_in_an_attribute_is_not_reused_early(wrap, accelerator, delay):
    source, spans = (filled(number, SHAPE) for number in range(9)), []
    for batch in PrefetchLoader(source, accelerator, transform=lambda x: with_attribute(wrap(x))):
        delay(3)
        spans.append(span(innermost(batch)))
        del batch
    assert are_counting(spans)


# What a transform keeps, and what it returns.
KEEPING = {
    "the input": lambda batch: (batch["x"], batch["x"]),
    "a view": lambda batch: (batch["x"][:], batch["x"]),
    "an input that it has taken out": lambda batch: 2 * (batch.pop("x"),),
    "a tensor in an object": lambda batch: (new := batch["x"] + 0, Holder(new)),
    "one in an attribute": lambda batch: (new := batch["x"] + 0, with_attribute(new)),
    "an object in one": lambda batch: (new := batch["x"] + 0, with_attribute(Holder(new))),
    "a parameter": lambda batch: 2 * (torch.nn.Parameter(batch["x"] + 0, requires_grad=False),),
    "one with a gradient": lambda batch: (new := batch["x"] + 0, new.requires_grad_()),
}


@pytest.mark.parametrize("is_inference", [False, True])
@pytest.mark.parametrize("keep", KEEPING.values(), ids=KEEPING)
def test_a_transform_may_write_to_what_it_has_kept(keep, is_inference, accelerator):
    def transform(batch):
        for tensor in earlier:
            tensor.data.add_(10)
        kept, result = keep(batch)
        earlier.append(kept)
        return result

    earlier, source = [], [{"x": torch.full((1,), float(n))} for n in range(4)]
    with torch.inference_mode(is_inference):
        loader = PrefetchLoader(source, accelerator, transform=transform)
        assert [innermost(batch).item() for batch in loader] == [0, 1, 2, 3]


def test_a_transform_may_return_an_array_that_it_refills(accelerator):
    def transform(batch):
        array[:] += 1
        return torch.from_numpy(array)

    array, loader = (
        np.zeros(1),
        PrefetchLoader([torch.ones(1)] * 3, accelerator, transform=transform),
    )
    assert [batch.item() for batch in loader] == [1, 2, 3]


def test_the_last_batch_and_one_held_at_a_break_stay_intact(accelerator, delay):
    loader = PrefetchLoader([filled(n, SHAPE) for n in range(100)], accelerator, max_value=1)
    for number, held in enumerate(loader):  # noqa: B007
        if number == 7:
            break
    for last in loader:  # noqa: B007
        delay(1)
    assert [span(held).tolist(), span(last).tolist()] == [[7, 7], [99, 99]]


@pytest.mark.parametrize("transform", [None, lambda batch: batch + 1])
def test_the_next_copy_overlaps_the_step(transform, sim):
    stream, steps = torch.sim.current_stream(), []
    source = list(map(filled, range(9)))
    for number, _ in enumerate(PrefetchLoader(source, "sim", transform=transform)):
        if number < 8:
            ahead = sim.copies[number + 1]
            assert ahead.pinned and ahead.non_blocking and ahead.stream != stream
            assert not sim.is_ordered_after(stream, ahead), "the step waits for the next batch"
        if steps:
            assert not sim.host_waited_for(steps[-1]), "the host waited for the latest step"
        torch.sim.sleep(1)
        steps.append(stream.record_event())


def test_copies_do_not_wait_for_the_caller(sim):
    """So they overlap a step that is still running, even where nothing is read ahead."""
    step = torch.sim.current_stream().record_event()
    next(iter(PrefetchLoader(map(filled, [1]), "sim", transform=lambda batch: batch + 1)))
    assert sim.host_waited_for(sim.copies[0]) and not sim.host_waited_for(step)


def test_with_a_thread_the_next_batch_is_issued_if_it_is_ready(sim):
    read = []
    source = (read.append(number) or filled(number) for number in range(9))
    batches = iter(PrefetchLoader(source, "sim", background=True, depth=3))
    next(batches)
    assert eventually(lambda: len(read) == 4)
    next(batches)
    assert len(sim.copies) == 3


@pytest.mark.parametrize("shared_buffers", [False, True])
def test_the_reader_never_calls_the_device_even_as_batches_grow(shared_buffers, sim):
    sizes = [list(range(size)) for size in range(1, 40, 3)]
    source = numbered_loader(40, 1, batch_sampler=sizes, num_workers=1)
    loader = PrefetchLoader(source, "sim", shared_buffers=shared_buffers)
    assert [len(images) for images, _ in loader] == [len(size) for size in sizes]
    assert loader.stats.paths["reader_thread"] == "on" and "prefetch-reader" not in sim.threads
    passive = [call.name for call in sim.passive_calls if call.thread == "prefetch-reader"]
    assert set(passive) == {"set_device", "set_stream"}
    assert all(copy.pinned and copy.non_blocking for copy in sim.copies)


def test_the_current_device_stream_and_thread_count_are_left_alone(accelerator):
    module = device_module(accelerator)

    def settings():
        return module.current_device(), module.current_stream(), torch.get_num_threads()

    before = settings()
    for _ in PrefetchLoader(numbered_loader(num_workers=1), accelerator, max_value=1):
        assert settings() == before
    assert settings() == before


@pytest.mark.parametrize("transform", [None, lambda batch: batch + 1])
def test_an_opaque_result_costs_other_loaders_no_wait(transform, sim):
    list(PrefetchLoader([filled(1)] * 3, "sim", transform=lambda batch: lambda: batch))
    torch.sim.synchronize()
    sim.clear_logs()
    torch.sim.sleep(1)
    step = torch.sim.current_stream().record_event()
    next(iter(PrefetchLoader([filled(1)], "sim", transform=transform)))
    assert sim.host_waited_for(sim.copies[0]) and not sim.host_waited_for(step)


def test_a_loader_made_for_each_epoch_keeps_the_wait_for_its_opaque_results(sim):
    def enclosing():
        return PrefetchLoader([filled(1)] * 2, "sim", transform=lambda batch: lambda: batch)

    for _ in range(10):
        for result in enclosing():
            torch.sim.sleep(5)
            span(result())
        del result
    assert len({copy.stream for copy in sim.copies}) == 1


def test_a_transform_of_length_zero_waits_for_the_caller(accelerator, delay):
    offset = torch.full((1,), 99.0, device=accelerator)

    class Shift(list):
        def __call__(self, batch):
            return batch + offset

    loader = PrefetchLoader([filled(n) for n in range(5)], accelerator, transform=Shift())
    list(loader)  # so that nothing below waits for a first allocation
    delay(100)
    offset.zero_()
    assert are_counting([span(batch) for batch in loader])
