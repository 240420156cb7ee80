"""Several datasets in one loader, and the columns and the cache that go with them."""

import json
import shutil
from collections import Counter
from decimal import Decimal
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import prep
from prep.dataset.annotations import Annotation
from prep.dataset.embeddings import vector_column
from prep.dataset.reader import Selection
from tests.loader.clips import EVERYTHING, assert_same, epochs, shown
from tests.loader.numbered import pixel_values
from tests.servers import file_server
from tests.text.samples import xclip_folder

OPTIONS = EVERYTHING | {"transform": v2.ColorJitter(0.5), "columns": ["label"], "audio": 2000}


def name(item):
    return int(item["datasets"]), item["keys"]


def test_images_and_videos_come_by_weight_and_a_small_dataset_is_drawn_anew_each_lap(clips, images):
    items = list(epochs(prep.Loader({clips: 1, images: 6}, 7, crop=40), 4))
    assert Counter(map(name, items)) == {
        (dataset, f"{row:09d}_0000"): times
        for dataset, rows, times in [(0, 4, 1), (1, 3, 8)]
        for row in range(rows)
    }
    stills = [item["pixel_values"] for item in items[:7] if item["datasets"] == 1]
    assert all(still.shape == (8, 3, 40, 40) and (still == still[0]).all() for still in stills)
    assert len({still.numpy().tobytes() for still in stills}) == len(stills) == 6


def test_evaluation_takes_each_dataset_whole(clips, images):
    (batch,) = prep.Loader({images: 1, clips: 9}, 7, evaluate=True)
    assert batch["datasets"].tolist() == [0, 0, 0, 1, 1, 1, 1]
    assert [shown(clip)[0] for clip in batch["pixel_values"][:3]] == [1000, 1001, 1002]


