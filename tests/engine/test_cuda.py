"""What only real CUDA can show."""

import random

import pytest
import torch

from prefetch import PrefetchLoader
from tests.support import filled, labels_of, numbered_loader

pytestmark = pytest.mark.gpu


def test_steady_state_has_no_synchronizing_call():
    loader = PrefetchLoader(numbered_loader(120, num_workers=2), "cuda", mean=0.5, std=0.5)
    batches = iter(loader)
    for _ in range(10):
        next(batches)
    torch.cuda.set_sync_debug_mode("error")
    try:
        totals = [next(batches)[1].sum() for _ in range(20)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [total.item() for total in totals] == [16 * n + 6 for n in range(10, 30)]


@pytest.mark.real_gpu("CUDA graphs")
@pytest.mark.parametrize("shared_buffers", [False, True])
def test_a_graph_can_be_captured_in_the_loop_while_batches_grow(shared_buffers):
    sizes = [list(range(size)) for size in range(1, 200, 4)]
    source = numbered_loader(200, 1, batch_sampler=sizes, num_workers=2)
    for images, _ in PrefetchLoader(source, "cuda", shared_buffers=shared_buffers):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            doubled = images.float() * 2
        graph.replay()
        assert torch.equal(doubled, images.float() * 2)


@pytest.mark.real_gpu("CUDA graphs")
def test_a_transform_that_replays_a_graph():
    given, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = given + 1

    def replay(batch):
        given.copy_(batch)
        graph.replay()
        return output

    source = [torch.full((1,), float(number)) for number in range(5)]
    batches = PrefetchLoader(source, "cuda", transform=replay)
    assert [batch.item() for batch in batches] == [1, 2, 3, 4, 5]


@pytest.mark.real_gpu("Inductor and CUDA graphs")
def test_a_compiled_model_with_cuda_graphs_matches_eager():
    def loss(images):
        return images.square().mean()

    compiled = torch.compile(loss, mode="reduce-overhead")
    for images, _ in PrefetchLoader(numbered_loader(40, num_workers=2), "cuda", mean=0.5, std=0.5):
        torch.testing.assert_close(compiled(images).clone(), loss(images))


@pytest.mark.skipif(
    not hasattr(torch.cuda, "host_memory_stats"), reason="this torch does not count pinned memory"
)
def test_pinned_memory_levels_off():
    def held():
        return torch.cuda.host_memory_stats()["allocated_bytes.current"]

    data = filled(1, (65 << 20,))
    sizes = random.Random(0).choices(range(1 << 20, 65 << 20), k=60)
    before = held()
    for _ in PrefetchLoader((data[:size] for size in sizes), "cuda", background=True):
        pass
    assert held() >= max(sizes)
    assert held() - before <= 4 * 2 * (128 << 20)  # torch keeps the outgrown blocks


def test_a_failed_page_lock_does_not_poison_later_kernels(monkeypatch):
    monkeypatch.setattr("prefetch.transport.buffers._PORTABLE", 1 << 20)  # an invalid flag
    loader = PrefetchLoader(numbered_loader(num_workers=2), "cuda")
    assert labels_of((images + 0, labels) for images, labels in loader) == labels_of(
        numbered_loader()
    )
    assert "staged" in loader.stats.paths["shared_buffers"]
