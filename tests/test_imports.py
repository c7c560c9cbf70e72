"""What importing the package, and then using it, brings into a process."""

import ast
from pathlib import Path

import pytest

import prefetch
from tests.support import run_python


def test_names_load_at_their_first_use_with_no_heavy_library_and_draw_no_random_number():
    code = """
import pickle, random, sys
import prefetch
assert not {"torch", "numpy"} & set(sys.modules)
assert set(dir(prefetch)) >= set(prefetch.__all__)

import numpy, torch
def states():
    return random.getstate(), pickle.dumps(numpy.random.get_state()), torch.get_rng_state().tolist()

before = states()
assert prefetch.PrefetchLoader and not torch.cuda.is_initialized()
loader = pickle.loads(pickle.dumps(prefetch.PrefetchLoader([torch.ones(1)], "cpu")))
assert len(list(loader)) == 1 and str(loader.stats)
print([name for name in sys.modules if name.startswith(("prefetch.vision", "prefetch.integr"))])
import prefetch.integrations
heavy = "torchvision", "triton", "rich", "lightning", "accelerate", "transformers"
print([name for name in heavy if name in sys.modules])
from prefetch import *
assert prefetch.distributed.scatter and prefetch.augment.RandomCrop
assert states() == before
"""
    assert run_python(code) == "[]\n[]\n"


def test_editors_see_the_names_that_programs_get():
    tree = ast.parse(Path(prefetch.__file__).read_text())
    (block,) = (node.body for node in tree.body if isinstance(node, ast.If))
    seen = {alias.name: node.module for node in block for alias in node.names}
    assert seen.keys() == {*prefetch.__all__, "augment", "distributed"}
    for name, module in seen.items():
        assert getattr(prefetch, name) is getattr(__import__(module, fromlist=[name]), name)
    with pytest.raises(AttributeError, match="no attribute 'optimise'"):
        prefetch.optimise  # noqa: B018
