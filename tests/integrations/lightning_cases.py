"""Lightning's Trainer and Fabric, in however many processes were launched."""

import functools
import io
import logging
import multiprocessing
import random
import runpy
import sys
import warnings
from contextlib import redirect_stdout
from unittest import mock

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.fabric.utilities import registry
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DistributedSampler, SequentialSampler, SubsetRandomSampler

from prefetch import PrefetchLoader
from prefetch.integrations.lightning import PrefetchCallback, setup_dataloader
from tests.integrations.photos import Photos, assert_optimized, optimizing
from tests.training import (
    BATCH,
    DEVICE,
    RANK,
    STATISTICS,
    WORLD,
    Samples,
    Stream,
    flat,
    images_of,
    jitter,
    loader_of,
    network,
    of_all_ranks,
)

STEPS = 4  # an epoch
LENGTH = STEPS * BATCH * WORLD
PLACEMENT = {"accelerator": DEVICE, "devices": WORLD, "strategy": "ddp" if WORLD > 1 else "auto"}

for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
    logging.getLogger(name).setLevel(logging.ERROR)
# Each new Trainer would read the metadata of every installed package again, to look for plug-ins.
registry.entry_points = functools.cache(registry.entry_points)


class Task:
    def __init__(self, prefetched, dropout=0.0, saves_in=None, counts_steps=False):
        super().__init__()
        self.network = network(dropout)
        self.prefetched, self.saves_in, self.counts_steps = prefetched, saves_in, counts_steps
        self.losses, self.ids, self.validation_losses, self.transformed = [], [], [], set()

    def loss(self, batch):
        logits = self.network(images_of(batch, self.prefetched))
        return nn.functional.cross_entropy(logits, batch["labels"])

    def training_step(self, batch):
        loss = self.loss(batch)
        self.losses.append(loss.item())
        self.ids.append(batch["ids"].tolist())
        self.transformed.add(("train", batch.get("by")))
        return loss

    def validation_step(self, batch):
        self.validation_losses.append(self.loss(batch).item())
        self.transformed.add(("validate", batch.get("by")))

    test_step = validation_step

    def predict_step(self, batch):
        return self.loss(batch).item()

    def configure_optimizers(self):
        if self.counts_steps:  # as for OneCycleLR. It makes the loaders before their state is read
            assert self.trainer.estimated_stepping_batches > 0
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)

    def on_train_batch_end(self, *_):
        if self.saves_in:
            self.trainer.save_checkpoint(self.saves_in / f"step{len(self.losses)}")

    def on_train_epoch_end(self):
        if self.saves_in:
            self.trainer.save_checkpoint(self.saves_in / f"epoch{len(self.losses)}")


class Model(Task, lightning.LightningModule):
    pass


class OldNameModel(Task, pytorch_lightning.LightningModule):
    pass


class Unrepeatable(SequentialSampler):
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(LENGTH), LENGTH))


def trainer_of(*callbacks, package=lightning, **options):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    options = {"max_epochs": 2} | dict.fromkeys(quiet, False) | PLACEMENT | options
    return package.Trainer(callbacks=list(callbacks), **options)


def shuffled(length=LENGTH, **options):
    return loader_of(Samples(length), shuffle=True, **options)


def without_workers():
    """For cases about the Trainer's counting, where starting workers would take most time."""
    return shuffled(num_workers=0)


def fit(make_loader, model_options, checkpoint=None, seed=0, transform=None, **options):
    torch.manual_seed(seed)
    model = Model(**model_options)
    callbacks = [PrefetchCallback(transform=transform, **STATISTICS)] if model.prefetched else []
    trainer_of(*callbacks, **options).fit(model, make_loader(), ckpt_path=checkpoint)
    return model


def every_stage(prefetched):
    torch.manual_seed(0)
    model, held_out = Model(prefetched, dropout=0.25), loader_of(Samples(BATCH * WORLD * 2))
    trainer = trainer_of(*[PrefetchCallback(**STATISTICS)] * prefetched)
    trainer.fit(model, shuffled(), held_out)
    loader = trainer.train_dataloader
    trainer.test(model, held_out, verbose=False)
    return model, loader, trainer.predict(model, held_out)


