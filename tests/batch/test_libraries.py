"""The batch classes of other libraries, of which the package knows none by name."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torchvision import tv_tensors

from prefetch import PrefetchLoader, to_cpu, to_cpu_async, to_numpy
from tests.support import assert_same, filled

HALF = {"mean": 0.5, "std": 0.5}


def encoding(number):
    transformers = pytest.importorskip("transformers")
    return transformers.BatchEncoding({"input_ids": filled(number, (2, 3)), "text": ["a", "b"]})


def feature(number):
    transformers = pytest.importorskip("transformers")
    return transformers.BatchFeature({"pixel_values": filled(number), "size": np.array([1, 2])})


def tensordict(number):
    cls = pytest.importorskip("tensordict").TensorDict
    inner = cls({"id": filled(number, (4, 2))}, batch_size=[4], device="cpu")
    return cls({"image": filled(number), "inner": inner}, batch_size=[4], device="cpu").lock_()


def graphs(number):
    data = pytest.importorskip("torch_geometric.data")
    edges = torch.tensor([[0, 1], [1, 2]])
    return data.Batch.from_data_list([data.Data(x=filled(number, (3, 2)), edge_index=edges)] * 2)


def hetero(number):
    data = pytest.importorskip("torch_geometric.data")
    graph = data.HeteroData()
    graph["paper"].x, graph["author"].x = filled(number, (3, 2)), filled(1, (2, 2))
    graph["author", "writes", "paper"].edge_index = torch.tensor([[0, 1], [1, 2]])
    return data.Batch.from_data_list([graph, graph])


def packed(number):
    rows = [torch.full((length, 4), float(number)) for length in (2, 5, 3)]
    return namedtuple("Sample", "sequence")(pack_sequence(rows, enforce_sorted=False))


def boxes(number):
    values = filled(number, (2, 4), torch.float32)
    return tv_tensors.BoundingBoxes(values, format="XYWH", canvas_size=(8, 9))


KINDS = [
    (encoding, lambda batch: batch["input_ids"]),
    (feature, lambda batch: batch.pixel_values),
    (tensordict, lambda batch: batch["inner", "id"]),
    (graphs, lambda batch: batch.x),
    (hetero, lambda batch: batch["paper"].x),
    (packed, lambda batch: batch.sequence.data),
    (boxes, lambda batch: batch),
]


@pytest.mark.parametrize(("make", "read"), KINDS, ids=[make.__name__ for make, _ in KINDS])
def test_there_and_back_under_a_slow_consumer(make, read, device, delay, caplog):
    sources = [make(number) for number in range(12)]
    peaks = []
    for batch, source in zip(PrefetchLoader(sources, device), sources, strict=True):
        assert type(batch) is type(source) and read(batch).device == device
        assert read(source).is_cpu
        delay(2)
        peaks.append(read(batch).max())
    assert [peak.item() for peak in peaks] == list(range(12))
    for back in (to_cpu(batch), to_cpu_async(batch).result()):
        assert type(back) is type(source)
        assert_same(read(back), read(source))
    assert not [record for record in caplog.records if record.name == "prefetch"]


@pytest.mark.parametrize("make", [encoding, feature, tensordict, graphs, hetero, packed, boxes])
def test_their_copies_are_pinned_and_never_block(make, sim):
    list(PrefetchLoader([make(1)], "sim"))
    assert sim.copies and all(copy.pinned and copy.non_blocking for copy in sim.copies)
    # A TensorDict waits of its own accord on any device but CUDA.
    assert set(sim.syncs) <= {"Event.synchronize"} or make is tensordict


def test_encoding_fields(move, device):
    batch = encoding(1)
    batch["labels"] = batch["input_ids"]  # one tensor in two fields
    moved = move(batch, keep_on_cpu="labels")
    assert moved["labels"].is_cpu and moved["input_ids"].device == device
    assert moved["text"] == ["a", "b"]
    assert isinstance(to_numpy(moved)["input_ids"], np.ndarray)


@pytest.mark.parametrize(("make", "name"), [(feature, "pixel_values"), (tensordict, "image")])
def test_their_images_are_found_and_normalized(make, name, device):
    source = make(255)
    (batch,) = PrefetchLoader([source], device, **HALF)
    assert_same(batch[name], filled(1, dtype=torch.float32), device)
    assert_same(source[name], filled(255))


def test_tensordict_reports_its_size_and_device(move, device):
    source = tensordict(3)
    moved = move(source)
    assert moved.batch_size == moved["inner"].batch_size == (4,)
    assert moved.device == moved["inner"].device == moved["inner", "id"].device == device
    assert source.device == torch.device("cpu")
    assert to_numpy(moved)["inner"]["id"].tolist() == [[3, 3]] * 4


def test_graphs_split_again(move, device):
    moved = move(graphs(5), keep_on_cpu="ptr")
    assert moved.ptr.is_cpu and moved.num_graphs == 2 and moved.num_nodes == 6
    assert_same(moved.edge_index, graphs(5).edge_index, device)
    assert moved.to_data_list()[1].edge_index.cpu().tolist() == [[0, 1], [1, 2]]
    moved = move(hetero(5), keep_on_cpu="author.x")
    assert moved["author"].x.is_cpu and moved["paper"].x.device == device
    assert moved.to_data_list()[1]["writes"].edge_index.cpu().tolist() == [[0, 1], [1, 2]]


def test_a_misspelt_field_of_a_graph_lists_the_real_ones(move):
    with pytest.raises(ValueError, match=r"Its fields are: .*edge_index"):
        move(graphs(1), keep_on_cpu="edges")


@pytest.mark.real_gpu("fused RNN kernels")
def test_packed_sequence_feeds_an_lstm(move, device):
    source, lstm = packed(2), torch.nn.LSTM(4, 3)
    expected = lstm(source.sequence)[1][0]
    moved = move(source).sequence
    assert moved.batch_sizes.is_cpu and moved.sorted_indices.device == device
    got = lstm.to(device)(moved)[1][0]
    torch.testing.assert_close(got.cpu(), expected, atol=2e-3, rtol=0)  # cuDNN may use TF32


def test_only_the_image_is_normalized_and_metadata_survives(device):
    source = {
        "image": tv_tensors.Image(filled(255)),
        "mask": tv_tensors.Mask(filled(2)),
        "boxes": [boxes(3), boxes(4)],
    }
    (batch,) = PrefetchLoader([source], device, **HALF)
    normalized = tv_tensors.Image(filled(1, dtype=torch.float32))
    assert_same(batch, source | {"image": normalized}, device)
    assert {(b.format.name, b.canvas_size) for b in batch["boxes"]} == {("XYWH", (8, 9))}


def test_meta_tensor(device):
    monai = pytest.importorskip("monai.data")
    source = monai.MetaTensor(filled(255), affine=torch.eye(4) * 2, meta={"name": "scan"})
    (batch,) = PrefetchLoader([{"image": source}], device, **HALF)
    image = batch["image"]
    assert type(image) is monai.MetaTensor and image.meta["name"] == "scan"
    assert image.affine[0, 0] == 2 and image.meta is not source.meta
    assert_same(image.as_tensor(), filled(1, dtype=torch.float32), device)
