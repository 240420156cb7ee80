"""A program for test_trainers.py. Lightning starts its second process, and each writes down what it got.

The other trainers run in the same two processes afterwards, because importing them takes most of the time.
"""

import json
import os
import sys
from itertools import islice
from pathlib import Path

import lightning
import torch
import transformers
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import ConcatDataset, DataLoader

import prep
from tests.loader.numbered import AUGMENTED, marks


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.seen = {}

    def training_step(self, batches, _):
        for name, batch in batches.items():
            self.seen.setdefault(name, {}).setdefault(self.current_epoch, []).extend(marks(batch))
        return self.weight * 2

    def validation_step(self, batch, _):
        if not self.trainer.sanity_checking:
            self.seen.setdefault("validation", {}).setdefault(self.current_epoch, []).extend(marks(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def under_lightning(out, folder, checkpoint=None):
    loaders = {
        "loader": prep.Loader(out, 2, **AUGMENTED),
        "stream": DataLoader(prep.stream(out, **AUGMENTED), 2),
        "persistent": DataLoader(prep.stream(out, **AUGMENTED), 2, num_workers=1, persistent_workers=True),
        "dataset": DataLoader(prep.Dataset(out, **AUGMENTED), 2),
    }
    saving = lightning.pytorch.callbacks.ModelCheckpoint
    callbacks = [
        saving(folder, "step{step}", auto_insert_metric_name=False, save_top_k=-1, every_n_train_steps=7),
        saving(folder, "epoch{epoch}", auto_insert_metric_name=False, save_top_k=-1),
    ]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, callbacks=callbacks, **quiet
    )
    combined = lightning.pytorch.utilities.CombinedLoader(loaders, "max_size_cycle")
    trainer.fit(model := Recorder(), combined, prep.Loader(out, 3, evaluate=True), ckpt_path=checkpoint)
    return model.seen


def two_epochs(batches):
    return [[mark for batch in batches for mark in marks(batch)] for _ in range(2)]


def under_accelerate(out):
    accelerator, seen = Accelerator(cpu=True), {}
    seen["stream"] = two_epochs(prepared := accelerator.prepare(DataLoader(prep.stream(out, **AUGMENTED), 2)))
    seen["steps"] = len(prepared)
    seen["unprepared"] = two_epochs(DataLoader(prep.stream(out, **AUGMENTED), 2))
    seen["loader"] = two_epochs(accelerator.prepare(prep.Loader(out, 2, **AUGMENTED)))
    seen["dataset"] = two_epochs(accelerator.prepare(DataLoader(prep.Dataset(out, **AUGMENTED), 2, True)))

    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=False))
    prepared = accelerator.prepare(DataLoader(prep.stream(out, **AUGMENTED), 2, num_workers=1))
    seen["undispatched"] = two_epochs(prepared)
    seen["undispatched names"] = sorted(next(iter(prepared)))
    return seen


class Model(torch.nn.Linear):
    def forward(self, pixel_values, input_ids):
        self.seen += marks({"pixel_values": pixel_values, "input_ids": input_ids})
        return {"loss": self.weight.sum()}


def under_the_trainer(dataset, folder, **options):
    model = Model(1, 1, bias=False)
    model.seen = []
    options |= {"use_cpu": True, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(
        folder, num_train_epochs=2, per_device_train_batch_size=2, **options
    )
    transformers.Trainer(model, arguments, train_dataset=dataset).train()
    half = len(model.seen) // 2
    return [model.seen[:half], model.seen[half:]]


def in_a_plain_loop(out):
    """Two steps, and the rest from the state of rank 0."""
    loader = prep.Loader(out, 2, num_workers=torch.distributed.get_rank(), **AUGMENTED)
    batches, state = list(islice(loader, 2)), [loader.state_dict()]
    torch.distributed.broadcast_object_list(state)
    loader = prep.Loader(out, 2, **AUGMENTED)
    loader.load_state_dict(state[0])
    return [mark for batch in [*batches, *loader] for mark in marks(batch)]


def main(out, folder):
    seen = {"lightning": under_lightning(out, folder)}
    for name in ("step7", "epoch0"):
        seen[name] = under_lightning(out, folder / name, folder / f"{name}.ckpt")
    # Lightning leaves its process group running. Accelerate joins it when it finds its launcher's variables.
    rank = torch.distributed.get_rank()
    os.environ.update(RANK=str(rank), LOCAL_WORLD_SIZE="2")
    seen |= {"plain": in_a_plain_loop(out), "accelerate": under_accelerate(out)}
    joined = ConcatDataset([prep.Dataset(out, **AUGMENTED)])
    persistent = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    seen["trainer"] = {
        "joined": under_the_trainer(joined, folder),
        "workers": under_the_trainer(joined, folder, dataloader_num_workers=1),
        "persistent": under_the_trainer(joined, folder, **persistent),
        "stream": under_the_trainer(prep.stream(out, **AUGMENTED), folder),
    }
    (folder / f"{rank}.json").write_text(json.dumps(seen))
    torch.distributed.barrier()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
