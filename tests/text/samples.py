"""Captions, models and reference implementations for the tokenizer and processor tests."""

import importlib.util
import json
import random
from functools import cache
from pathlib import Path

import youtokentome

from prep.recipe import Recipe
from prep.text.pretrained import load_pretrained

XCLIP = "microsoft/xclip-base-patch32"

PLAIN = [
    "A man is playing the guitar on stage.",
    "two dogs run across a snowy field, barking",
    "She slices 3 onions and doesn't cry!",
    "Кошка спит на подоконнике.",
    "Дети играют в футбол во дворе",
    "aaaaaaa bookkeeper banana mississippi",
]
ODD = [
    "",
    " \t\r\n",
    "  leading and\ttrailing \x0b\x0c space  ",
    "no\xa0break\u2003em\u3000wide\x85next\x1cfile\u2028line",
    "a▁mark ▁ inside▁",
    "🙂 emoji🙂🙂between 漢字 and ☃a☃",
    "İSTANBUL ΟΔΟΣ Straße ǅ ﬁne ＷＩＤＥ",
    "cafe\u0301 and café, \u0301alone",
    "nul\0byte and \x1b[31mcolour\x7f",
    "Tom &amp; Jerry &amp;lt;3 <b>bold</b> â€œmojibakeâ€\x9d it’s “curly”",
    "wow!!! ! it's IT'S 'tis 1,234.5 ½ ²",
    "<|endoftext|> <|STARTOFTEXT|>a <end_of_text> x<start_of_text> <UNK>",
    "long " * 100,
    "ab" * 500,
]


def scrambled(count, seed=0):
    """Captions made of pieces of the others, to reach joins that nobody thought of."""
    rng = random.Random(seed)
    text = " ".join(PLAIN * 2 + ODD[:-2])
    starts = ([rng.randrange(len(text)) for _ in range(rng.randint(1, 8))] for _ in range(count))
    return ["".join(text[at : at + rng.randint(1, 12)] for at in row) for row in starts]


def corpus_captions(corpus, english=5000):
    files = corpus / "annotations"
    coco = json.loads((files / "coco_captions_val2017_mini.json").read_text())["annotations"]
    msrvtt = (files / "captions_en_msrvtt.txt").read_text().splitlines()
    russian = (files / "sentences_ru_gsd.txt").read_text().splitlines()
    return msrvtt[:: len(msrvtt) // english] + [row["caption"] for row in coco] + russian


def train_model(folder, vocab_size=160, **special_ids):
    """A small model straight from youtokentome."""
    folder.mkdir(exist_ok=True)
    (folder / "text").write_text("\n".join(PLAIN * 3).lower())
    youtokentome.BPE.train(
        str(folder / "text"), str(folder / "bpe.model"), vocab_size, n_threads=1, **special_ids
    )
    (folder / "text").unlink()
    return folder / "bpe.model"


def ruclip_folder(folder, **config):
    train_model(folder)
    model_keys = {"embed_dim": 512, "vision_layers": 12, "vision_patch_size": 32, "vocab_size": 160}
    config = model_keys | {"image_resolution": 64, "context_length": 24} | config
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@cache
def xclip_folder():
    from huggingface_hub import hf_hub_download

    names = ("config", "preprocessor_config", "tokenizer", "tokenizer_config")
    [folder] = {Path(hf_hub_download(XCLIP, f"{name}.json")).parent for name in names}
    return folder


def tokenizer(name, **settings):
    return load_pretrained(Recipe(tokenizer=str(name), **settings))[1]


@cache
def original_ruclip_processor():
    """Loaded by its file, because importing the package needs an old huggingface_hub."""
    file = Path(importlib.util.find_spec("ruclip").origin).with_name("processor.py")
    spec = importlib.util.spec_from_file_location("original_ruclip_processor", file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.RuCLIPProcessor