def case_trainer_equals_the_run_without_prefetching(folder):
    plain, _, plain_predictions = every_stage(prefetched=False)
    model, loader, predictions = every_stage(prefetched=True)
    first, second = flat(model.ids[:STEPS]), flat(model.ids[STEPS:])
    assert of_all_ranks(first) == of_all_ranks(second) == list(range(LENGTH))
    assert first != second
    assert (model.ids, model.losses) == (plain.ids, plain.losses)
    assert (model.validation_losses, predictions) == (plain.validation_losses, plain_predictions)
    assert loader.stats.total.batches == 2 * STEPS
    assert loader.stats.paths["reader_thread"] == "on"


def case_trainer_optimizes_and_reports_each_stage(folder):
    def run(*callbacks):
        torch.manual_seed(0)
        model, photos = Model(prefetched=True, dropout=0.25), Photos(LENGTH, folder)
        held_out = loader_of(photos, num_workers=0)
        trainer_of(*callbacks).fit(model, loader_of(photos, shuffle=True), held_out)
        return model

    plain, model = run(), run(callback := PrefetchCallback(**optimizing(folder)))
    assert of_all_ranks(flat(model.ids[:STEPS])) == list(range(LENGTH))
    assert model.ids == plain.ids and model.losses == pytest.approx(plain.losses, abs=1e-4)
    assert model.validation_losses == pytest.approx(plain.validation_losses, abs=1e-4)
    assert {name: stats.batches for name, stats in callback.stats.items()} == {
        "train": STEPS,
        "validate": STEPS,
    }
    assert_optimized(callback.stats["train"])


def case_trainer_raises_if_its_sampler_does_not_repeat_unless_told_to_go_on(folder):
    def run(*callbacks, **options):
        source = loader_of(Samples(LENGTH), sampler=Unrepeatable(range(LENGTH)), num_workers=0)
        model = Model(prefetched=True, saves_in=None if options else folder)
        trainer_of(*callbacks, max_epochs=1, use_distributed_sampler=False).fit(
            model, source, **options
        )
        return model.ids

    run(PrefetchCallback(**STATISTICS))
    with pytest.warns(UserWarning, match="is not exact"):
        rest = run(PrefetchCallback(strict_resume=False, **STATISTICS), ckpt_path=folder / "step3")
    assert len(rest) == LENGTH // BATCH - 3
    with pytest.raises(RuntimeError, match="Unrepeatable drew other indices"):
        run(PrefetchCallback(**STATISTICS), ckpt_path=folder / "step3")


def case_trainer_refuses_a_position_that_lacks_rngs(folder):
    (samples := Samples(LENGTH)).rngs = [torch.Generator() for _ in range(301)]
    source, callback = loader_of(samples, num_workers=0), PrefetchCallback(**STATISTICS)
    trainer_of(callback, max_epochs=1).fit(Model(prefetched=True, saves_in=folder), source)
    with pytest.raises(ValueError, match="strict_resume=False"):
        trainer_of(callback).fit(Model(prefetched=True), source, ckpt_path=folder / "step3")


def mix(batch):
    """Draws from Python's RNG, which it shares with the loop."""
    weight = random.random()
    return batch | {"ids": batch["ids"] + weight, "pixel_values": batch["pixel_values"] * weight}


def assert_resumes(folder, make_loader, names, counts_steps=False, **options):
    """In a process that is seeded otherwise, and with a transform that draws."""
    task = {"prefetched": True, "counts_steps": counts_steps}
    options = {"transform": lambda batch: mix(jitter(batch)), "max_epochs": 3} | options
    whole = fit(make_loader, task | {"saves_in": folder}, **options).losses
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rests = {name: fit(make_loader, task, folder / name, 1, **options).losses for name in names}
    assert rests == {name: whole[int(name[-1]) :] for name in names}
    assert all(rests.values())
    assert not [w.message for w in caught if "afresh" in str(w.message) or "saved epoch" in str(w)]


def case_trainer_resumes_in_the_middle_and_at_the_end_of_an_epoch(folder):
    assert_resumes(folder, shuffled, ["step1", "step4", "epoch4", "step6"])


def case_trainer_resumes_when_it_counts_steps(folder):
    options = {"max_epochs": -1, "max_steps": 10, "counts_steps": True}
    assert_resumes(folder, without_workers, ["step2", "step4", "epoch4"], **options)


def case_trainer_resumes_when_the_loaders_were_made_early(folder):
    assert_resumes(folder, without_workers, ["step6", "epoch8"], counts_steps=True)


