"""The peer of `prep embed`: a careful script that embeds a dataset's shards with transformers, in float32."""

import io
import sys
import tarfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from PIL import Image

BATCH = 128 if torch.cuda.is_available() else 8  # Larger ones are slower on a CPU.


def pictures(dataset: Path) -> Iterator[Image.Image]:
    for shard in sorted(dataset.rglob("*.tar")):
        with tarfile.open(shard) as members:
            for member in members:
                if member.name.endswith(".jpg"):
                    yield Image.open(io.BytesIO(members.extractfile(member).read())).convert("RGB")


class Plain:
    def __init__(self, name: str) -> None:
        self.processor = hf.AutoImageProcessor.from_pretrained(name)
        self.model = hf.AutoModel.from_pretrained(name, dtype=torch.float32)
        self.model.to("cuda" if torch.cuda.is_available() else "cpu")

    def batches(self, dataset: Path) -> Iterator[torch.Tensor]:
        """The next one is prepared while the model works."""
        stream = pictures(dataset)

        def prepare() -> torch.Tensor | None:
            some = list(islice(stream, BATCH))
            return self.processor(some, return_tensors="pt").pixel_values if some else None

        with ThreadPoolExecutor(1) as thread:
            coming = thread.submit(prepare)
            while (pixels := coming.result()) is not None:
                coming = thread.submit(prepare)
                yield pixels.to(self.model.device)

    @torch.inference_mode()
    def embed(self, pixels: torch.Tensor) -> np.ndarray:
        features = getattr(self.model, "get_image_features", self.model)(pixel_values=pixels).pooler_output
        return torch.nn.functional.normalize(features).cpu().numpy()


if __name__ == "__main__":
    plain = Plain(sys.argv[1])
    np.save(sys.argv[3], np.concatenate([plain.embed(pixels) for pixels in plain.batches(Path(sys.argv[2]))]))
