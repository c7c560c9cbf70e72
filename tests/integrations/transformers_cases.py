"""transformers' Trainer, in however many processes were launched."""

import gc

import pytest
import torch
from torch import nn
from transformers import Trainer, TrainingArguments

from prefetch.integrations.transformers import prepare
from tests.integrations.photos import Photos, assert_optimized, optimizing
from tests.support import eventually, resources
from tests.training import (
    BATCH,
    DEVICE,
    STATISTICS,
    WORLD,
    Samples,
    Stream,
    images_of,
    jitter,
    loader_of,
    network,
)

# On several CPU ranks, older Trainers load their optimizer to "cpu:0", which torch does not know.
torch.serialization.register_package(
    99, lambda storage: None, lambda storage, place: storage if place == "cpu:0" else None
)

LENGTH = 5 * BATCH * WORLD - 1  # five batches an epoch, which make three steps of the optimizer
HELD_OUT = 7


class Classifier(nn.Module):
    def __init__(self, prefetched):
        super().__init__()
        self.network, self.prefetched = network(), prefetched

    def forward(self, pixel_values, labels):
        logits = self.network(images_of({"pixel_values": pixel_values}, self.prefetched))
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def trainer_of(folder, prefetch=None, samples=Samples, kind=Trainer, **arguments):
    torch.manual_seed(0)
    model = Classifier(prefetched=prefetch is not None)
    defaults = {
        "use_cpu": DEVICE == "cpu",
        "per_device_train_batch_size": BATCH,
        "per_device_eval_batch_size": BATCH,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "learning_rate": 0.01,
        "dataloader_num_workers": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    trainer = kind(
        model,
        TrainingArguments(folder, **defaults | arguments),
        train_dataset=samples(LENGTH),
        eval_dataset=samples(HELD_OUT),
        compute_metrics=lambda result: {"labels": result.label_ids.tolist()},
    )
    return trainer if prefetch is None else prepare(trainer, **STATISTICS, **prefetch)


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def outcome(trainer):
    trainer.train()
    predictions = trainer.predict(trainer.eval_dataset).predictions.tolist()
    return {name: logged(trainer, name) for name in ("loss", "eval_loss", "eval_labels")} | {
        "predictions": predictions
    }


def assert_equals_plain(folder, **arguments):
    expected = outcome(trainer_of(folder, **arguments))
    trainer = trainer_of(folder, prefetch={}, **arguments)
    got = outcome(trainer)
    assert got == expected
    assert len(got["loss"]) == 6
    assert got["eval_labels"] == [[index % 3 for index in range(HELD_OUT)]] * 2
    return trainer.callback_handler.train_dataloader


def case_training_and_evaluation_equal_the_run_without_prefetching(folder):
    loader = assert_equals_plain(folder, eval_strategy="epoch")
    assert loader.stats.total.batches == 10
    assert loader.stats.paths["reader_thread"] == "on"


def case_persistent_workers_equal_it_too(folder):
    assert_equals_plain(folder, eval_strategy="epoch", dataloader_persistent_workers=True).close()


def case_a_stream_equals_it_too(folder):
    assert_equals_plain(folder, samples=Stream, max_steps=6, eval_strategy="steps", eval_steps=3)


def case_training_resumes_in_the_middle_and_at_the_end_of_an_epoch(folder):
    prefetch = {"train_transform": jitter}
    whole = trainer_of(folder, prefetch, save_strategy="steps", save_steps=1)
    whole.train()
    whole.accelerator.wait_for_everyone()
    runs = []
    for step in (1, 3, 4):
        rest = trainer_of(folder, prefetch)
        rest.train(resume_from_checkpoint=str(folder / f"checkpoint-{step}"))
        runs.append(logged(rest, "loss"))
    assert runs == [logged(whole, "loss")] * 3


def case_optimize_equals_the_plain_run_and_keeps_its_cache(folder):
    def run(set_up):
        trainer = trainer_of(
            folder, samples=lambda length: Photos(length, folder), eval_strategy="epoch"
        )
        trainer.model.prefetched = True  # the dataset normalizes
        set_up(trainer).train()
        return trainer

    plain, trainer = (
        run(lambda trainer: trainer),
        run(lambda trainer: prepare(trainer, **optimizing(folder))),
    )
    for name in ("loss", "eval_loss"):
        assert logged(trainer, name) == pytest.approx(logged(plain, name), abs=1e-3)
    assert logged(trainer, "eval_labels") == logged(plain, "eval_labels")
    stats = trainer.prefetch_stats
    assert (stats["train"].total.batches, stats["eval"].batches) == (10, 4 // WORLD)
    assert_optimized(stats["train"])
    assert stats["eval"].cache.hits > 0  # though the Trainer makes that loader anew each time


def case_train_transform_is_for_training(folder):
    calls = []

    def noting(name):
        return lambda batch: calls.append(name) or batch

    prefetch = {"transform": noting("other"), "train_transform": noting("train")}
    trainer = trainer_of(folder, prefetch, num_train_epochs=1, dataloader_num_workers=0)
    trainer.train()
    trainer.evaluate()
    assert calls == ["train"] * 5 + ["other"] * (4 // WORLD)


def case_evaluation_leaves_no_shared_buffers_behind(folder):
    trainer = trainer_of(folder, {})
    gc.collect()
    before = resources()["arenas"]
    for _ in range(2):
        trainer.evaluate()
        trainer.predict(trainer.eval_dataset)
    for stage in ("eval", "test"):
        assert trainer.prefetch_stats[stage].paths["shared_buffers"].startswith("on")
    assert eventually(lambda: resources()["arenas"] <= before)


def case_misuse_is_refused(folder):
    class Unprepared(Trainer):
        def get_train_dataloader(self):
            return loader_of(self.train_dataset)

    with pytest.raises(TypeError, match="Accelerate has not prepared"):
        trainer_of(folder, {}, kind=Unprepared).train()
    with pytest.raises(ValueError, match="prefetches already"):
        prepare(trainer_of(folder, {}))
    with pytest.raises(TypeError, match=r"takes a transformers\.Trainer"):
        prepare(loader_of(Samples(2)))
