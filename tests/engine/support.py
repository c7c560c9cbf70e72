import random

import numpy as np
import torch

from prefetch import PrefetchLoader


def assert_as_plain(program, device="cpu", wrap=PrefetchLoader, **options):
    """`program(wrapper)` has one result with and without the wrap, which is returned."""
    runs = []
    for wrapper in (lambda source: source, lambda source: wrap(source, device, **options)):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        runs.append(program(wrapper))
    assert runs[0] and runs[1] == runs[0]
    return runs[0]
