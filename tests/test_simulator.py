"""Small right and wrong programs: the simulated device must pass the first and catch the second."""

import contextlib
import copy
import ctypes
import io
import mmap
import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

pytestmark = pytest.mark.simulated


def verdict(sim, is_right, match):
    return contextlib.nullcontext() if is_right else sim.expect_race(match)


def on_side_stream(work, device=None):
    side = torch.sim.Stream(device)
    with torch.sim.stream(side):
        return side, work()


def ones(size=4, device="sim"):
    return torch.ones(size, device=device)


def upload(source):
    return source.to("sim", non_blocking=True)


def in_thread(work):
    with ThreadPoolExecutor(1, "other") as pool:
        return pool.submit(work).result()


@pytest.fixture
def shared(sim):
    """A registered page that forked processes share."""
    tensor = torch.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), dtype=torch.uint8)
    assert torch.sim.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0) == 0
    yield tensor
    torch.sim.synchronize()


WAITS = {
    "wait_stream": lambda side: torch.sim.current_stream().wait_stream(side),
    "wait_event": lambda side: torch.sim.current_stream().wait_event(side.record_event()),
    "Event.wait": lambda side: side.record_event().wait(),
    "Event.synchronize": lambda side: side.record_event().synchronize(),
    "Stream.synchronize": lambda side: side.synchronize(),
    "synchronize": lambda side: torch.sim.synchronize(),
}
NON_WAITS = {
    "nothing": lambda side: None,
    "backwards": lambda side: side.wait_stream(torch.sim.current_stream()),
    "unrecorded event": lambda side: torch.sim.Event().wait(),
    "failed poll": lambda side: side.query(),
    "other stream": lambda side: torch.sim.current_stream().synchronize(),
    "other device": lambda side: torch.sim.synchronize(1),
}


class TestOrdering:
    @pytest.mark.parametrize("name", [*WAITS, *NON_WAITS])
    def test_a_read_needs_a_wait(self, sim, name):
        with verdict(sim, name in WAITS, "unordered access"):
            side, x = on_side_stream(ones)
            (WAITS | NON_WAITS)[name](side)
            x.sum()

    @pytest.mark.parametrize("writes", [False, True])
    def test_only_reads_may_run_beside_a_read(self, sim, writes):
        x = torch.ones(4).to("sim")
        with verdict(sim, not writes, "unordered access"):
            x.sum()
            on_side_stream(x.zero_ if writes else x.sum)

    def test_an_event_covers_only_earlier_work(self, sim):
        side, (first, event, second) = on_side_stream(
            lambda: (ones(), torch.sim.current_stream().record_event(), ones())
        )
        stream = torch.sim.current_stream()
        assert not sim.is_ordered_after(stream, event)
        event.wait()
        first.sum()
        assert sim.is_ordered_after(stream, event)
        assert not sim.is_ordered_after(stream, side.record_event())
        assert not sim.host_waited_for(event)
        with sim.expect_race("unordered access"):
            second.sum()

    def test_waits_are_transitive(self, sim):
        side, x = on_side_stream(ones)
        relay = torch.sim.Stream()
        relay.wait_stream(side)
        torch.sim.current_stream().wait_stream(relay)
        assert x.sum().item() == 4

    @pytest.mark.parametrize("column", [0, 1])
    def test_views_race_only_on_common_bytes(self, sim, column):
        x = torch.zeros(4, 2).to("sim")
        with verdict(sim, column == 1, "unordered access"):
            x[:, 0].add_(1)
            on_side_stream(lambda: x[:, column].add_(1))

    def test_a_copy_across_devices_orders_both_current_streams(self, sim):
        assert (ones().to("sim:1") + 1).tolist() == [2] * 4
        with sim.expect_race("unordered access"):
            on_side_stream(ones)[1].to("sim:1")

    @pytest.mark.parametrize("eager", [False, True])
    def test_a_poll_succeeds_unprompted_only_when_eager(self, sim, eager):
        sim.eager = eager
        side, x = on_side_stream(ones)
        event = side.record_event()
        assert event.query() == sim.host_waited_for(event) == eager
        with verdict(sim, eager, "unordered access"):
            x.sum()
        event.synchronize()
        assert event.query()

    def test_an_unclaimed_race_fails_and_so_does_a_missing_one(self, sim):
        on_side_stream(ones)[1].sum()
        with pytest.raises(AssertionError, match=r"(?s)unordered.*test_simulator\.py"):
            sim.reset()
        with pytest.raises(AssertionError, match="expected a race"), sim.expect_race():
            ones().sum()


