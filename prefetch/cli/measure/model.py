"""The training step that the batches feed."""

import contextlib
import difflib
import itertools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from prefetch.cli.errors import BadInput


def check_model(name: str) -> None:
    from torchvision import models

    known = models.list_models(module=models)
    if name not in known:
        close = difflib.get_close_matches(name, known) or ["resnet50"]
        raise BadInput(f"--model {name} is not a torchvision classifier. Try {', '.join(close)}.")


def training_step(
    name: str, device: torch.device, dtype: torch.dtype, layout: torch.memory_format, size: int
) -> Callable[[list[Tensor]], None]:
    """Forward, backward and SGD. Single images, as a detector gets them, are scaled to `size`."""
    from torchvision import models

    one_output = {"aux_logits": False, "init_weights": False}
    model = models.get_model(name, **(one_output if name in ("googlenet", "inception_v3") else {}))
    model.to(memory_format=layout).to(device)
    # The weights stay as they are, so that the last row's arithmetic costs what the first's did.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

    def step(images: list[Tensor]) -> None:
        if images[0].dim() == 3:
            images = [functional.interpolate(image[None], (size, size)) for image in images]
        is_mixed = dtype != torch.float32
        with torch.autocast(device.type, dtype) if is_mixed else contextlib.nullcontext():
            # Views of one size share a forward pass, as in multi-crop training.
            sizes = itertools.groupby(images, key=lambda image: image.shape[1:])
            scores = _joined([model(_joined(list(views))) for _, views in sizes])
        # Cross-entropy for class 0, which suits any loader whatever its labels are.
        scores.float().log_softmax(1)[:, 0].mean().neg().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _joined(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
