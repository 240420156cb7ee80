"""Two real processes under each trainer, compared with a plain loop that is told its rank and epoch."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

import prep
from tests.loader.numbered import AUGMENTED, marks, write_numbered
from tests.servers import free_ports, running

COUNT = 20  # Two ranks take 5 steps of 2 samples each.


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return write_numbered(tmp_path_factory.mktemp("out"), COUNT)


@pytest.fixture(scope="module")
def ranks(out, tmp_path_factory):
    """What each process of two_ranks.py got."""
    folder, [port] = tmp_path_factory.mktemp("ranks"), free_ports(1)
    variables = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    command = [sys.executable, "-m", "tests.loader.two_ranks", out, folder]
    with running(command, env=variables, stderr=subprocess.PIPE, text=True) as process:
        _, errors = process.communicate(timeout=200)
    assert process.returncode == 0, errors
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def plain(source, epoch):
    source.set_epoch(epoch)
    batches = source if isinstance(source, prep.Loader) else DataLoader(source, 2)
    return [mark for batch in batches for mark in marks(batch)]


def each_sample_once(out, epoch):
    return sorted(plain(prep.Dataset(out, **AUGMENTED), epoch))


def loader(out, rank):
    return prep.Loader(out, 2, rank=rank, world_size=2, **AUGMENTED)


@pytest.mark.parametrize("epoch", [0, 1])
def test_lightning_gives_each_rank_its_part_of_each_epoch(out, ranks, epoch):
    seen = [{name: epochs[str(epoch)] for name, epochs in rank["lightning"].items()} for rank in ranks]
    for rank in range(2):
        assert seen[rank]["loader"] == plain(loader(out, rank), epoch)
        stream = prep.stream(out, rank=rank, world_size=2, **AUGMENTED)
        assert seen[rank]["stream"] == seen[rank]["persistent"] == plain(stream, epoch)
    for name in ("loader", "stream", "dataset"):
        assert sorted(seen[0][name] + seen[1][name]) == each_sample_once(out, epoch)
    assert sorted(seen[0]["validation"] + seen[1]["validation"]) == plain(prep.Dataset(out, evaluate=True), 0)


@pytest.mark.parametrize(("checkpoint", "done"), [("epoch0", 0), ("step7", 4)])
def test_lightning_resumes_the_loader_from_its_checkpoint(out, ranks, checkpoint, done):
    for rank, seen in enumerate(ranks):
        assert seen[checkpoint]["loader"] == {"1": plain(loader(out, rank), 1)[done:]}


@pytest.mark.parametrize(
    ("trainer", "name"),
    [
        *(("accelerate", name) for name in ("stream", "undispatched", "unprepared", "dataset")),
        *(("trainer", name) for name in ("joined", "workers", "stream")),
    ],
)
def test_accelerate_and_the_trainer_get_each_sample_once_with_the_epochs_draws(out, ranks, trainer, name):
    first, second = (rank[trainer][name] for rank in ranks)
    assert each_sample_once(out, 0) != each_sample_once(out, 1)
    for epoch in range(2):
        assert len(first[epoch]) == len(second[epoch])
        assert sorted(first[epoch] + second[epoch]) == each_sample_once(out, epoch)


def test_accelerate_counts_a_streams_steps_and_keeps_keys_unless_it_dispatches(ranks):
    assert [rank["accelerate"]["steps"] for rank in ranks] == [5, 5]
    assert ranks[1]["accelerate"]["undispatched names"] == ["input_ids", "keys", "pixel_values", "timestamps"]


def test_persistent_workers_that_are_not_told_the_epoch_draw_anew(ranks):
    epochs = zip(*(rank["trainer"]["persistent"] for rank in ranks), strict=True)
    first, second = (sorted(one + other) for one, other in epochs)
    assert [number for number, _ in first] == [number for number, _ in second] == list(range(COUNT))
    assert sum(one != other for one, other in zip(first, second, strict=True)) >= COUNT - 3


def test_a_loader_finds_its_rank_in_a_plain_loop_and_after_accelerates_prepare(out, ranks):
    for rank, seen in enumerate(ranks):
        assert seen["plain"] == seen["accelerate"]["loader"][0] == plain(loader(out, rank), 0)
        assert seen["accelerate"]["loader"][1] == plain(loader(out, rank), 1)


def test_a_stream_goes_on_in_the_epoch_that_lightning_resumes(out, tmp_path):
    import lightning
    import torch

    seen = {}

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            seen.setdefault(self.current_epoch, []).extend(marks(batch))
            return self.weight * 2

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_checkpointing": False,
        "accelerator": "cpu",
    }
    for epochs, checkpoint in ((2, None), (4, tmp_path / "last.ckpt")):
        batches = DataLoader(prep.stream(out, **AUGMENTED), 2, num_workers=1, persistent_workers=True)
        trainer = pickle.loads(pickle.dumps(lightning.Trainer(max_epochs=epochs, **quiet)))
        trainer.fit(Model(), batches, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert seen == {epoch: plain(prep.stream(out, **AUGMENTED), epoch) for epoch in range(4)}


def test_a_spawned_worker_takes_the_rank_with_it(out, monkeypatch):
    stream = prep.stream(out, **AUGMENTED)
    with monkeypatch.context() as parent:
        parent.setattr("prep.loader.trainers._in_process_group", lambda: (1, 2))
        sent = pickle.dumps(stream)
    assert plain(pickle.loads(sent), 3) == plain(prep.stream(out, rank=1, world_size=2, **AUGMENTED), 3)


def test_a_loader_pickles_for_lightnings_spawned_processes(out):
    assert plain(pickle.loads(pickle.dumps(loader(out, 1))), 1) == plain(loader(out, 1), 1)
