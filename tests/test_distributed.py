"""Several devices: two real ranks, and the two indices of the simulated device or two GPUs."""

import pickle
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

from prefetch import PrefetchLoader, Timer, to_cpu
from prefetch.device import resolve_device
from prefetch.distributed import all_gather_object, broadcast_object, parallelize, scatter
from prefetch.transfer.stream import SideStream
from tests.ranks import Launch, cases_in
from tests.support import filled, numbered_loader, run_python

CASES = "tests.distributed_cases"
TWO_GPUS = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices"),
]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=TWO_GPUS)])
def two_ranks(request, tmp_path_factory):
    launch = Launch([CASES], tmp_path_factory.mktemp("ranks"), [2], request.param)
    yield launch
    assert launch.finish() == 0, launch.log()


@pytest.fixture(
    params=[pytest.param("sim", marks=pytest.mark.simulated), pytest.param("cuda", marks=TWO_GPUS)]
)
def pair(request):
    return [torch.device(request.param, index) for index in (0, 1)]


@pytest.mark.parametrize("case", cases_in(CASES))
def test_on_two_ranks(two_ranks, case):
    two_ranks.check(CASES, case, 2)


def test_without_a_group_the_collectives_return_the_value_itself():
    value = {"unpicklable": lambda: None}
    assert all_gather_object(value) == [value]
    assert broadcast_object(value) is value
    with pytest.raises(ValueError, match="src=1 is not a rank"):
        broadcast_object(value, src=1)


def test_one_device_leaves_the_model_unwrapped(device):
    model = nn.Linear(2, 2)
    assert parallelize(model, device, find_unused_parameters=True) is model
    assert parallelize(model, [device]) is model
    assert model.weight.device == device
    assert not dist.is_initialized()


def test_several_devices_get_data_parallel(pair):
    model = parallelize(nn.Linear(2, 2), pair[::-1], dim=1)
    assert isinstance(model, nn.DataParallel)
    assert (model.device_ids, model.dim, model.module.weight.device) == ([1, 0], 1, pair[1])


def test_devices_that_data_parallel_cannot_use_are_refused(accelerator):
    for devices in (["cpu", "cpu"], [accelerator, accelerator], [accelerator, "cpu"]):
        with pytest.raises(ValueError, match="different accelerators of one kind"):
            parallelize(nn.Linear(2, 2), devices)


def test_an_empty_list_of_devices_is_refused():
    with pytest.raises(ValueError, match="names no device"):
        parallelize(nn.Linear(2, 2), [])


def test_scatter_needs_one_batch_for_each_device():
    with pytest.raises(ValueError, match="1 batches for 2 devices"):
        scatter([filled(1)], ["cpu", "cpu"])
    with pytest.raises(TypeError, match="list of batches"):
        scatter({"images": filled(1), "labels": filled(2)}, ["cpu", "cpu"])
    with pytest.raises(TypeError, match="list of devices"):
        scatter([filled(1)] * 3, "cpu")


def test_scatter_keeps_types_and_order(device):
    first, second = scatter([{"x": filled(1), "name": "a"}, (filled(2), None)], [device, "cpu"])
    assert (first["x"].device, first["x"].cpu().unique().item(), first["name"]) == (device, 1, "a")
    assert (type(second), second[0].unique().item(), second[1]) == (tuple, 2, None)


def busy(device):
    module = torch.get_device_module(device)
    with module.device(device.index):
        module.sleep(20) if device.type == "sim" else module._sleep(20_000_000)


def scatter_to_slow_steps(devices, steps=6):
    """Refills its sources, and drops each batch while the step that reads it is still queued."""
    sources, sums = [filled(0) for _ in devices], []
    for step in range(steps):
        for index, source in enumerate(sources):
            source.fill_(step * len(devices) + index)
        for device, batch in zip(devices, scatter(sources, devices), strict=True):
            assert batch.device == device
            busy(device)
            sums.append(batch.float().mean())
        del batch
    return [total.item() for total in sums]


