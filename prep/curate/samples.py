"""Reading chosen samples back from their shards."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import simplejpeg

from prep.dataset.info import ShardInfo
from prep.dataset.reader import DatasetReader
from prep.dataset.tar import split_sample
from prep.loader.samples import Stored
from prep.recipe import Recipe

_ONE_READ = 8 << 20


def read_places(
    reader: DatasetReader, shard: ShardInfo, places: Sequence[int]
) -> Iterator[tuple[bytes, Stored]]:
    """The samples at these rising places, packed and unpacked. Neighbours come in one read."""
    index, url = reader.index(shard)[list(places)], reader.store.url(shard.tar_file)
    starts, ends = index["offset"].tolist(), (index["offset"] + index["size"]).tolist()
    first = 0
    for last in range(len(index)):
        if last + 1 == len(index) or starts[last + 1] > ends[last] or ends[last] - starts[first] > _ONE_READ:
            data = reader.read_range(shard.tar_file, starts[first], ends[last] - starts[first])
            for at in range(first, last + 1):
                packed = data[starts[at] - starts[first] : ends[at] - starts[first]]
                reader.check_sample(shard, index[at], packed)
                yield packed, Stored(url, index[at]["key"].decode(), split_sample(packed))
            first = last + 1


def description(sample: Stored) -> dict[str, Any]:
    return json.loads(bytes(sample.member("json")))


def frames(sample: Stored, recipe: Recipe) -> np.ndarray:
    """uint8 RGB [T, H, W, 3], from any storage."""
    size = recipe.size
    if recipe.storage == "jpeg":
        return np.stack(
            [simplejpeg.decode_jpeg(data) for name, data in sample.members.items() if "jpg" in name]
        )
    if recipe.storage == "uint8":
        return sample.array("frames.npy", np.uint8, (size, size, 3))
    normalized = sample.array("frames.npy", np.float16, (3, size, size)).transpose(0, 2, 3, 1)
    return np.rint((normalized * np.array(recipe.std) + recipe.mean) * 255).clip(0, 255).astype(np.uint8)
