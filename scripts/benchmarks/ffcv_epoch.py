"""`python -m benchmarks.ffcv_epoch DATASET BATCH WORKERS` prints the seconds of FFCV's second epoch.

It reads a copy of the photos in its own format, as JPEGs of the same size and quality.
"""

import sys
import tarfile
import time
from io import BytesIO
from pathlib import Path

import numpy as np
import torch
from ffcv import DatasetWriter, Loader, fields, transforms
from ffcv.fields import decoders
from ffcv.loader import OrderOption
from PIL import Image


class Photos:
    def __init__(self, dataset: Path) -> None:
        self._files: dict[str, list[bytes]] = {"jpg": [], "npy": []}
        for shard in sorted(dataset.glob("shards/*.tar")):
            with tarfile.open(shard) as tar:
                for member in tar:
                    self._files.get(member.name[-3:], []).append(tar.extractfile(member).read())

    def __len__(self) -> int:
        return len(self._files["jpg"])

    def __getitem__(self, number: int) -> tuple[Image.Image, np.ndarray]:
        return Image.open(BytesIO(self._files["jpg"][number])), np.load(BytesIO(self._files["npy"][number]))[
            0
        ]


def main(dataset: Path, batch: int, workers: int) -> None:
    torch.set_num_threads(1)
    if not (file := dataset.with_suffix(".beton")).exists():
        photos = Photos(dataset)
        ids = fields.NDArrayField(np.dtype("int32"), photos[0][1].shape)
        columns = {"photo": fields.RGBImageField("jpg", jpeg_quality=90), "ids": ids}
        DatasetWriter(str(file), columns, num_workers=workers).from_indexed_dataset(photos)
    steps = [
        decoders.RandomResizedCropRGBImageDecoder((224, 224)),
        transforms.RandomHorizontalFlip(),
        transforms.NormalizeImage(np.full(3, 115.0), np.full(3, 68.0), np.float32),
        transforms.ToTensor(),
        transforms.ToTorchImage(),
    ]
    pipelines = {"photo": steps, "ids": [decoders.NDArrayDecoder(), transforms.ToTensor()]}
    loader = Loader(str(file), batch, workers, order=OrderOption.RANDOM, pipelines=pipelines)
    for _ in range(2):  # The first one compiles.
        started = time.perf_counter()
        for photos, _ids in loader:
            assert (photos.shape, photos.dtype) == ((batch, 3, 224, 224), torch.float32)
    print(time.perf_counter() - started)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
