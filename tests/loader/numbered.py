"""Datasets whose frames and tokens say which sample, frame and caption they are."""

import io
import json
import zlib

import numpy as np
import torch
from PIL import Image
from torchvision import transforms

from prep.loader.mixture import Lap, Mixture
from prep.recipe import CLIP_MEAN, CLIP_STD, Recipe
from tests.dataset.synthetic import write_dataset
from tests.media import paint

SIZE, FRAMES, CAPTIONS = 48, 4, 3
AUGMENTED = {"seed": 3, "crop": 40, "flip": True, "frames": 3}


def clip(sample, frames=FRAMES):
    return np.stack([paint(sample * 16 + frame, SIZE, SIZE) for frame in range(frames)])


def normalized(frames):
    """THWC uint8 as torchvision normalizes it."""
    steps = transforms.Compose([transforms.ToTensor(), transforms.Normalize(CLIP_MEAN, CLIP_STD)])
    return torch.stack([steps(np.array(frame)) for frame in frames])


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def jpeg(frame):
    Image.fromarray(frame).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def members(sample, storage="uint8", frames=FRAMES):
    pixels = clip(sample, frames)
    if storage == "jpeg":
        names = ["jpg"] if frames == 1 else [f"{frame:03d}.jpg" for frame in range(frames)]
        stored = dict(zip(names, map(jpeg, pixels), strict=True))
    else:
        stored = {"frames.npy": npy(pixels if storage == "uint8" else normalized(pixels).half().numpy())}
    about = {"timestamps": list(range(frames)), "fps": 1, "rows": [sample], "extra": ["{}"] * CAPTIONS}
    stored["json"] = json.dumps(about | {"captions": [f"caption {sample}"] * CAPTIONS}).encode()
    return stored | {"tokens.npy": npy(np.array([[sample, n, 0] for n in range(CAPTIONS)], np.int32))}


def pixel_values(sample, storage="uint8", frames=FRAMES):
    """What a reader built on Pillow and torchvision makes of `members`."""
    pixels = clip(sample, frames)
    if storage == "jpeg":
        return normalized([Image.open(io.BytesIO(jpeg(frame))) for frame in pixels])
    return normalized(pixels) if storage == "uint8" else normalized(pixels).half().float()


def write_numbered(out, count, storage="uint8", *, shard_size=5, frames=FRAMES, make=members, files=None):
    recipe = Recipe(frames=frames, size=SIZE, storage=storage, context_length=3, shard_size=shard_size)
    write_dataset(out, (make(sample, storage, frames) for sample in range(count)), recipe, files=files)
    return out


def mixture_of(sizes, weights=None):
    return Mixture(list(map(Lap, sizes)), weights)


def numbers(batches):
    """Each batch's sample numbers, from its tokens, which must agree with its keys."""
    found = []
    for batch in batches:
        found.append(batch["input_ids"][:, 0].tolist())
        assert found[-1] == [int(key.split("_")[0]) for key in batch["keys"]]
    return found


def marks(batch):
    """Each sample's number, with a checksum that tells its captions and augmentations apart."""
    pairs = zip(batch["input_ids"].tolist(), batch["pixel_values"], strict=True)
    return [[ids[0], zlib.crc32(pixels.numpy().tobytes(), ids[1])] for ids, pixels in pairs]


def flip_a_bit(out, shard, sample):
    entry = np.load(out / f"indexes/{shard:06d}.npy")[sample]
    tar = out / f"shards/{shard:06d}.tar"
    data = bytearray(tar.read_bytes())
    data[int(entry["offset"]) + 1200] ^= 1
    tar.write_bytes(data)
