import numpy as np
import pytest
import torch

from prefetch import PrefetchLoader, to_cpu, to_device
from prefetch.batch.leaves import dense_parts
from tests.support import assert_same, made_by


@pytest.mark.parametrize("size", [4, 200])
def test_any_strides(size, move, device):
    square = torch.arange(size * size, dtype=torch.float32).view(size, size)
    batch = [
        square[:1].expand(size, size),
        square.t(),
        square[1::2, ::3],
        square[1:],
        square.view(1, 2, size // 2, size).contiguous(memory_format=torch.channels_last),
        torch.empty(0, 4),
        torch.tensor(7),
    ]
    moved = move(batch)
    assert_same(moved, batch, device)
    assert moved[4].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("size", [3, 20_000])
def test_any_dtype(size, move, device):
    dtypes = [torch.bool, torch.int8, torch.uint16, torch.half, torch.bfloat16, torch.complex128]
    batch = [(torch.arange(size) % 7).to(dtype) for dtype in dtypes for _ in range(2)]
    complex_values = torch.arange(size) * 1j
    batch += [complex_values.conj(), complex_values.conj().imag]
    assert_same(move(batch), batch, device)


def test_a_tensor_on_the_device_stays(device):
    tensor = torch.arange(5).to(device)
    assert to_device([tensor], device)[0] is tensor
    assert next(iter(PrefetchLoader([[tensor]], device)))[0] is tensor


def test_gradients_flow_back_to_the_source(move):
    source = torch.ones(3, requires_grad=True)
    (move([source])[0] * 2).sum().backward()
    assert source.grad.tolist() == [2, 2, 2]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.real_gpu("sparse kernels")
def test_sparse_and_jagged_under_a_slow_consumer(device, delay):
    def batch(number):
        dense = torch.eye(3) * number
        rows = [torch.full((length, 2), float(number)) for length in (1, 3)]
        jagged = torch.nested.nested_tensor(rows, layout=torch.jagged)
        return [dense, dense.to_sparse(), dense.to_sparse_csr(), jagged]

    seen = []
    for moved in PrefetchLoader(made_by(lambda index: batch(index + 1), 8), device):
        assert [t.layout for t in moved] == [t.layout for t in batch(1)]
        assert {t.device for t in moved} == {device}
        delay(2)
        seen.append([t.to_dense().sum() for t in moved[:3]] + [moved[3].values().sum()])
    assert [[s.item() for s in sums] for sums in seen] == [
        [3 * n] * 3 + [8 * n] for n in range(1, 9)
    ]
    assert [t.layout for t in to_cpu(moved)] == [t.layout for t in batch(1)]


def test_numeric_arrays_become_tensors(move, device):
    read_only = np.arange(4.0)
    read_only.flags.writeable = False
    arrays = [
        np.arange(6)[::-1],
        np.arange(16).reshape(1, 4, 4)[::-1],
        np.arange(6, dtype=">i4"),
        np.arange(6, dtype=np.ulonglong),
        np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        np.broadcast_to(np.arange(3), (2, 3)),
        np.array([(1, 2.5), (3, 4.5)], dtype=[("a", "u1"), ("b", "f4")])["b"],
        np.array(True),
        np.empty((0, 3), np.float32),
        read_only,
    ]
    for tensor, array in zip(move(arrays), arrays, strict=True):
        assert tensor.device == device and tensor.shape == array.shape
        assert tensor.cpu().tolist() == array.tolist()
        assert str(tensor.dtype) == f"torch.{array.dtype.name}"


def test_other_arrays_pass(move, caplog):
    arrays = [np.array(["a", "b"]), np.array([b"a"]), np.array([{}, None]), np.float32(2)]
    for moved, array in zip(move(arrays), arrays, strict=True):
        assert type(moved) is type(array) and np.array_equal(moved, array)
    assert not caplog.messages
    masked = np.ma.masked_array([1, 2], mask=[True, False])
    assert move([masked])[0] is masked


def test_no_move_to_the_cpu_is_non_blocking(device):
    moves = []

    class Recording(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func.__name__ == "to":
                moves.append((args[1:], kwargs or {}))
            return super().__torch_function__(func, types, args, kwargs)

        def to(self, *args, **kwargs):
            return super().to(*args, **kwargs)

    tensor = torch.arange(10).to(device).as_subclass(Recording)
    (moved,) = PrefetchLoader([tensor], "cpu")
    assert moved.is_cpu and moved.tolist() == list(range(10))
    assert moves == ([] if device.type == "cpu" else [((torch.device("cpu"),), {})])


@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an MPS device")
def test_values_arrive_intact_on_mps():
    batches = PrefetchLoader((torch.arange(10) for _ in range(1000)), "mps")
    assert all(batch.tolist() == list(range(10)) for batch in batches)


def test_a_wrapper_subclass_may_list_parts_that_are_not_tensors():
    class Sharded(torch.Tensor):
        def __tensor_flatten__(self):
            return ["local", "mesh"], None

    tensor = torch.zeros(1).as_subclass(Sharded)
    tensor.local, tensor.mesh = torch.ones(2), object()
    assert [part.tolist() for part in dense_parts(tensor)] == [[1, 1]]