def test_float16_mixes_with_bytes(stored):
    (batch,) = prep.Loader({stored["float16"]: 1, stored["uint8"]: 1}, 46, evaluate=True)
    assert torch.equal(batch["pixel_values"], torch.stack([pixel_values(n % 23) for n in range(46)]))


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_mixture_resumes_exactly_at_every_step_on_other_ranks(clips, images, world_size):
    mixture = {clips: 3, images: 1}
    loader = prep.Loader(mixture, 2, **OPTIONS)
    loader.set_epoch(3)
    unbroken = list(loader)
    for done in range(len(loader)):
        loader.set_epoch(3)
        list(islice(loader, done))
        state, ranks = json.loads(json.dumps(loader.state_dict())), []
        assert (state["epoch"], state["position"]) == (3, 2 * done)
        for rank in range(world_size):
            place = {"rank": rank, "world_size": world_size, "num_workers": 2}
            ranks.append(prep.Loader(mixture, 2 // world_size, **OPTIONS | place | {"seed": 0}))
            ranks[-1].load_state_dict(state)
        for wanted, *parts in zip(unbroken[done:], *ranks, strict=True):
            rows = [{key: part[key][n] for key in part} for part in parts for n in range(2 // world_size)]
            assert_same(prep.collate(rows), wanted)
    with pytest.raises(prep.UsageError, match="other weights"):
        prep.Loader({clips: 1, images: 1}, 2).load_state_dict(state)


def test_a_dataset_and_collate_give_the_loaders_first_batches(clips, images):
    mixture, options = {clips: 4, images: 3}, OPTIONS | {"all_captions": True, "fps": 4}
    options["columns"] = ["label", "source", "aesthetic score"]
    dataset, loader = prep.Dataset(mixture, **options), prep.Loader(mixture, 3, **options)
    dataset.set_epoch(0)
    batches = DataLoader(dataset, 3, collate_fn=prep.collate, drop_last=True, num_workers=1, timeout=99)
    for batch, wanted in zip(batches, loader, strict=True):
        assert_same(batch, wanted)


def test_a_stream_gives_each_lap_the_loaders_items(clips, images):
    mixture, found = {clips: 4, images: 3}, []
    for epoch in range(2):
        for rank in range(7):
            (stream := prep.stream(mixture, rank=rank, world_size=7, **OPTIONS)).set_epoch(epoch)
            found += stream
    wanted = epochs(prep.Loader(mixture, 7, **OPTIONS), 2)
    for one, other in zip(sorted(found, key=name), sorted(wanted, key=name), strict=True):
        assert_same(one, other)
    uneven = prep.stream({clips: 1, images: 6})
    assert sorted(Counter(map(name, uneven)).values()) == [1, 2, 2, 2]
    ranks = [prep.stream(mixture, evaluate=True, rank=rank, world_size=2) for rank in range(2)]
    assert [name(item) for rank in ranks for item in rank] == sorted(set(map(name, found)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (lambda: {"tokenizer": str(xclip_folder())}, "different tokenizers, english and "),
        (lambda: {"context_length": 13}, "context_length is 12 and 13"),
        (lambda: {"mean": (0.5, 0.5, 0.5)}, "mean is .* say which to use with mean="),
    ],
)
def test_datasets_that_one_model_cannot_share_are_refused(built, clips, tmp_path, settings, message):
    prep.build_dataset(built / "images.csv", tmp_path, workers=1, **{"context_length": 12} | settings())
    with pytest.raises(prep.UsageError, match=f"clips and .* cannot be mixed: .*{message}"):
        prep.Loader({clips: 1, tmp_path: 1}, 1)


@pytest.mark.parametrize("datasets", [{}, ["a", "b"], {1: 1}])
def test_a_mixture_is_a_dict_of_locations(datasets):
    with pytest.raises(prep.UsageError, match="a dict of those with weights"):
        prep.Loader(datasets, 1)


def test_columns_keep_their_types(clips, tmp_path):
    reader = Selection(shutil.copytree(clips, tmp_path / "copy"))
    for first, shard in zip(reader.starts, reader.shards, strict=False):
        keys, vectors = (
            [row.key for row in reader.table(shard)],
            np.eye(4, dtype=np.float32)[first : first + 2],
        )
        table = pa.table({"key": keys, "vector": vector_column(vectors), "sharp": [True, False]})
        table = table.append_column("listed", pa.array(vectors.tolist()))
        table = table.append_column("ragged", pa.array([[1], [2, 3]]))
        table = table.append_column("price", pa.array([Decimal("1.5"), None]))
        Annotation(reader.store, "mine").write(shard, {"kind": "table"}, table)
    columns = ["label", "code", "aesthetic score", "width", "source", "sharp", "vector"]
    columns += ["listed", "ragged", "price"]
    (batch,) = prep.Loader(tmp_path / "copy", 4, evaluate=True, columns=columns)
    wanted = {
        "label": torch.tensor([0, 1, 2, 3]),
        "code": ["000", "001", "002", "003"],
        "aesthetic score": torch.tensor([torch.nan, 0.5, 1, 1.5], dtype=torch.float64),
        "width": torch.tensor([128, 96, 128, 100]),
        "source": ["sound.mkv", "upright.mp4", "short.mp4", "0.png"],
        "sharp": torch.tensor([True, False, True, False]),
        "vector": torch.eye(4),
        "listed": torch.eye(4, dtype=torch.float64),
        "ragged": [[1], [2, 3]] * 2,
        "price": torch.tensor([1.5, torch.nan] * 2, dtype=torch.float64),
    }
    assert_same({name: batch[name] for name in columns}, wanted)


def test_a_column_that_is_empty_in_one_dataset_takes_the_other_s_type(images, tmp_path):
    Image.new("RGB", (64, 64)).save(tmp_path / "a.png")
    (tmp_path / "m.csv").write_text("image,caption,label\na.png,black,\n")
    prep.build_dataset(tmp_path / "m.csv", tmp_path / "out", frames=1, context_length=12)
    (batch,) = prep.Loader({images: 1, tmp_path / "out": 1}, 4, evaluate=True, columns=["label"])
    assert batch["label"] == [10, 11, 12, None]


def test_photos_are_repeated_for_a_model_of_videos_whose_processor_takes_real_frames(built, images):
    (batch,) = loader = prep.Loader(images, 3, frames=4)
    assert shown(loader.processor(videos=built / "silent.mp4")["pixel_values"][0]) == [18, 54, 90, 126]
    assert torch.equal(
        batch["pixel_values"], next(iter(prep.Loader(images, 3)))["pixel_values"].repeat(1, 4, 1, 1, 1)
    )


def test_a_mixtures_columns_join_where_their_types_can(clips, images):
    (batch,) = prep.Loader({clips: 1, images: 1}, 7, evaluate=True, columns=["label", "aesthetic score"])
    assert batch["label"].tolist() == [0, 1, 2, 3, 10, 11, 12]
    assert batch["aesthetic score"].isnan().tolist() == [True, False, False, False, True, True, True]
    with pytest.raises(prep.UsageError, match="'code' is string and int64"):
        prep.Loader({clips: 1, images: 1}, 1, columns=["code"])


@pytest.mark.parametrize(
    "read", [partial(prep.Loader, batch_size=1), partial(prep.Dataset, evaluate=True), prep.stream]
)
def test_a_cache_spares_the_server_a_second_epoch(clips, tmp_path, read):
    with file_server(clips) as (url, served):
        first = list(read(url, cache=tmp_path, cache_gb=0.01))
        assert any(name.startswith("shards/") for name, _ in served)
        served.clear()
        for one, other in zip(read(url, cache=tmp_path), first, strict=True):
            assert_same(one, other)
        assert not any(name.startswith("shards/") for name, _ in served)