def scatter_what_is_still_being_computed(devices):
    sources = [torch.zeros(4, 4, device=device) for device in devices]
    for device, source in zip(devices, sources, strict=True):
        busy(device)
        source += 1 + device.index
    return [batch.mean().item() for batch in scatter([*sources[::-1], *sources], devices * 2)]


def test_scatter_is_ordered_and_protected(pair):
    assert scatter_to_slow_steps(pair) == pytest.approx(list(range(12)))
    assert scatter_what_is_still_being_computed(pair) == [2, 1, 1, 2]
    assert torch.get_device_module(pair[0]).current_device() == 0


def test_scatter_serves_a_users_stream(accelerator):
    module = torch.get_device_module(accelerator)
    with module.stream(module.Stream()):
        assert scatter_to_slow_steps([accelerator]) == pytest.approx(list(range(6)))


SIMS = ("sim:0", "sim:1")


def test_scatter_copies_from_pinned_memory_on_a_side_stream_of_each_device(sim):
    scatter([filled(1), filled(2)], SIMS)
    assert [(copy.non_blocking, copy.pinned) for copy in sim.copies] == [(True, True)] * 2
    for name, copy in zip(SIMS, sim.copies, strict=True):
        current = torch.sim.current_stream(name)
        assert copy.stream != current
        assert copy.stream.device == current.device
        assert sim.is_ordered_after(current, copy)
        assert not sim.host_waited_for(copy)


def test_scatters_memory_levels_off(sim):
    def reserved_after(steps):
        for _ in range(steps):
            for batch in scatter([filled(1), filled(2)], SIMS):
                batch += 1
        return [sim.reserved(index) for index in (0, 1)]

    assert reserved_after(10) == reserved_after(30)


def test_without_its_wait_scatter_races(sim, monkeypatch):
    def hand_over(self, tensors):
        self._guard_memory(tensors, self.callers_stream())

    monkeypatch.setattr(SideStream, "hand_over", hand_over)
    for name in SIMS:
        with sim.expect_race("unordered access"):
            scatter_to_slow_steps([torch.device(name)])


def test_without_its_guard_scatter_reuses_memory_early(sim, monkeypatch):
    monkeypatch.setattr(SideStream, "_guard_memory", lambda *_: None)
    for name in SIMS:
        with sim.expect_race("freed memory reused early"):
            scatter_to_slow_steps([torch.device(name)])


def test_without_its_limit_scatters_memory_grows(sim, monkeypatch):
    monkeypatch.setattr(SideStream, "limit_run_ahead", lambda _: None)
    for _ in range(30):
        scatter([filled(1)], ["sim:1"])
    assert sim.reserved(1) >= 30 * filled(1).nbytes


@pytest.mark.parametrize("select", [False, True])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_touches_no_device_but_its_own(sim, select, workers):
    if select:
        torch.sim.set_device(1)
    source = numbered_loader(num_workers=workers)
    options = {"mean": 0.5, "std": 0.5, "transform": lambda batch: torch.rand_like(batch[0])}
    with PrefetchLoader(source, "sim:1", **options) as loader:
        assert {batch.device for batch in loader} == {torch.device("sim:1")}
        assert loader.stats.batches == 6
    assert sim.touched == {1}
    assert torch.sim.current_device() == int(select)


def test_scatter_touches_only_the_devices_named(sim):
    scatter([filled(1)], ["sim:1"])
    assert sim.touched == {1}


def test_downloads_and_timers_touch_only_their_device(sim):
    with Timer("sim:1") as timer:
        with torch.sim.device(1):
            torch.sim.sleep(2000)
        result = to_cpu(torch.ones(2, device="sim:1"))
    assert timer.seconds == pytest.approx(2, rel=0.1)
    assert result.tolist() == [1, 1] and sim.touched == {1}


