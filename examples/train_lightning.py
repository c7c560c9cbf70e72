"""Train with Lightning's Trainer. One callback prefetches and normalizes every batch."""

import argparse

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from prefetch.integrations.lightning import PrefetchCallback


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 16, 4, stride=4), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 8 * 8, 3)
        )

    def training_step(self, batch):
        images, labels = batch  # on the device, and normalized
        loss = nn.functional.cross_entropy(self.layers(images), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def tinted_noise(count=2048):
    """uint8 images whose label is their brightest channel."""
    labels = torch.randint(3, (count,))
    images = torch.randint(224, (count, 3, 32, 32), dtype=torch.uint8)
    images[torch.arange(count), labels] += 32
    return TensorDataset(images, labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=64)
    steps = parser.parse_args().steps

    lightning.seed_everything(0)
    loader = DataLoader(tinted_noise(), batch_size=32, shuffle=True, num_workers=2)
    trainer = lightning.Trainer(
        callbacks=[PrefetchCallback(mean=0.5, std=0.25)],
        max_steps=steps,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(Classifier(), loader)
    if trainer.is_global_zero:
        print(trainer.train_dataloader.stats)


if __name__ == "__main__":
    main()
