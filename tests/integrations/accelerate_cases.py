"""Accelerate, in however many processes were launched."""

import threading
import warnings
from types import SimpleNamespace
from unittest import mock

import accelerate
import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from packaging.version import Version
from torch import nn
from torch.utils.data import SubsetRandomSampler

from prefetch import PrefetchLoader, enable, optimize
from prefetch.integrations.accelerate import prepare, skip_first_batches
from tests.integrations.photos import Photos, assert_optimized, optimizing
from tests.training import (
    BATCH,
    DEVICE,
    RANK,
    STATISTICS,
    WORLD,
    Samples,
    Stream,
    flat,
    images_of,
    jitter,
    loader_of,
    network,
    of_all_ranks,
)

STEPS = 10  # an epoch, of which the last is short
LENGTH = STEPS * BATCH * WORLD - 1


def accelerator_of(accumulation=1, **configuration):
    return Accelerator(
        cpu=DEVICE == "cpu",
        gradient_accumulation_steps=accumulation,
        dataloader_config=DataLoaderConfiguration(**configuration),
    )


def shuffled(**options):
    return loader_of(Samples(LENGTH), shuffle=True, **options)


class Run:
    def __init__(self, accelerator, source, prefetched, dropout=0.25, **options):
        torch.manual_seed(0)
        self.accelerator, self.prefetched = accelerator, prefetched
        model = network(dropout)
        self.model, self.optimizer, self.loader = accelerator.prepare(
            model, torch.optim.SGD(model.parameters(), lr=0.1), source
        )
        if prefetched:
            self.loader = prepare(accelerator, self.loader, **STATISTICS, **options)
        self.seen = SimpleNamespace(losses=[], synced=[], gathered=[])

    def epoch(self, loader=None, after_step=lambda: None):
        for index, batch in enumerate(self.loader if loader is None else loader):
            with self.accelerator.accumulate(self.model):
                logits = self.model(images_of(batch, self.prefetched))
                loss = nn.functional.cross_entropy(logits, batch["labels"])
                self.accelerator.backward(loss)
                self.optimizer.step()
                self.optimizer.zero_grad()
            self.seen.losses.append(loss.item())
            self.seen.synced += [index] * self.accelerator.sync_gradients
            self.seen.gathered += self.accelerator.gather_for_metrics(batch["ids"]).tolist()
            after_step()
        return self


def assert_equals_plain(make_source, **configuration):
    plain, run = (
        Run(accelerator_of(4, **configuration), make_source(), prefetched).epoch().epoch()
        for prefetched in (False, True)
    )
    assert run.seen == plain.seen
    assert run.seen.synced == [3, 7, 9] * 2
    return run


def case_accumulation_and_metrics_equal_the_run_without_prefetching(folder):
    run = assert_equals_plain(shuffled)
    first, second = run.seen.gathered[:LENGTH], run.seen.gathered[LENGTH:]
    assert sorted(first) == sorted(second) == list(range(LENGTH))
    assert first != second
    assert run.loader.stats.total.batches == 2 * STEPS
    assert run.loader.stats.paths["reader_thread"] == "on"


def case_a_seedable_sampler_and_persistent_workers_equal_it_too(folder):
    run = assert_equals_plain(lambda: shuffled(persistent_workers=True), use_seedable_sampler=True)
    run.loader.close()


def case_dispatch_equals_it_and_keeps_collectives_on_the_callers_thread(folder):
    threads, broadcast = set(), dist.broadcast

    def watched(*args, **kwargs):
        threads.add(threading.current_thread())
        return broadcast(*args, **kwargs)

    with mock.patch.object(dist, "broadcast", watched):
        run = assert_equals_plain(lambda: loader_of(Stream(LENGTH)))
    assert run.seen.gathered == list(range(LENGTH)) * 2
    assert threads == ({threading.main_thread()} if WORLD > 1 else set())
    assert run.loader.stats.total.batches == (2 * STEPS * WORLD if RANK == 0 else 0)


def case_a_stream_that_each_rank_reads_equals_it(folder):
    assert_equals_plain(lambda: loader_of(Stream(LENGTH)), dispatch_batches=False)