def test_a_bare_name_is_resolved_once_to_the_chosen_device(sim, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    torch.sim.set_device(1)
    torch.zeros(1, device="sim:1")
    loader = PrefetchLoader([filled(1)], "sim", mean=0.5, std=0.5)
    torch.sim.set_device(0)
    assert [batch.device for batch in loader] == [loader.device] == [torch.device("sim:1")]
    assert sim.allocated(0) == 0


@pytest.mark.parametrize("started", [False, True])
def test_until_a_device_is_chosen_local_rank_decides(sim, monkeypatch, started):
    if started:
        torch.zeros(1, device="sim:1")
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    assert resolve_device("sim").index == 0
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert resolve_device("sim").index == 1
    assert resolve_device("sim:0").index == 0
    assert 0 not in sim.touched


def test_more_ranks_than_devices_is_an_error_unless_each_sees_one(sim, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(ValueError, match="start fewer processes"):
        resolve_device("sim")
    monkeypatch.setattr(torch.sim, "device_count", lambda: 1)
    assert resolve_device("sim").index == 0


class Wire:
    """Stands in for the process group of an accelerator, so that one process can play each rank."""

    def __init__(self, monkeypatch):
        self.monkeypatch, self.sent, self.devices = monkeypatch, {}, []
        monkeypatch.setattr("prefetch.device.get_device", lambda: resolve_device("sim"))
        stand_in = SimpleNamespace(
            get_backend=lambda: "nccl",
            group=SimpleNamespace(WORLD=SimpleNamespace(bound_device_id=None)),
            all_gather_object=self._all_gather,
            broadcast_object_list=self._broadcast,
        )
        self.world = stand_in.group.WORLD
        monkeypatch.setattr("prefetch.distributed.dist", stand_in)

    def become(self, rank):
        self.rank = rank
        self.monkeypatch.setenv("LOCAL_RANK", str(rank))
        self.monkeypatch.setattr("prefetch.distributed.rank_and_world_size", lambda: (rank, 2))

    def _all_gather(self, gathered, value):
        self.sent[self.rank] = value
        self.devices.append(torch.sim.current_device())
        gathered[:] = [self.sent.get(rank, pickle.dumps(None)) for rank in (0, 1)]

    def _broadcast(self, values, src):
        gathered = []
        self._all_gather(gathered, values[0])
        values[0] = gathered[src]


@pytest.mark.parametrize("send", [lambda value: all_gather_object(value)[0], broadcast_object])
def test_a_payloads_tensors_arrive_on_the_ranks_own_device(sim, monkeypatch, send):
    wire = Wire(monkeypatch)
    wire.become(0)
    send({"device": torch.arange(3).to("sim:0"), "host": torch.ones(2)})
    sim.touched.clear()
    wire.become(1)
    got = send(None)
    assert (got["device"].device, got["device"].tolist()) == (torch.device("sim:1"), [0, 1, 2])
    assert got["host"].is_cpu
    assert sim.touched == {1}
    assert wire.devices == [0, 1]


def test_collectives_use_the_device_that_the_group_is_bound_to(sim, monkeypatch):
    wire = Wire(monkeypatch)
    wire.become(0)
    wire.world.bound_device_id = torch.device("sim:1")
    all_gather_object("value")
    assert wire.devices == [1]


ON_THE_SECOND_GPU = """
import os, sys, torch
from prefetch import PrefetchLoader
from prefetch.distributed import scatter
from tests.support import filled, numbered_loader

if sys.argv[1] == "chosen":
    torch.cuda.set_device(1)
if sys.argv[1] == "LOCAL_RANK":
    os.environ["LOCAL_RANK"] = "1"
name = "cuda:1" if sys.argv[1] == "named" else "cuda"
for workers in (0, 1):
    loader = PrefetchLoader(numbered_loader(num_workers=workers), name, mean=0.5, std=0.5)
    assert {images.device.index for images, _ in loader} == {1}
assert scatter([filled(1)], [name])[0].device.index == 1
print([torch._C._cuda_hasPrimaryContext(index) for index in (0, 1)])
"""


@pytest.mark.parametrize(
    "how", [pytest.param(how, marks=TWO_GPUS) for how in ("named", "chosen", "LOCAL_RANK")]
)
def test_the_second_gpu_opens_no_context_on_the_first(how):
    assert run_python(ON_THE_SECOND_GPU, how).strip() == "[False, True]"
