"""What two real ranks must do. The first case starts the process group."""

import os
import time
import warnings
from itertools import islice

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils.data import DistributedSampler

from prefetch import PrefetchLoader, get_device
from prefetch.distributed import all_gather_object, broadcast_object, parallelize
from tests.training import (
    DEVICE,
    RANK,
    STATISTICS,
    Samples,
    Stream,
    flat,
    images_of,
    jitter,
    loader_of,
    network,
    of_all_ranks,
)


def sharded(**options):
    samples = Samples(16)
    return loader_of(samples, sampler=DistributedSampler(samples), **options)


def train(loader, prefetched):
    torch.manual_seed(0)
    model = parallelize(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(2):
        (loader if prefetched else loader.sampler).set_epoch(epoch)
        for batch in loader:
            batch = {name: value.to(get_device()) for name, value in batch.items()}
            optimizer.zero_grad()
            logits = model(images_of(batch, prefetched))
            nn.functional.cross_entropy(logits, batch["labels"]).backward()
            optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).tolist()


def contents(batches):
    return [(batch["ids"].tolist(), batch["pixel_values"].sum().item()) for batch in batches]


def two_epochs(loader, first=0):
    for epoch in range(first, 2):
        loader.set_epoch(epoch)
        yield from loader


def augmented():
    torch.manual_seed(0)  # or each new loader draws anew
    return PrefetchLoader(sharded(), transform=jitter, **STATISTICS)


def case_parallelize_starts_the_group_and_passes_options_on(folder):
    was_started = dist.is_initialized()
    model = parallelize(network(), find_unused_parameters=True)
    assert not was_started
    assert dist.get_backend() == {"cpu": "gloo", "cuda": "nccl"}[DEVICE]
    assert isinstance(model, nn.parallel.DistributedDataParallel)
    assert model.find_unused_parameters
    own = torch.device("cpu" if DEVICE == "cpu" else f"cuda:{os.environ['LOCAL_RANK']}")
    assert {parameter.device for parameter in model.parameters()} == {own}


def case_parallelize_refuses_several_devices_for_one_rank(folder):
    with pytest.raises(ValueError, match="each process has one device"):
        parallelize(network(), ["cpu", "cpu"])


def case_shards_are_disjoint_and_change_with_the_epoch(folder):
    ids = flat(ids for ids, _ in contents(two_epochs(PrefetchLoader(sharded()))))
    first, second = of_all_ranks(ids[:8]), of_all_ranks(ids[8:])
    assert first == second == list(range(16))
    assert ids[:8] != ids[8:]


def case_weights_equal_the_unwrapped_runs(folder):
    expected = train(sharded(), prefetched=False)
    weights = all_gather_object(train(PrefetchLoader(sharded(), **STATISTICS), prefetched=True))
    assert weights == [expected, expected]


def case_ranks_draw_different_augmentations(folder):
    torch.manual_seed(0)
    draws = list(PrefetchLoader([torch.zeros(4)], transform=torch.rand_like))
    first, second = all_gather_object(draws[0].tolist())
    assert first != second


def case_a_merged_state_resumes_each_rank(folder):
    expected, runs = contents(two_epochs(augmented())), []
    for count in (1, 4, 6):
        loader, resumed = augmented(), augmented()
        before = contents(islice(two_epochs(loader), count))
        first, second = all_gather_object(loader.state_dict())
        resumed.load_state_dict(first | second)
        runs.append(before + contents(two_epochs(resumed, first=(count - 1) // 4)))
    assert runs == [expected] * 3


def case_another_ranks_state_is_refused(folder):
    states = all_gather_object(augmented().state_dict())
    with pytest.raises(ValueError, match=f"not rank_{RANK}"):
        augmented().load_state_dict(states[1 - RANK])


def case_distributed_checkpoint_keeps_the_ranks_apart(folder):
    expected = contents(augmented())
    loader, resumed = augmented(), augmented()
    before = contents(islice(loader, 1 + RANK))
    dcp.save({"loader": loader}, checkpoint_id=folder)
    dcp.load({"loader": resumed}, checkpoint_id=folder)
    assert before + contents(resumed) == expected


def warnings_of(source):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader = PrefetchLoader(source)
        for _ in range(2):
            list(loader)
    return [warning for warning in caught if "not sharded" in str(warning.message)]


def case_an_unsharded_loader_gets_one_warning(folder):
    for shuffle in (False, True):
        (warning,) = warnings_of(loader_of(Samples(4), shuffle=shuffle, num_workers=0))
        assert "DistributedSampler" in str(warning.message)
        assert warning.filename == __file__


def case_sources_that_may_be_sharded_get_no_warning(folder):
    assert not warnings_of(sharded(num_workers=0))
    assert not warnings_of(loader_of(Stream(4), num_workers=0))
    assert not warnings_of(loader_of(Samples(4), sampler=[RANK], num_workers=0))
    assert not warnings_of(torch.zeros(2) for _ in range(2))


def case_gathered_statistics_name_the_straggler(folder):
    def batches():
        for _ in range(6):
            time.sleep(0.08 * RANK)
            yield torch.ones(1)

    loader = PrefetchLoader(batches())
    all_gather_object(None)  # so that the ranks start together
    for batch in loader:
        dist.all_reduce(batch)  # which makes the fast rank's loop as long as the slow one's
        batch.item()
    ranks = loader.stats.gather()
    assert [figures.batches for figures in ranks.ranks] == [6, 6]
    assert ranks.straggler == 1
    assert "straggler: rank 1" in str(ranks)


def payload(rank):
    values = torch.full((2 + rank,), rank, dtype=torch.int32, device=get_device())
    # torch.save alone would refuse the second view.
    return {
        "rank": {rank},
        "values": values,
        "bytes": values.view(torch.uint8),
        "host": torch.eye(2),
    }


def assert_is_payload(got, rank):
    expected = payload(rank)
    assert got.pop("rank") == expected.pop("rank")
    torch.testing.assert_close(got, expected)  # devices too


def case_all_gather_object_returns_every_ranks_value(folder):
    first, second = all_gather_object(payload(RANK))
    assert_is_payload(first, 0)
    assert_is_payload(second, 1)


def case_broadcast_object_sends_only_the_sources_value(folder):
    unpicklable = (item for item in ())
    got = [broadcast_object(payload(src) if src == RANK else unpicklable, src) for src in (0, 1)]
    assert broadcast_object(None if RANK == 0 else 5) is None
    assert_is_payload(got[0], 0)
    assert_is_payload(got[1], 1)


def case_no_context_was_opened_on_another_ranks_gpu(folder):
    gpus = range(torch.cuda.device_count())
    opened = [index for index in gpus if torch._C._cuda_hasPrimaryContext(index)]
    assert opened == ([RANK] if DEVICE == "cuda" else [])