def case_trainer_resumes_shortened_epochs(folder):
    assert_resumes(folder, without_workers, ["step1", "step2", "epoch4"], limit_train_batches=2)


def case_trainer_resumes_a_stateful_loader(folder):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def make_loader():
        return loader_of(Samples(LENGTH), StatefulDataLoader)

    assert_resumes(folder, make_loader, ["step2", "step4", "epoch4"], max_epochs=2)


def case_trainer_resumes_a_stream_of_which_it_reads_one_ahead(folder):
    def make_loader():
        return loader_of(Stream(LENGTH, RANK, WORLD))

    assert_resumes(folder, make_loader, ["step1", "step3", "step4", "epoch4"], max_epochs=2)


def case_trainer_goes_on_after_max_steps(folder):
    options = {"max_epochs": -1, "max_steps": 10}
    whole = fit(shuffled, {"prefetched": True}, transform=jitter, **options)
    fit(shuffled, {"prefetched": True, "saves_in": folder}, transform=jitter, max_steps=6)
    rest = fit(shuffled, {"prefetched": True}, folder / "epoch6", 1, jitter, **options)
    assert rest.ids == whole.ids[6:]
    assert rest.losses == whole.losses[6:]


def case_trainer_resumes_from_what_model_checkpoint_saves_around_validation(folder):
    def run(checkpoint=None, *callbacks):
        torch.manual_seed(1 if checkpoint else 0)
        model, callback = Model(True), PrefetchCallback(train_transform=jitter, **STATISTICS)
        trainer = trainer_of(
            callback, *callbacks, enable_checkpointing=bool(callbacks), val_check_interval=2
        )
        held_out = loader_of(Samples(BATCH * WORLD), num_workers=0)
        trainer.fit(model, without_workers(), held_out, ckpt_path=checkpoint)
        return model.losses

    whole = run(None, ModelCheckpoint(folder, "{step}", save_top_k=-1))
    rests = [run(folder / f"step={step}.ckpt") for step in (2, 4, 6)]
    assert rests == [whole[2:], whole[4:], whole[6:]]


def case_trainer_resumes_a_checkpoint_that_has_no_position_as_it_would_alone(folder):
    fit(without_workers, {"prefetched": False, "saves_in": folder}, max_epochs=1)
    plain, ours = (
        [fit(without_workers, {"prefetched": on}, folder / at).losses for at in ("step4", "epoch4")]
        for on in (False, True)
    )
    assert ours == plain


def case_trainer_trains_on_the_batch_of_a_step_that_crashed(folder):
    class Crashing(Model):
        def training_step(self, batch):
            if len(self.ids) == self.good_steps:
                raise ArithmeticError
            return super().training_step(batch)

    def stream():
        return loader_of(Stream(LENGTH, RANK, WORLD), num_workers=0)

    def whole(make_loader):
        random.seed(0)
        return fit(make_loader, {"prefetched": True}, transform=mix).ids

    def rest_after(good_steps, make_loader):
        torch.manual_seed(0)
        random.seed(0)
        (model := Crashing(prefetched=True)).good_steps = good_steps
        name = f"{make_loader.__name__}{good_steps}"
        callbacks = (
            PrefetchCallback(transform=mix, **STATISTICS),
            OnExceptionCheckpoint(folder, name),
        )
        trainer = trainer_of(*callbacks, enable_checkpointing=True, default_root_dir=folder)
        with pytest.raises(ArithmeticError):
            trainer.fit(model, make_loader())
        return fit(make_loader, {"prefetched": True}, folder / f"{name}.ckpt", 1, mix).ids

    cases = [(steps, without_workers) for steps in (0, 1, 3, 4)] + [(1, stream)]
    wholes = {make: whole(make) for make in (without_workers, stream)}
    rests = [rest_after(*case) for case in cases]
    assert rests == [wholes[make][steps:] for steps, make in cases]


def case_a_checkpoint_loads_without_the_callback_and_as_607bfb9_laid_it_out(folder):
    whole = fit(without_workers, {"prefetched": True, "saves_in": folder}).ids
    plain = fit(without_workers, {"prefetched": False}, folder / "step2")
    checkpoint = torch.load(folder / "step2")
    states = checkpoint.pop("prefetch_loaders")
    checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = states
    torch.save(checkpoint, folder / f"old{RANK}")
    ours = fit(without_workers, {"prefetched": True}, folder / f"old{RANK}", 1)
    assert len(plain.ids) == 2 * STEPS - 2 and ours.ids == whole[2:]


