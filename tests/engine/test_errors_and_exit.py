import gc
import os
import signal
import sys
import threading
import time
import traceback
import weakref

import psutil
import pytest
import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

from prefetch import PrefetchLoader
from tests.support import (
    Numbered,
    eventually,
    labels_of,
    numbered_loader,
    resources,
    run_python,
    settles_at,
    start_python,
    worker_pids,
)


@pytest.fixture
def baseline():
    """With the collector off, so that only what is freed at once counts as freed."""
    list(numbered_loader(4, num_workers=1))  # multiprocessing keeps a descriptor or two for good
    gc.collect()
    gc.disable()
    yield resources()
    gc.enable()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataset_error_arrives_in_its_turn_and_the_rest_follows(workers, device, baseline):
    source = DataLoader(Numbered(fail_at={13}), batch_size=4, num_workers=workers)
    batches = iter(PrefetchLoader(source, device))
    assert [labels[0] for labels in labels_of(next(batches) for _ in range(3))] == [0, 4, 8]
    try:
        next(batches)
    except ValueError:
        report = traceback.format_exc()
    assert "sample 13 is broken" in report and "in __getitem__" in report
    assert labels_of([next(batches)]) == [[16, 17, 18, 19]]
    del batches
    assert settles_at(baseline)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(("raised", "seen"), [(MemoryError,) * 2, (StopIteration, RuntimeError)])
def test_a_transform_error_arrives_in_its_turn(raised, seen, background, device, baseline):
    def transform(batch):
        if batch == 3:
            raise raised
        return batch

    batches = iter(PrefetchLoader(range(9), device, transform=transform, background=background))
    assert [next(batches) for _ in range(3)] == [0, 1, 2]
    with pytest.raises(seen):
        next(batches)
    assert next(batches) == 4
    del batches
    assert settles_at(baseline)


def test_an_exit_of_the_source_reaches_the_caller_in_its_turn():
    def source():
        yield 0
        raise SystemExit(3)

    batches = iter(PrefetchLoader(source(), "cpu", background=True))
    assert next(batches) == 0
    with pytest.raises(SystemExit):
        next(batches)


@pytest.mark.parametrize("background", [False, True])
def test_a_state_saved_after_an_interrupt_resumes_at_the_first_batch_not_seen(background, device):
    def build(interrupted_at=None):
        def collate(samples):
            if samples == [interrupted_at]:
                raise SystemExit
            return samples[0]

        source = DataLoader(range(6), collate_fn=collate)
        return PrefetchLoader(source, device, background=background)

    loader, resumed, seen = build(interrupted_at=3), build(), []
    with pytest.raises(SystemExit):
        for batch in loader:
            seen.append(batch)
    is_in_a_read_ahead = device.type != "cpu" and not background
    assert seen == ([0, 1] if is_in_a_read_ahead else [0, 1, 2])
    resumed.load_state_dict(loader.state_dict())
    assert seen + list(resumed) == list(range(6))


def test_after_an_interrupt_no_batch_is_skipped_in_silence(device):
    def transform(batch):
        if batch == 2:
            raise KeyboardInterrupt

    batches = iter(PrefetchLoader(range(5), device, transform=transform))
    with pytest.raises(KeyboardInterrupt):
        list(batches)
    with pytest.raises(RuntimeError, match="it was interrupted"):
        next(batches)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_killed_worker_is_reported_at_once_and_the_next_epoch_is_whole(persistent, baseline):
    loader = PrefetchLoader(
        numbered_loader(400, num_workers=2, persistent_workers=persistent), "cpu"
    )
    others = worker_pids()
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        for number, _ in enumerate(loader):
            if number == 2:
                os.kill(min(worker_pids() - others), signal.SIGKILL)
    del _  # it lies in a shared buffer
    loader.close()
    assert labels_of(loader) == labels_of(numbered_loader(400))
    loader.close()
    gc.collect()
    assert settles_at(baseline)