def case_dispatch_keeps_values_whatever_their_layout(folder):
    def transpose(batch):
        images = batch["pixel_values"].contiguous(memory_format=torch.channels_last)
        return batch | {"pixel_values": images}

    accelerator, samples = accelerator_of(dispatch_batches=True), Samples(8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batches = list(prepare(accelerator, loader_of(samples), transform=transpose))
    assert len(batches) == 4 // WORLD
    for batch in batches:
        assert torch.equal(batch["pixel_values"].cpu(), samples.images[batch["ids"].cpu()])
    assert not [w for w in caught if "not sharded" in str(w.message)]
    if WORLD > 1:
        with pytest.raises(ValueError, match="dispatch_batches=False"):
            prepare(accelerator, loader_of(samples), channels_last=True)


def case_optimize_gives_the_plain_batches(folder):
    accelerator = accelerator_of()

    def read(set_up):
        torch.manual_seed(0)
        return list(loader := set_up(loader_of(Photos(16, folder), shuffle=True))), loader

    expected, _ = read(accelerator.prepare)
    batches, loader = read(lambda source: prepare(accelerator, source, **optimizing(folder)))
    assert of_all_ranks(flat(batch["ids"].tolist() for batch in batches)) == list(range(16))
    torch.testing.assert_close(batches, expected)
    assert_optimized(loader.stats)
    rest = skip_first_batches(loader, 1)
    assert len(list(rest)) == len(batches) - 1
    assert_optimized(rest.stats)


def case_optimize_of_a_prepared_loader_and_enable_keep_the_steps(folder):
    def read(set_up):
        accelerator, seen = accelerator_of(4), []
        torch.manual_seed(0)
        loader = set_up(accelerator.prepare(loader_of(Photos(21, folder), shuffle=True)))
        for batch in loader:
            with accelerator.accumulate():
                gathered = accelerator.gather_for_metrics(batch["ids"])
                seen.append((batch["pixel_values"], accelerator.sync_gradients, gathered))
        return seen, loader

    expected, _ = read(lambda loader: loader)
    assert sum(len(ids) for *_, ids in expected) == 21 and expected[-1][1]
    found, loader = read(lambda loader: optimize(optimize(loader, mean=1, std=2), cache=folder))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert_optimized(loader.stats)
    with enable() as scope:
        torch.testing.assert_close(read(lambda loader: loader)[0], expected, rtol=0, atol=0)
    assert not scope.is_idle


def case_preparing_a_wrapped_loader_names_the_right_order(folder):
    def refusal():
        return pytest.raises(TypeError, match=r"optimize\(accelerator\.prepare\(loader\)\)")

    sources = [
        loader_of(Samples(8), num_workers=0),
        loader_of(Samples(8), num_workers=0, sampler=SubsetRandomSampler(range(8))),
        loader_of(Stream(8), num_workers=0),
    ]
    accelerator = accelerator_of()
    for source in sources:
        optimized = optimize(source, DEVICE)
        for loader in (optimized, PrefetchLoader(source), PrefetchLoader(optimized)):
            if WORLD > 1:
                with refusal():
                    accelerator.prepare(network(), loader)
            else:
                assert accelerator.prepare(loader) is loader
        for rebuild in (accelerator.prepare_data_loader, accelerator.skip_first_batches):
            with refusal():
                rebuild(optimized)
        loader = optimize(accelerator.prepare(source))
        assert of_all_ranks(flat(batch["ids"].tolist() for batch in loader)) == list(range(8))
    batches = PrefetchLoader([torch.ones(1)])  # Accelerate leaves the plain list alone, too.
    assert accelerator.prepare(batches) is batches
    for options in ({"accumulation": 2}, {"use_stateful_dataloader": True}):
        with refusal():
            accelerator_of(**options).prepare(optimized)


def skip_where_accelerate_miscounts():
    if WORLD > 1 and Version(accelerate.__version__) < Version("1.13"):
        pytest.skip("on several ranks, this Accelerate miscounts or rejects any stateful loader")


def case_optimize_reaches_a_stateful_loader_that_accelerate_has_started(folder):
    skip_where_accelerate_miscounts()
    accelerator = accelerator_of(use_stateful_dataloader=True)
    loader = prepare(accelerator, loader_of(Photos(16, folder), shuffle=True), **optimizing(folder))
    assert of_all_ranks(flat(batch["ids"].tolist() for batch in loader)) == list(range(16))
    assert_optimized(loader.stats)


def assert_resumes(folder, make_source, skips, at, **configuration):
    def start():
        accelerator = accelerator_of(**configuration)
        return Run(accelerator, make_source(), True, dropout=0.0, transform=jitter)

    def save():
        if len(whole.seen.losses) in at:
            whole.accelerator.save_state(folder / str(len(whole.seen.losses)))
            whole.accelerator.wait_for_everyone()

    whole, rests = start(), []
    whole.epoch(after_step=save).epoch(after_step=save)
    for step in at:
        rest = start()
        rest.accelerator.load_state(folder / str(step))
        rest.loader.set_epoch(step // STEPS)
        rest.epoch(skip_first_batches(rest.loader, step % STEPS) if skips else None)
        rests.append(rest.seen.losses)
    assert rests == [whole.seen.losses[step : (step // STEPS + 1) * STEPS] for step in at]


def case_skip_first_batches_resumes(folder):
    assert_resumes(folder, shuffled, skips=True, at=(3, 14), use_seedable_sampler=True)


def case_skip_first_batches_resumes_a_dispatched_stream(folder):
    assert_resumes(folder, lambda: loader_of(Stream(LENGTH)), skips=True, at=(13,))


def case_load_state_resumes_a_stateful_loader(folder):
    skip_where_accelerate_miscounts()
    for workers in (0, 1):
        assert_resumes(
            folder / str(workers),
            lambda workers=workers: loader_of(Samples(LENGTH), num_workers=workers),
            skips=False,
            at=(3, 10, 19),
            use_stateful_dataloader=True,
        )


def case_a_stateful_loaders_state_is_the_same_as_without_prefetching(folder):
    def states(prefetched, source, **configuration):
        accelerator = accelerator_of(use_stateful_dataloader=True, **configuration)
        torch.manual_seed(0)
        loader = accelerator.prepare(source)
        if prefetched:
            prepare(accelerator, loader, background=True)
        return [repr(loader.state_dict()) for _ in loader]

    for dataset in (Samples(12), Stream(12)):
        source = loader_of(dataset, num_workers=0)
        assert states(True, source) == states(False, source)


def case_an_unprepared_loader_is_sharded_and_keeps_fields_on_the_cpu(folder):
    accelerator = accelerator_of()
    batches = list(prepare(accelerator, loader_of(Samples(16)), keep_on_cpu="ids"))
    assert of_all_ranks(flat(batch["ids"].tolist() for batch in batches)) == list(range(16))
    assert {(batch["ids"].device.type, batch["labels"].device.type) for batch in batches} == {
        ("cpu", DEVICE)
    }


def case_a_loader_prepared_for_each_epoch_draws_new_numbers(folder):
    def noise_of_two_epochs(wrap):
        torch.manual_seed(0)
        accelerator, samples = accelerator_of(), Samples(LENGTH)
        loaders = (wrap(accelerator, loader_of(samples), lambda _: torch.rand(1)) for _ in "ab")
        return [[noise.item() for noise in loader] for loader in loaders]

    for wrap in (
        lambda accelerator, loader, noise: prepare(accelerator, loader, transform=noise),
        lambda accelerator, loader, noise: optimize(accelerator.prepare(loader), transform=noise),
    ):
        first, second = noise_of_two_epochs(wrap)
        assert not set(first) & set(second) and noise_of_two_epochs(wrap) == [first, second]


def case_misuse_is_refused(folder):
    accelerator = accelerator_of()
    for source in (shuffled(), loader_of(Stream(4))):
        with pytest.raises(TypeError, match=r"prefetch\.integrations\.accelerate\.prepare"):
            PrefetchLoader(accelerator.prepare(source))
        loader = prepare(accelerator, source, **STATISTICS)
        for skip in (accelerate.skip_first_batches, accelerator.skip_first_batches):
            with pytest.raises(TypeError, match=r"integrations\.accelerate\.skip_first_batches"):
                skip(loader, 1)
        with pytest.raises(ValueError, match="prefetches already"):
            prepare(accelerator, loader)
    with pytest.raises(TypeError, match="Pass the DataLoader itself"):
        prepare(accelerator, PrefetchLoader(shuffled()))
    with pytest.raises(TypeError, match="shard the source yourself"):
        prepare(accelerator, (batch for batch in ()))
