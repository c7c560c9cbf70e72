"""Random programs of tensor operations, for comparing a lazy tensor with a real one."""

import random

import torch
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import functional as v2

FLOATS = (torch.float32, torch.float32, torch.float16, torch.bfloat16, torch.float64)


def random_tensor_chain(image, seed):
    """Apply up to eight operations to a float image of shape (..., C, H, W).

    Returns every tensor on the way, as a later edit in place must show in its earlier views. The
    last one is the result. The program depends only on `seed` and on the image's shape.
    """
    draw, tensors = random.Random(seed), [image]
    for _ in range(draw.randint(1, 8)):
        source = tensors[-1] if draw.random() < 0.8 else draw.choice(tensors)
        tensors.append(draw.choice(_OPERATIONS)(source, draw))
    return tensors


def _constant(x, draw):
    number = draw.choice([2, -1, 0.5, 255, draw.uniform(0.1, 3)])
    per_channel = [draw.uniform(0.1, 3) for _ in range(x.shape[-3])]
    dtype = draw.choice([x.dtype, torch.float32])
    tensors = torch.tensor(number), torch.tensor(per_channel, dtype=dtype).view(-1, 1, 1)
    return draw.choice([number, number, *tensors])


def _arithmetic(x, draw):
    name = draw.choice(["add", "sub", "mul", "truediv"])
    constant, form = _constant(x, draw), draw.choice(["__{}__", "__i{}__", "reflected"])
    if form == "reflected" and name != "truediv" and isinstance(constant, torch.Tensor):
        return getattr(torch, name)(constant, x)
    if form == "reflected":
        form = "__{}__" if name == "truediv" else "__r{}__"
    return getattr(x, form.format(name))(constant)


def _clamp(x, draw):
    low = draw.choice([0, -0.0, -1, 0.25])
    return draw.choice([lambda: x.clamp(low, 1), lambda: x.clamp_(min=low), lambda: -x, x.abs])()


def _normalize(x, draw):
    mean, std = ([draw.uniform(0.1, 1) for _ in range(x.shape[-3])] for _ in range(2))
    return draw.choice([v1, v2]).normalize(x, mean, std, inplace=draw.random() < 0.3)


def _part(size, draw):
    start = draw.randrange(size)
    return draw.choice([slice(None), slice(start, None), slice(0, start + 1, draw.randint(1, 2))])


def _slice(x, draw):
    return x[(..., *(_part(size, draw) for size in x.shape[-3:]))]


def _erase(x, draw):
    x[..., _part(x.shape[-2], draw), _part(x.shape[-1], draw)] = _constant(x, draw)
    return x


def _dimensions(x, draw):
    if x.ndim == 3:
        return draw.choice(
            [lambda: x.unsqueeze(0), lambda: x[None], lambda: torch.stack([x, -x])]
        )()
    return draw.choice([lambda: x[-1], lambda: x.squeeze(0), lambda: torch.cat([x, x * 2])])()


def _copy(x, draw):
    as_contiguous = {"memory_format": torch.contiguous_format}
    return draw.choice([x.clone, x.contiguous, x.float, lambda: x.to(**as_contiguous)])()


def _with_values(x, draw):
    return draw.choice([x.tanh, x.detach, lambda: x - x.mean(), lambda: x.transpose(-1, -2)])()


_OPERATIONS = (
    *[_arithmetic] * 4,
    *[_slice, _dimensions] * 2,
    *(_clamp, _normalize, _erase, _copy, _with_values),
    lambda x, draw: x.to(draw.choice(FLOATS)),
    lambda x, draw: x.flip(draw.sample(range(-x.ndim, 0), draw.randint(1, 2))),
)
