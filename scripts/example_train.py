"""Train a tiny video-text contrastive model on generated clips, and test it on clips that it has not seen."""

import tempfile
from pathlib import Path

import torch
from shapes import KINDS, make_clips
from torch import nn
from torch.nn import functional

import prep

EPOCHS, FRAMES, WIDTH = 25, 4, 64


class Model(nn.Module):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        layers = []
        for channels_in, channels_out in ((3 * FRAMES, 32), (32, 64), (64, 96)):
            layers += [nn.Conv2d(channels_in, channels_out, 3, 2, 1), nn.BatchNorm2d(channels_out), nn.ReLU()]
        self.video = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(96, WIDTH))
        self.text = nn.EmbeddingBag(vocab_size, WIDTH, padding_idx=0)
        nn.init.normal_(self.text.weight, std=0.05)

    def forward(self, batch: dict) -> torch.Tensor:
        """The cosine of each caption to each clip."""
        videos, texts = self.video(batch["pixel_values"].flatten(1, 2)), self.text(batch["input_ids"])
        return functional.normalize(texts) @ functional.normalize(videos).T


def main(folder: Path) -> None:
    for seed, (name, count) in enumerate({"train": 8 * len(KINDS), "test": len(KINDS)}.items()):
        clips = make_clips(folder / f"{name}-clips", count, side=48, seed=seed)
        prep.build_dataset(clips, folder / name, size=32, frames=FRAMES, context_length=16)

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Model(prep.Processor.from_pretrained(folder / "train").vocab_size).to(device)
    loader = prep.Loader(folder / "train", batch_size=32, device=device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)
    for epoch in range(EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            logits = 10 * model(batch)
            pairs = torch.arange(len(logits), device=device)
            loss = (functional.cross_entropy(logits, pairs) + functional.cross_entropy(logits.T, pairs)) / 2
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")

    [batch] = prep.Loader(folder / "test", batch_size=len(KINDS), device=device, evaluate=True)
    found = model.eval()(batch).argmax(dim=1).cpu() == torch.arange(len(KINDS))
    print(f"Held-out text-to-video R@1, with chance at {1 / len(KINDS):.3f}: {found.float().mean():.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
