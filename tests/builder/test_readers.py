"""Other projects' readers, on our shards."""

from functools import partial
from inspect import signature
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import webdataset
from PIL import Image

from prep import Processor, build_dataset
from tests.built import samples
from tests.media import paint, read_number


def expected(out):
    return [
        (sample["key"], sample["captions"][0], 100 * (sample["rows"][0] % 12) + sample["frame_indices"][3])
        for sample in samples(out)
    ]


def tars(out):
    return sorted(map(str, out.glob("shards/*.tar")))


def test_webdataset(unbroken):
    items = webdataset.WebDataset(tars(unbroken), shardshuffle=False).decode("rgb8")
    assert [(item["__key__"], item["txt"], read_number(item["003.jpg"])) for item in items] == expected(
        unbroken
    )


def test_wids(unbroken, tmp_path):
    import wids

    dataset = wids.ShardListDataset(str(unbroken / "shards/shardindex.json"), cache_dir=str(tmp_path))
    items = (dataset[at] for at in range(len(dataset)))
    assert [(item["__key__"], item[".txt"], read_number(item[".003.jpg"])) for item in items] == expected(
        unbroken
    )


@pytest.mark.parametrize("streaming", [False, True])
def test_hugging_face_datasets(unbroken, tmp_path, monkeypatch, streaming):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    items = datasets.load_dataset(
        "webdataset", data_files=tars(unbroken), split="train", cache_dir=tmp_path, streaming=streaming
    )
    assert [(item["__key__"], item["txt"], read_number(item["003.jpg"])) for item in items] == expected(
        unbroken
    )
    assert np.shape(next(iter(items))["tokens.npy"]) == (1, 77)


def test_open_clips_training_loader(tmp_path, monkeypatch):
    from open_clip_train.data import get_wds_dataset
    from open_clip_train.params import parse_args

    # open_clip asks for a webdataset from before 1.0, which put no marker between shards.
    if "eof_value" in signature(expander := webdataset.tariterators.tar_file_expander).parameters:
        monkeypatch.setattr("open_clip_train.data.tar_file_expander", partial(expander, eof_value=None))
    for number in range(12):
        Image.fromarray(paint(number)).save(tmp_path / f"{number}.png")
        (tmp_path / f"{number}.txt").write_text(str(number))
    build_dataset(tmp_path, out := tmp_path / "out", shard_size=4, size=64)
    args = parse_args(
        ["--train-data", f"{out}/shards/{{000000..000002}}.tar", "--batch-size", "4", "--workers", "1"]
    )
    args.world_size, processor = 1, Processor()
    traits = SimpleNamespace(naflex_text_in_token_budget=False, variable_text=False)  # a plain CLIP's
    data = get_wds_dataset(
        args, np.array, True, tokenizer=lambda text: processor(text)["input_ids"], model_traits=traits
    )
    assert data.dataloader.num_samples == 12  # from sizes.json
    pairs = []
    for batch in data.dataloader:
        images, ids = (batch["image"], batch["text"]) if isinstance(batch, dict) else batch
        pairs += zip(map(read_number, images), processor.decode_text(torch.as_tensor(ids)), strict=True)
    assert sorted(pairs) == [(number, str(number)) for number in range(12)]