@pytest.mark.parametrize("shared_buffers", [False, True])
def test_leaving_early_leaves_nothing_behind(shared_buffers, baseline):
    loader = PrefetchLoader(numbered_loader(num_workers=1), "cpu", shared_buffers=shared_buffers)
    tqdm.monitor_interval = 0  # it would start a thread of its own
    for _ in range(3):
        next(iter(loader))
        for _ in loader:
            break
        for _ in tqdm(loader, disable=True):
            break
    del _
    # A live loader keeps its buffers: a table, and up to two sets of seven. It also has a pipe for
    # the batch that the loop held when the last workers were forked.
    buffers = {"descriptors": baseline["descriptors"] + 2, "arenas": baseline["arenas"] + 15}
    assert settles_at(baseline | buffers)
    loader.close()
    assert settles_at(baseline)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("culprit", ["dataset", "transform", "iterator"])
def test_a_break_stops_the_workers_while_an_error_waits(culprit, background, device, baseline):
    def transform(batch):
        if culprit == "transform" and batch[1][0] == 8:
            raise ValueError
        return batch

    def train():
        dataset = Numbered(fail_at=() if culprit == "transform" else {8})
        source = DataLoader(dataset, batch_size=4, num_workers=1)
        source = iter(source) if culprit == "iterator" else source
        batches = iter(PrefetchLoader(source, device, transform=transform, background=background))
        next(batches)
        time.sleep(0.1)  # so that the thread has the batch after the next
        next(batches)

    train()
    assert settles_at(baseline)


def test_a_hundred_abandoned_threads_end(device, baseline):
    loader = PrefetchLoader(numbered_loader(), device, background=True)
    for _ in range(100):
        next(iter(loader))
    assert settles_at(baseline)


@pytest.mark.parametrize("how", ["close", "collect", "collect a cycle"])
def test_persistent_workers_last_until_close_or_as_long_as_their_dataloader(how, baseline):
    class Trainer:
        def transform(self, batch):
            return batch

    source = numbered_loader(num_workers=1, persistent_workers=True)
    trainer = Trainer()
    loader = PrefetchLoader(source, "cpu", transform=trainer.transform)
    next(iter(loader))
    workers = worker_pids()
    assert len(workers) > baseline["children"]
    assert len(list(loader)) == 6 and worker_pids() == workers
    if how == "close":
        with loader:
            batches = iter(loader)
            next(batches)
        with pytest.raises(RuntimeError, match="its loader was closed"):
            next(batches)
        assert source._iterator is None
    elif how == "collect":
        del loader, source
    else:
        trainer.loader = loader
        del loader, source, trainer
        gc.collect()
    assert settles_at(baseline)


def test_a_read_that_outlasts_its_iterator_is_not_kept(monkeypatch):
    monkeypatch.setattr("prefetch.engine.reader.PATIENCE_SECONDS", 0)
    is_reading, may_return, alive = threading.Event(), threading.Event(), weakref.WeakSet()

    class Late:
        def __iter__(self):
            yield 0
            is_reading.set()
            may_return.wait()
            alive.add(batch := torch.zeros(1))
            is_reading.clear()
            yield batch

    loader = PrefetchLoader(Late(), "cpu", background=True)
    batches = iter(loader)
    next(batches)
    is_reading.wait()
    del batches
    may_return.set()
    assert eventually(lambda: not is_reading.is_set() and not alive, seconds=3)


def test_dropping_an_iterator_does_not_wait_for_a_stuck_source(baseline, monkeypatch):
    monkeypatch.setattr("prefetch.engine.reader.PATIENCE_SECONDS", 0.01)
    stuck, go_on = threading.Event(), threading.Event()

    class Stuck:
        def __iter__(self):
            yield 0
            stuck.set()
            yield go_on.wait(30)

    batches = iter(PrefetchLoader(Stuck(), "cpu", background=True))
    next(batches)
    stuck.wait()
    del batches
    assert resources()["threads"] > baseline["threads"]
    go_on.set()
    assert settles_at(baseline)


class Collecting(Numbered):
    def __getitem__(self, index):
        gc.collect()
        return super().__getitem__(index)