def consume(steps, *, record=True, limit=None):
    """Make a batch on a side stream and read it on the current one, over and over."""
    side, stream, done = torch.sim.Stream(), torch.sim.current_stream(), []
    total = torch.zeros(256, device="sim")
    for _ in range(steps):
        if limit and len(done) >= limit:
            done[-limit].synchronize()
        with torch.sim.stream(side):
            batch = ones(256)
        stream.wait_stream(side)
        if record:
            batch[:1].record_stream(stream)  # a view marks the whole storage
        total += batch
        del batch
        done.append(stream.record_event())


class TestAllocator:
    @pytest.mark.parametrize("eager", [False, True])
    @pytest.mark.parametrize("record", [False, True])
    def test_reuse_needs_record_stream(self, sim, record, eager):
        sim.eager = eager
        with verdict(sim, record, "freed memory reused early"):
            consume(2, record=record)

    @pytest.mark.parametrize(
        ("limit", "eager", "batches"), [(None, False, 10), (2, False, 2), (None, True, 1)]
    )
    def test_running_ahead_shows_as_reserved_memory(self, sim, limit, eager, batches):
        sim.eager = eager
        consume(10, limit=limit)
        assert sim.reserved() == (batches + 1) * 1024
        assert (sim.allocated(), sim.peak(), sim.reserved(1)) == (0, 2048, 0)

    def test_the_riskiest_block_is_reused_first(self, sim):
        side, (read, unread) = on_side_stream(lambda: (ones(), ones()))
        torch.sim.current_stream().wait_stream(side)
        read.sum()
        del read, unread
        with sim.expect_race("freed memory reused early"), torch.sim.stream(side):
            ones()

    def test_a_block_returns_to_its_own_stream_once_its_views_are_gone(self, sim):
        view = ones()[1:]
        address = view.untyped_storage().data_ptr()
        other = ones()
        assert other.data_ptr() != address
        del view
        assert on_side_stream(ones)[1].data_ptr() != address
        assert ones().data_ptr() == address


def rewrite_in_another_process(tensor):
    process = multiprocessing.get_context("fork").Process(target=tensor.numpy().fill, args=(7,))
    process.start()
    process.join()


REWRITES = {
    "torch": lambda tensor: tensor.fill_(7),
    "numpy": lambda tensor: tensor.numpy().fill(7),
    "memmove": lambda tensor: ctypes.memmove(tensor.data_ptr() + 3, b"\7", 1),
}