def case_trainer_warns_of_a_position_that_does_not_fit(folder):
    fit(shuffled, {"prefetched": True, "saves_in": folder}, max_epochs=1)
    with pytest.warns(UserWarning, match="afresh.*batch size was 2"):
        model = fit(lambda: shuffled(batch_size=4), {"prefetched": True}, folder / "epoch4")
    assert of_all_ranks(flat(model.ids)) == list(range(LENGTH))


def case_trainer_takes_an_unsized_generator(folder):
    def generator():
        yield from loader_of(Stream(LENGTH, RANK, WORLD), num_workers=0)

    plain = fit(generator, {"prefetched": False}, max_epochs=1)
    model = fit(generator, {"prefetched": True}, max_epochs=1)
    assert of_all_ranks(flat(model.ids)) == list(range(LENGTH))
    assert model.losses == plain.losses


def case_train_transform_is_for_training_and_draws_anew_after_a_reload(folder):
    draws = []

    def augment(batch):
        draws.append(torch.rand(1).item())
        return batch | {"by": "train_transform"}

    class Reloading(Model):
        def train_dataloader(self):
            return shuffled(num_workers=0)

        val_dataloader = train_dataloader

    callback = PrefetchCallback(
        transform=lambda batch: batch | {"by": "transform"}, train_transform=augment, **STATISTICS
    )
    model = Reloading(prefetched=True)
    trainer_of(callback, reload_dataloaders_every_n_epochs=1).fit(model)
    assert model.transformed == {("train", "train_transform"), ("validate", "transform")}
    assert len(set(draws)) == 2 * STEPS


def case_a_combined_loader_serves_twice_and_leaves_no_workers(folder):
    combined = CombinedLoader(shuffled(persistent_workers=True))
    children = set(multiprocessing.active_children())
    runs = [fit(lambda: combined, {"prefetched": True}, max_epochs=1).losses for _ in range(2)]
    assert runs[0] == runs[1]
    assert set(multiprocessing.active_children()) <= children


def case_the_callback_serves_pytorch_lightning_too(folder):
    model = OldNameModel(prefetched=True)
    trainer = trainer_of(PrefetchCallback(**STATISTICS), package=pytorch_lightning, max_epochs=1)
    trainer.fit(model, shuffled())
    assert of_all_ranks(flat(model.ids)) == list(range(LENGTH))


def case_a_prefetch_loader_without_the_callback_shuffles_as_the_plain_one(folder):
    def ids_read(wrap):
        torch.manual_seed(0)
        model, source = Model(prefetched=wrap is not None), without_workers()
        trainer = trainer_of(use_distributed_sampler=False)
        trainer.fit(model, wrap(source, **STATISTICS) if wrap else source)
        return model.ids

    assert ids_read(PrefetchLoader) == ids_read(None)


def case_a_prefetch_loader_is_refused_where_the_plain_one_would_be_sharded(folder):
    def ids_read(source, **options):
        model = Model(prefetched=True)
        trainer_of(max_epochs=1, **options).fit(model, PrefetchLoader(source, **STATISTICS))
        return of_all_ranks(flat(model.ids))

    samples, all_ids = Samples(8), list(range(8))
    for sampler in (None, SubsetRandomSampler(all_ids)):
        source = loader_of(samples, sampler=sampler, num_workers=0)
        if WORLD == 1:
            assert ids_read(source) == all_ids
            continue
        with pytest.raises(TypeError, match="give the Trainer a PrefetchCallback"):
            ids_read(source)
        with pytest.raises(TypeError, match="give the Trainer a PrefetchCallback"):
            trainer = trainer_of(package=pytorch_lightning)
            trainer.validate(OldNameModel(True), [PrefetchLoader(source)])
    sharded = DistributedSampler(samples, WORLD, RANK)
    assert ids_read(loader_of(samples, sampler=sharded, num_workers=0)) == all_ids
    assert ids_read(loader_of(Stream(8, RANK, WORLD), num_workers=0)) == all_ids
    own = loader_of(samples, sampler=all_ids[RANK::WORLD], num_workers=0)
    assert ids_read(own, use_distributed_sampler=False) == all_ids

    (fabric := lightning.Fabric(**PLACEMENT)).launch()
    with pytest.raises(TypeError, match="Only PyTorch DataLoader"):
        fabric.setup_dataloaders(PrefetchLoader(source))


