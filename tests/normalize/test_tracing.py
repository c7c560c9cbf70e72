"""A model that holds a `Normalize` can be exported and compiled."""

import itertools

import pytest
import torch

from prefetch import Normalize
from tests.normalize.reference import MEAN, STD, assert_matches, by_torchvision, expected, images


class Model(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.normalize = Normalize(MEAN, STD, **options)

    def forward(self, x):
        return self.normalize(x)


def exported(model, x):
    return torch.export.export(model, (x,)).module()


def compiled(model, x):
    torch.compiler.reset()
    return torch.compile(model, backend="eager", fullgraph=True)


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("trace", [exported, compiled])
@pytest.mark.parametrize("has_run", [False, True])
def test_the_graph_normalizes_and_the_model_still_runs(trace, has_run, kind):
    model = Model(channels_last=has_run)
    x = images(2, 3, 4, 5).to(kind)
    x = x if has_run else x / 255
    if has_run:
        model(x)
    for result in (trace(model, torch.zeros_like(x))(x), model(x)):
        assert_matches(result, expected(x))
        assert result.is_contiguous() != has_run
        assert not has_run or torch.equal(result.cpu(), by_torchvision(x))


@pytest.mark.parametrize("dynamic", [None, True])
def test_each_normalize_in_a_graph_has_its_own_table(dynamic):
    torch.compiler.reset()
    both = torch.compile(
        lambda x, one, other: (one(x), other(x)), backend="eager", fullgraph=True, dynamic=dynamic
    )
    x, options = images(2, 3, 16, 16), [(0.4, 0.3), (0.45, 0.2), (MEAN, STD), (0.1, 0.7)]
    for pair in itertools.pairwise(options):
        results = both(x, *(Normalize(*each) for each in pair))
        for result, each in zip(results, pair, strict=True):
            assert torch.equal(result, by_torchvision(x, *each))
