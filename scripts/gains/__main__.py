"""What curation gains, on public data: python -m gains STUDY WORK INPUTS..., from the folder scripts.

Each study keeps its datasets and embeddings in WORK, and a second run takes them from there.
"""

import argparse
from importlib import import_module
from pathlib import Path

STUDIES = {
    "flickr": "PHOTOS TEXTS: Flickr8k with planted swaps, copies and leaks, filtered by score",
    "trained": "after flickr: whether fine-tuning ranks its selections as compare does",
    "experts": "PHOTOS TEXTS: caption scores against the ratings of Flickr8k's expert set",
    "clipart": "PNG SVG: Openclipart, with --dedup, balance and distinct",
}

parser = argparse.ArgumentParser(description=__doc__, epilog="; ".join(map(" ".join, STUDIES.items())))
parser.add_argument("study", choices=STUDIES)
parser.add_argument("work", type=Path)
parser.add_argument("inputs", type=Path, nargs="*")
arguments = parser.parse_args()
arguments.work.mkdir(parents=True, exist_ok=True)
import_module(f"gains.{arguments.study}").run(
    arguments.work.resolve(), *(one.resolve() for one in arguments.inputs)
)