def case_misuse_is_refused(folder):
    with pytest.raises(TypeError, match="meen"):
        PrefetchCallback(meen=0.5)
    with pytest.raises(TypeError, match="Add optimize=True"):
        PrefetchCallback(cache=True)
    with pytest.raises(ValueError, match="fidelity must be"):
        PrefetchCallback(optimize=True, fidelity="best")
    with pytest.raises(TypeError, match="transform must be a function"):
        PrefetchCallback(train_transform="flip")
    with pytest.raises(TypeError, match="Pass the DataLoader itself"):
        trainer_of(PrefetchCallback()).fit(Model(True), PrefetchLoader(shuffled()))
    with pytest.raises(ValueError, match="several PrefetchCallbacks"):
        trainer_of(PrefetchCallback(), PrefetchCallback()).fit(Model(True), shuffled())
    with pytest.raises(TypeError, match="Pass the DataLoader itself"):
        setup_dataloader(lightning.Fabric(), PrefetchLoader(shuffled()))


def fabric_run(prefetched, dropout=0.0, saves_in=None, checkpoint=None, **options):
    fabric = lightning.Fabric(**PLACEMENT)
    fabric.launch()
    torch.manual_seed(1 if checkpoint else 0)
    model = network(dropout)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.1))
    if prefetched:
        loader = setup_dataloader(fabric, shuffled(), **STATISTICS, **options)
    else:
        loader = fabric.setup_dataloaders(shuffled())
    state = {"model": model, "optimizer": optimizer, "loader": loader, "epoch": 0}
    if checkpoint:
        fabric.load(checkpoint, state)
    losses, ids = [], []
    while state["epoch"] < 3:
        for batch in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images_of(batch, prefetched)), batch["labels"])
            fabric.backward(loss)
            optimizer.step()
            losses.append(loss.item())
            ids.append(batch["ids"].tolist())
            if saves_in:
                fabric.save(saves_in / f"step{len(losses)}", state)
        state["epoch"] += 1
        if saves_in:
            fabric.save(saves_in / f"epoch{len(losses)}", state)
    return losses, ids, loader


def case_fabric_equals_the_run_without_prefetching(folder):
    plain_losses, plain_ids, _ = fabric_run(prefetched=False, dropout=0.25)
    losses, ids, loader = fabric_run(prefetched=True, dropout=0.25)
    first, second = flat(ids[:STEPS]), flat(ids[STEPS : 2 * STEPS])
    assert of_all_ranks(first) == of_all_ranks(second) == list(range(LENGTH))
    assert first != second
    assert (ids, losses) == (plain_ids, plain_losses)
    assert loader.stats.paths["reader_thread"] == "on"


def case_fabric_optimizes(folder):
    fabric = lightning.Fabric(**PLACEMENT)
    fabric.launch()

    def read(set_up):
        torch.manual_seed(0)
        return list(loader := set_up(loader_of(Photos(LENGTH, folder), shuffle=True))), loader

    expected, _ = read(fabric.setup_dataloaders)
    batches, loader = read(lambda source: setup_dataloader(fabric, source, **optimizing(folder)))
    assert of_all_ranks(flat(batch["ids"].tolist() for batch in batches)) == list(range(LENGTH))
    torch.testing.assert_close(batches, expected)
    assert_optimized(loader.stats)


def case_fabric_resumes_in_the_middle_and_at_the_end_of_an_epoch(folder):
    whole, _, _ = fabric_run(True, saves_in=folder, transform=jitter)
    names = ["step6", "step4", "epoch4"]
    rests = [fabric_run(True, checkpoint=folder / name, transform=jitter)[0] for name in names]
    assert rests == [whole[6:], whole[4:], whole[4:]]


def case_the_example_trains_and_reports(folder):
    with (
        mock.patch.object(sys, "argv", ["train_lightning.py", "--steps", "3"]),
        redirect_stdout(io.StringIO()) as output,
    ):
        runpy.run_path("examples/train_lightning.py", run_name="__main__")
    assert ": 3 batches" in output.getvalue() or RANK > 0
