"""Inputs, and the float64 result that every path must agree with."""

import torch

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
FULL_SCALE = {torch.uint8: 255, torch.uint16: 65535}


def images(*shape, dtype=torch.uint8, channels_last=False):
    generator = torch.Generator().manual_seed(0)
    if dtype.is_floating_point:
        x = torch.rand(shape, generator=generator).to(dtype)
    else:
        x = torch.randint(FULL_SCALE.get(dtype, 100) + 1, shape, generator=generator).to(dtype)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x


def statistics(channels):
    """A mean and a std that differ in every channel."""
    mean, std = torch.linspace(0.2, 0.7, channels), torch.linspace(0.4, 0.2, channels)
    return mean.tolist(), std.tolist()


def expected(x, mean=MEAN, std=STD, *, max_value=None, channel_dim=-3):
    mean, std = (torch.tensor(each, dtype=torch.float64) for each in (mean, std))
    scaled = x.detach().cpu().double() / (max_value or FULL_SCALE.get(x.dtype, 1))
    if mean.ndim == std.ndim == 0:
        return (scaled - mean) / std
    return ((scaled.movedim(channel_dim, -1) - mean) / std).movedim(-1, channel_dim)


def assert_matches(result, exact, ulps=0.5):
    """Float32 arithmetic, then one rounding to the result's type."""
    slack = 1e-14 if result.dtype == torch.float64 else 1e-6
    rtol = ulps * torch.finfo(result.dtype).eps + slack
    torch.testing.assert_close(result.detach().cpu().double(), exact, rtol=rtol, atol=slack)


def memory_format(channels_last):
    return torch.channels_last if channels_last else torch.contiguous_format


def by_torchvision(x, mean=MEAN, std=STD, *, channel_dim=-3):
    """`ToTensor` and then `Normalize`, for each value of a uint8 tensor of any shape."""
    from torchvision.transforms import functional

    if isinstance(mean, float) and isinstance(std, float):
        pixels, shape = x.cpu().reshape(-1, 1, 1), x.shape
        return functional.normalize(functional.to_tensor(pixels.numpy()), mean, std).view(shape)
    moved = x.cpu().movedim(channel_dim, -1)
    image = functional.to_tensor(moved.reshape(-1, 1, moved.shape[-1]).numpy())
    values = functional.normalize(image, mean, std).permute(1, 2, 0)
    return values.reshape(moved.shape).movedim(-1, channel_dim)