def test_another_loaders_workers_do_not_collect_an_abandoned_iterator(device, baseline):
    for _ in range(3):
        batches = iter(PrefetchLoader(numbered_loader(num_workers=1), device))
        held = next(batches)
        garbage = [batches]
        garbage.append(garbage)
        del garbage, batches
        validation = DataLoader(Collecting(4), batch_size=2, num_workers=1)
        assert labels_of(validation) == [[0, 1], [2, 3]]
        assert len(worker_pids()) > baseline["children"]
        assert labels_of([held]) == [[0, 1, 2, 3]]
    del held
    gc.collect()
    assert settles_at(baseline)


def test_workers_do_not_collect_a_batch_that_is_their_parents_garbage(device, baseline):
    """On CUDA, freeing it records an event, which a forked process cannot do."""
    (batch,) = PrefetchLoader([torch.zeros(4)], device, max_value=2)
    reference, garbage = weakref.ref(batch), [batch]
    garbage.append(garbage)
    del batch, garbage

    def collect(_):
        gc.collect()
        return reference() is not None, gc.isenabled()

    assert list(DataLoader([0], num_workers=1, collate_fn=collect)) == [(True, False)]
    gc.collect()
    gc.enable()
    assert list(DataLoader([0], num_workers=1, collate_fn=collect)) == [(False, True)]
    assert gc.isenabled()


@pytest.mark.skipif((3, 12) <= sys.version_info < (3, 12, 3), reason="it starts no thread then")
def test_a_loop_may_outlive_the_main_thread():
    code = """
import threading, torch
from prefetch import PrefetchLoader
torch.set_num_threads(2)
def train():
    threading.main_thread().join()
    batch = torch.full((64, 3, 224, 224), 4, dtype=torch.uint8)
    print([images.mean().item() for images in PrefetchLoader([batch], "cpu", max_value=2)])
threading.Thread(target=train).start()
"""
    assert run_python(code) == "[2.0]\n"


EXIT_SCRIPT = """
import itertools, signal, sys, time, torch
from torch.utils.data import DataLoader, IterableDataset
from prefetch import PrefetchLoader

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it

class Endless(IterableDataset):
    def __init__(self, stuck):
        self.stuck = stuck
    def __iter__(self):
        for number in itertools.count():
            yield torch.zeros(100_000)
            time.sleep(600 * self.stuck)

held = [
    iter(PrefetchLoader(source, "cpu", background=True))
    for stuck in (False, True)
    for source in (
        Endless(stuck),
        DataLoader(Endless(stuck), num_workers=1),
        DataLoader(Endless(stuck), num_workers=1, persistent_workers=True),
    )
]
for batches in held:
    next(batches)
print("ready", flush=True)
sys.stdin.close()
if sys.argv[1] == "raise":
    raise ValueError("the step failed")
if sys.argv[1] != "return":
    next(held[-1])
"""


@pytest.mark.parametrize(
    ("ending", "code"),
    [("return", 0), ("raise", 1), ("SIGINT", -signal.SIGINT), ("SIGKILL", -signal.SIGKILL)],
)
def test_the_program_ends_cleanly_under_endless_and_stuck_sources(ending, code):
    in_shm = set(os.listdir("/dev/shm"))
    process = start_python(EXIT_SCRIPT, ending)
    assert process.stdout.readline() == "ready\n", process.stderr.read()
    workers = psutil.Process(process.pid).children()
    assert len(workers) >= 4
    if ending.startswith("SIG"):
        time.sleep(0.2)
        process.send_signal(getattr(signal, ending))
    assert process.wait(30) == code
    if ending == "SIGKILL":  # torch's workers notice only between samples
        for worker in workers:
            worker.kill()
    errors = process.communicate()[1]
    assert eventually(lambda: not any(is_alive(worker) for worker in workers))
    assert "Fatal" not in errors and "Exception ignored" not in errors
    assert ("KeyboardInterrupt" in errors) == (ending == "SIGINT")
    pids = [str(process.pid), *(str(worker.pid) for worker in workers)]
    left = set(os.listdir("/dev/shm")) - in_shm
    assert not [name for name in left if "prefetch" in name or any(pid in name for pid in pids)]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
