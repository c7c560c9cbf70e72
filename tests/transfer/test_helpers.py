import numpy as np
import pytest
import torch

from prefetch import to_cpu, to_cpu_async, to_device, to_numpy
from prefetch.transfer.stream import SideStream
from tests.support import assert_same, filled


def test_to_device_lets_the_source_be_rewritten_at_once(accelerator, delay):
    source = [filled(0).pin_memory(), filled(0, (3,))]
    moved = []
    for number in range(5):
        delay()
        moved.append(to_device([tensor.fill_(number) for tensor in source], accelerator))
    assert_same(moved, [[filled(n), filled(n, (3,))] for n in range(5)], accelerator)


def test_to_device_never_waits(sim):
    to_device([filled(1), filled(1).transpose(0, 2)[::2], torch.ones(2)], "sim")
    assert not sim.syncs and all(copy.pinned and copy.non_blocking for copy in sim.copies)


@pytest.mark.parametrize("bring", [to_cpu, lambda batch: to_cpu_async(batch).result()])
def test_results_are_complete_and_detached(bring, device, delay):
    weight = torch.ones(200, 200, device=device, requires_grad=True)
    delay()
    got = bring({"large": weight * 2, "strided": (weight * 3)[::2], "loss": weight.sum(), "n": 1})
    ones = torch.ones(200, 200)
    assert_same(got, {"large": ones * 2, "strided": ones[::2] * 3, "loss": ones.sum(), "n": 1})
    assert not got["large"].requires_grad


def test_to_cpu_waits_once_and_keeps_no_pinned_memory(sim):
    batch = to_device([filled(1), filled(2), torch.ones(2), torch.arange(3)], "sim")
    got = to_cpu(batch)
    assert len(sim.syncs) == 1 and not any(tensor.is_pinned() for tensor in got)


def test_to_numpy(device):
    batch = {"a": torch.tensor([1.5], dtype=torch.bfloat16), "b": (torch.tensor(2), "name")}
    got = to_numpy(to_device(batch, device))
    assert got["a"].dtype == np.float32 and got["a"].tolist() == [1.5]
    assert type(got["b"]) is tuple and got["b"][0].dtype == np.int64 and got["b"][1] == "name"


def overwritten_results(device, delay):
    output = [torch.zeros(200, 200, device=device), torch.zeros(2, device=device)]
    pending = []
    for number in range(6):
        delay(5)
        to_cpu_async(output)  # nobody asks for this one, so its snapshot is freed under its copy
        pending.append(to_cpu_async([tensor.fill_(number) for tensor in output]))
    return [[tensor.max().item() for tensor in copy.result()] for copy in pending]


def test_async_results_survive_the_next_step_overwriting_its_output(device, delay):
    assert overwritten_results(device, delay) == [[number] * 2 for number in range(6)]


@pytest.mark.parametrize("guard", ["wait_for", "_guard_memory"])
def test_async_results_race_without_each_guard(guard, sim, delay, monkeypatch):
    monkeypatch.setattr(SideStream, guard, lambda *arguments: None)
    with sim.expect_race():
        overwritten_results("sim", delay)


def test_an_async_copy_holds_up_neither_the_host_nor_the_stream(sim):
    pending = to_cpu_async(torch.ones(200, 200, device="sim"))
    later = torch.sim.current_stream().record_event()
    assert not sim.syncs and not sim.is_ordered_after(torch.sim.current_stream(), sim.copies[-1])
    assert pending.result().is_pinned() and pending.result() is pending.result()
    assert not sim.host_waited_for(later)
