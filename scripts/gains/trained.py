"""Fine-tune the top layer of both encoders through the loader, on each of the selections of `flickr`."""

import copy
import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from scipy.stats import kendalltau, spearmanr
from torch.nn.functional import cross_entropy, normalize
from torch.nn.utils.rnn import pad_sequence

import prep
from gains.flickr import selected
from prep.comparing.options import MODEL, TEXT_MODEL

_STEPS, _BATCH, _SIDE = 60, 48, 112
_VIEW = {"crop": _SIDE, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


class Frozen:
    """The layers that stay as they are. A photo is never augmented, so it passes through them once."""

    def __init__(self) -> None:
        self.vision, self.text = (
            transformers.AutoModel.from_pretrained(one).eval() for one in (MODEL, TEXT_MODEL)
        )
        self.tops = torch.nn.ModuleList(one.encoder.layer.pop(-1) for one in (self.vision, self.text))
        self.norm, self.vision.layernorm = self.vision.layernorm, torch.nn.Identity()
        self._tokenizer, self._photos = transformers.AutoTokenizer.from_pretrained(TEXT_MODEL), {}
        self.words = cache(self._words)

    @torch.no_grad()
    def photos(self, batch: dict[str, Any]) -> torch.Tensor:
        if new := [at for at, one in enumerate(batch["media_id"]) if one not in self._photos]:
            states = self.vision(batch["pixel_values"][new, 0]).last_hidden_state
            self._photos.update(zip((batch["media_id"][at] for at in new), states, strict=True))
        return torch.stack([self._photos[one] for one in batch["media_id"]])

    @torch.no_grad()
    def _words(self, text: str) -> torch.Tensor:
        return self.text(**self._tokenizer(text, return_tensors="pt")).last_hidden_state[0]


class Tops(torch.nn.Module):
    def __init__(self, frozen: Frozen) -> None:
        super().__init__()
        self.frozen, self.layers, self.norm = frozen, copy.deepcopy(frozen.tops), copy.deepcopy(frozen.norm)
        self.heads = torch.nn.ModuleList(
            torch.nn.Sequential(torch.nn.BatchNorm1d(384), torch.nn.Dropout(0.2), torch.nn.Linear(384, 256))
            for _ in range(2)
        )

    def photos(self, batch: dict[str, Any]) -> torch.Tensor:
        return normalize(self.heads[0](self.norm(self.layers[0](self.frozen.photos(batch))[:, 0])))

    def texts(self, texts: list[str]) -> torch.Tensor:
        words = pad_sequence([self.frozen.words(text) for text in texts], batch_first=True)
        real = words.any(-1, keepdim=True)
        states = self.layers[1](words, torch.where(real, 0.0, -1e9)[:, None, None, :, 0])
        return normalize(self.heads[1]((states * real).sum(1) / real.sum(1)))


def _trained(frozen: Frozen, dataset: Any) -> Tops:
    torch.manual_seed(0)
    model, steps = Tops(frozen).train(), 0
    groups = [{"params": model.layers.parameters(), "lr": 5e-5}, {"params": model.heads.parameters()}]
    optimizer = torch.optim.AdamW(groups, 2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _STEPS)
    loader = prep.Loader(dataset, _BATCH, columns=["media_id"], all_captions=True, scale=(1, 1), **_VIEW)
    while True:
        for batch in loader:
            drawn = zip(batch["all_captions"], batch["all_input_ids"], batch["input_ids"], strict=True)
            texts = [own[int((ids == one).all(1).int().argmax())] for own, ids, one in drawn]
            logits, right = model.photos(batch) @ model.texts(texts).T / 0.1, torch.arange(_BATCH)
            optimizer.zero_grad()
            (cross_entropy(logits, right) + cross_entropy(logits.T, right)).backward()
            optimizer.step()
            schedule.step()
            if (steps := steps + 1) == _STEPS:
                return model.eval()


@torch.no_grad()
def _recall(model: Tops, test: Path) -> float:
    photos, texts, owners = [], [], []
    for batch in prep.Loader(
        test, 50, evaluate=True, columns=["media_id"], all_captions=True, scale=(1, 1), **_VIEW
    ):
        owners += [50 * len(photos) + at for at, own in enumerate(batch["all_captions"]) for _ in own]
        photos.append(model.photos(batch))
        texts.append(model.texts([text for own in batch["all_captions"] for text in own]))
    cosines, owners = (torch.cat(photos) @ torch.cat(texts).T).numpy(), np.array(owners)
    return (
        (owners[cosines.argmax(1)] == np.arange(len(cosines))).mean() + (cosines.argmax(0) == owners).mean()
    ) / 2


def run(work: Path) -> None:
    compared, frozen, trained = json.loads((work / "compared.json").read_text()), Frozen(), {}
    for name in ("noisy", "best-70", "best-50", "best-30", "published"):
        dataset = selected(prep.open(work / name), work / f"{name}-without-test", not_in=work / "test")
        trained[name] = _recall(_trained(frozen, dataset), work / "test")
        print(f"{name}: compare {compared[name]:.1%}, fine-tuned {trained[name]:.1%}", flush=True)
    both = [compared[name] for name in trained], list(trained.values())
    print(f"Kendall's tau {kendalltau(*both).statistic:.2f}, Spearman's rho {spearmanr(*both).statistic:.2f}")