class TestHostMemory:
    @pytest.mark.parametrize("waits", [False, True])
    @pytest.mark.parametrize("how", REWRITES)
    def test_a_rewrite_needs_the_host_to_wait(self, sim, how, waits):
        block = torch.zeros(64, dtype=torch.uint8, pin_memory=True)
        source = torch.from_numpy(block.numpy()[8:])
        with verdict(sim, waits, "was rewritten"):
            side, _ = on_side_stream(lambda: upload(source))
            WAITS["Event.synchronize" if waits else "wait_stream"](side)
            REWRITES[how](source)

    def test_a_rewrite_by_another_process_is_seen(self, sim, shared):
        with sim.expect_race("was rewritten"):
            upload(shared)
            rewrite_in_another_process(shared)

    def test_other_bytes_of_the_block_may_change(self, sim):
        block = torch.zeros(8).pin_memory()
        x = upload(block[:4])
        block[4:] = 1
        assert x.tolist() == [0] * 4

    @pytest.mark.parametrize("start", [0, 2])
    @pytest.mark.parametrize("aliased", [False, True])
    def test_freeing_is_safe_where_torch_tracks_the_copy(self, sim, aliased, start):
        with verdict(sim, not (aliased and start), "was freed"):
            block = torch.ones(4).pin_memory()
            upload(torch.from_numpy(block.numpy()[start:]) if aliased else block[start:])
            del block
        assert sim.pinned_bytes == 0

    @pytest.mark.parametrize("waits", [False, True])
    def test_unregistering_needs_the_host_to_wait(self, sim, shared, waits):
        with verdict(sim, waits, "was unregistered"):
            upload(shared[16:])
            if waits:
                torch.sim.synchronize()
            assert torch.sim.cudart().cudaHostUnregister(shared.data_ptr()) == 0
        assert not shared.is_pinned()

    def test_unmapping_under_a_copy_is_a_race_and_no_crash(self, sim):
        tensor = torch.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), dtype=torch.uint8)
        torch.sim.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)
        with sim.expect_race("was unmapped"):
            upload(tensor)
            del tensor

    def test_registration_returns_error_codes(self, sim, shared):
        runtime, other = torch.sim.cudart(), torch.zeros(4)
        assert sim.registered == {shared.data_ptr(): shared.nbytes}
        assert runtime.cudaHostRegister(shared.data_ptr() + 8, 8, 0) != 0
        assert runtime.cudaHostUnregister(other.data_ptr()) != 0
        sim.fail_registration = True
        assert runtime.cudaHostRegister(other.data_ptr(), other.nbytes, 0) != 0
        assert shared.is_pinned() and not other.is_pinned()

    def test_a_copy_must_stay_within_its_registration(self, sim):
        tensor = torch.zeros(8)
        torch.sim.cudart().cudaHostRegister(tensor.data_ptr(), 16, 0)
        with pytest.raises(RuntimeError, match="runs past"):
            upload(tensor)

    def test_a_download_arrives_when_the_host_has_waited(self, sim):
        result = ones().to("cpu", non_blocking=True)
        assert result.is_pinned() and result.isnan().all()
        torch.sim.current_stream().synchronize()
        assert result.tolist() == [1] * 4

    @pytest.mark.parametrize("same_stream", [False, True])
    def test_an_upload_must_follow_the_download_that_feeds_it(self, sim, same_stream):
        with verdict(sim, same_stream, "was used by a copy"):
            side, staged = on_side_stream(lambda: ones().to("cpu", non_blocking=True))
            with torch.sim.stream(side if same_stream else None):
                assert upload(staged).tolist() == [1] * 4

    def test_a_pageable_source_is_read_at_once(self, sim):
        source = torch.ones(4)
        x = upload(source)
        source.zero_()
        assert not sim.syncs
        assert x.tolist() == [1] * 4

    @pytest.mark.parametrize(
        "block",
        [
            lambda x: x.cpu(),
            lambda x: x[0].item(),
            lambda x: x.nonzero(),
            lambda x: x.copy_(torch.ones(4).pin_memory()),
            lambda x: torch.empty(4).copy_(x, non_blocking=True),
        ],
    )
    def test_blocking_calls_wait_for_their_stream(self, sim, block):
        x, event = ones(), torch.sim.current_stream().record_event()
        block(x)
        assert sim.host_waited_for(event) and len(sim.syncs) == 1


