import io

import pytest
import torch

from prefetch import PrefetchLoader, to_cpu, to_device
from prefetch.transfer.copy_plan import PACK_BYTES
from tests.support import assert_same


def detection_batch(size=33):
    return [
        {
            "boxes": torch.rand(1 + i % 5, 4),
            "labels": torch.arange(1 + i % 5),
            "id": torch.tensor(i),
        }
        for i in range(size)
    ]


def test_a_hundred_tensors_take_one_copy_for_each_dtype_in_both_directions(sim):
    batch = detection_batch()
    (moved,) = PrefetchLoader([batch], "sim")
    back = to_cpu(to_device(batch, "sim"))
    assert [copy.direction for copy in sim.copies] == ["h2d"] * 4 + ["d2h"] * 2
    assert all(copy.pinned and copy.non_blocking for copy in sim.copies)
    assert_same(back, batch)
    assert_same(moved, batch, torch.device("sim:0"))


def test_editing_one_tensor_does_not_disturb_autograd_for_another(accelerator):
    batch = [torch.ones(3), torch.ones(3), torch.tensor(2.0), torch.tensor(3.0)]
    vector, other_vector, scalar, other_scalar = to_device(batch, accelerator)
    weight = torch.ones(3, device=accelerator, requires_grad=True)
    loss = (weight * vector * scalar).sum()
    other_vector.mul_(weight)
    other_scalar.add_(1)
    loss.backward()
    assert weight.grad.tolist() == [2, 2, 2] and other_scalar.item() == 4


def test_a_packed_batch_can_be_saved(accelerator):
    batch = detection_batch()
    file = io.BytesIO()
    torch.save(to_device(batch, accelerator), file)
    file.seek(0)
    assert_same(torch.load(file, map_location="cpu"), batch)


def test_keeping_a_small_field_does_not_keep_the_large_ones(accelerator):
    batch = {
        "image": torch.rand(2, 3, 4, 4),
        "depth": torch.rand(100, 1000),
        "score": torch.rand(2),
        "crumbs": [torch.arange(1000) for _ in range(200)],
    }
    (moved,) = PrefetchLoader([batch], accelerator, dtype=torch.float32)
    assert moved["score"].untyped_storage().nbytes() == 8
    assert max(crumb.untyped_storage().nbytes() for crumb in moved["crumbs"]) <= PACK_BYTES
    assert_same(moved, batch, accelerator)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.half, torch.float32, torch.complex128])
def test_tensors_of_another_shape_start_aligned(dtype, accelerator):
    shapes = [(3,), (3, 5, 2), (), (1, 7), (2, 1, 1)]
    batch = [torch.randint(99, shape).to(dtype) for shape in shapes]
    moved = to_device(batch, accelerator)
    assert [tensor.storage_offset() * dtype.itemsize % 16 for tensor in moved] == [0] * 5
    assert_same(to_cpu(moved), batch)