class TestRecords:
    def test_copies(self, sim):
        source = torch.ones(4, 4).pin_memory()
        side, x = on_side_stream(lambda: upload(source))
        upload(source[:, :2])  # not dense, so it passes through a pageable temporary
        side.synchronize()
        x.cpu()
        assert [entry[:4] for entry in sim.copies] == [
            ("h2d", 64, True, True),
            ("h2d", 32, True, False),
            ("d2h", 64, False, False),
        ]
        assert (sim.copies[0].stream, sim.copies[0].source) == (side, source.data_ptr())
        assert sim.syncs == ["Stream.synchronize", "copy"]

    def test_pinned_bytes(self, sim):
        kept = torch.empty(100, dtype=torch.uint8, pin_memory=True)
        assert kept.pin_memory() is kept
        torch.ones(16).pin_memory()
        assert (sim.pinned_bytes, sim.pinned_peak, sim.pinned_allocations) == (128, 192, 2)

    def test_threads(self, sim):
        in_thread(lambda: (torch.ones(1).is_pinned(), torch.sim.set_device(1)))
        assert not sim.threads
        assert [call.name for call in sim.passive_calls] == ["is_pinned", "set_device"]
        in_thread(torch.ones(1).pin_memory)
        assert sim.threads == {"other_0"}
        ones()
        assert threading.current_thread().name in sim.threads

    def test_leaving_a_stream_touches_the_previous_device(self, sim):
        with torch.sim.device(1):
            on_side_stream(ones)
        assert sim.touched == {1}
        assert on_side_stream(ones, device=1)[1].device.index == 1
        assert sim.touched == {0, 1}

    def test_device_and_stream_are_per_thread(self, sim):
        def where():
            return torch.ones(1).to("sim").device.index, torch.sim.current_stream()

        side, (here, there) = on_side_stream(lambda: (where(), in_thread(where)), device=1)
        assert here == (1, side)
        assert there == where() == (0, torch.sim.default_stream())

    def test_the_timeline(self, sim):
        sim.copy_ms = 30_000
        start, end = torch.sim.Event(enable_timing=True), torch.sim.Event(enable_timing=True)
        start.record()
        torch.sim.sleep(10_000)
        side, _ = on_side_stream(lambda: upload(torch.ones(1)))
        torch.sim.current_stream().wait_stream(side)
        torch.sim.sleep(20_000)
        end.record()
        with pytest.raises(RuntimeError, match="completed"):
            start.elapsed_time(end)
        end.synchronize()
        assert 50_000 <= start.elapsed_time(end) < 60_000

    def test_real_time(self, sim, delay):
        sim.real_time = True
        stream, start = torch.sim.current_stream(), time.perf_counter()
        delay(20)
        stream.synchronize()
        assert time.perf_counter() - start >= 0.02
        assert stream.record_event().query()
        delay(60_000)
        assert not stream.query()


class Tagged(torch.Tensor):
    pass


def images(device="cpu"):
    return torch.arange(96.0).view(2, 3, 4, 4).to(device)


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


def fused(x):
    out = torch.empty_like(x, dtype=torch.bfloat16, memory_format=torch.channels_last)
    return torch.addcmul(x[:1, :, :1, :1], x.byte(), x[1:, :, :1, :1], out=out)


def gradient(x):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    net = nn.Sequential(*layers, nn.Linear(4, 2)).to(x.device)
    nn.functional.cross_entropy(net(x), torch.arange(2, device=x.device)).backward()
    return net[0].weight.grad


def recurrent(x):
    torch.manual_seed(0)
    packed = nn.utils.rnn.pack_sequence([torch.eye(2, 3), torch.eye(3)], enforce_sorted=False)
    return nn.LSTM(3, 2).to(x.device)(packed.to(x.device))[0].data


OPERATIONS = {
    "arithmetic": lambda x: (2 - x / 3).relu() + x % 5 + (x.long() & 1),
    "views": lambda x: x.data.permute(0, 2, 3, 1).unbind()[1].view(torch.int32),
    "split": lambda x: x.flatten().unsafe_split_with_sizes([6, 90])[1],
    "set_": lambda x: x.new_empty(0).set_(x.untyped_storage(), 5, (2, 2), (7, 1)),
    "as_subclass": lambda x: x.as_subclass(Tagged) + 1,
    "cat": lambda x: torch.cat([x, x], out=x.new_empty(0)),
    "stack": lambda x: torch.stack([x, x], out=x.new_empty(2, *x.shape)),
    "index": lambda x: x[[1, 0]][x > 50],
    "uint16": lambda x: x.to(torch.uint16, memory_format=torch.channels_last),
    "addcmul": fused,
    "save": saved,
    "deepcopy": copy.deepcopy,
    "autograd": gradient,
    "packed sequence": recurrent,
}
LAYOUTS = {
    "coo": (torch.Tensor.to_sparse, lambda x: x._values()),
    "csr": (torch.Tensor.to_sparse_csr, lambda x: x.values()),
    "jagged": (
        lambda x: torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 1, 3])),
        lambda x: x.values(),
    ),
}


class TestOperators:
    @pytest.mark.parametrize("index", [0, 1])
    @pytest.mark.parametrize("name", OPERATIONS)
    def test_results_equal_the_cpus(self, sim, name, index):
        device = torch.device("sim", index)
        result, expected = OPERATIONS[name](images(device)), OPERATIONS[name](images())
        assert (result.device, result.stride()) == (device, expected.stride())
        assert sim.touched == {index}
        torch.testing.assert_close(result.cpu(), expected, check_dtype=True)

    @pytest.mark.parametrize("other", ["cpu", "sim:1"])
    def test_devices_do_not_mix(self, other):
        with pytest.raises(RuntimeError, match="device"):
            torch.dot(ones(), ones(device=other))

    @pytest.mark.filterwarnings("ignore:Sparse")
    @pytest.mark.parametrize("name", LAYOUTS)
    def test_layouts_move_and_race_through_their_components(self, sim, name):
        make, values = LAYOUTS[name]
        source, stream = make(torch.eye(3)), torch.sim.current_stream(1)
        # Moving a jagged tensor blocks on its offsets, so only the clone is left unordered.
        side, moved = on_side_stream(lambda: source.to("sim:1", non_blocking=True).clone(), 1)
        with sim.expect_race("unordered access"):
            moved.clone()
        stream.wait_stream(side)
        values(moved).record_stream(stream)
        assert (moved.layout, values(moved).device) == (source.layout, stream.device)
        assert torch.equal(values(moved.clone().cpu()), values(source))
        if name != "jagged":
            with pytest.raises(NotImplementedError, match="record_stream"):
                moved.record_stream(stream)

    def test_each_device_has_a_generator(self):
        def draw(device):
            noise = torch.rand(8, device=device) + torch.randperm(8, device=device)
            return nn.functional.dropout(noise).tolist()

        torch.manual_seed(1)
        on_host, on_device = torch.get_rng_state(), torch.sim.get_rng_state(0)
        first = draw("sim:0")
        assert draw("sim:0") != first == draw("sim:1")
        torch.sim.set_rng_state(on_device, 0)
        assert draw("sim:0") == first
        assert torch.equal(torch.get_rng_state(), on_host)

    @pytest.mark.parametrize("workers", [0, 1])
    def test_a_dataloader_pins_on_the_current_device(self, sim, workers):
        torch.sim.set_device(1)
        batches = list(DataLoader(range(4), 2, num_workers=workers, pin_memory=True))
        assert [batch.tolist() for batch in batches if batch.is_pinned()] == [[0, 1], [2, 3]]
        assert sim.touched == {1}

    def test_a_forked_process_cannot_use_the_device(self):
        def attempt(_):
            with pytest.raises(RuntimeError) as error:
                ones()
            return str(error.value)

        [message] = DataLoader([0], num_workers=1, collate_fn=attempt)
        assert "forked subprocess" in message
