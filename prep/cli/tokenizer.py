"""`prep tokenizer train`."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from prep.cli.output import say
from prep.errors import UsageError

_NOT_TEXT = re.compile(r"[\0\udc80-\udcff]")  # UTF-16 read as UTF-8, and bytes that did not decode


def train(
    captions: Annotated[
        str, typer.Argument(help="A .txt file with a caption a line, or any SOURCE of build.")
    ],
    folder: Annotated[Path, typer.Argument(help="A new folder for bpe.model and config.json.")],
    vocab_size: Annotated[int, typer.Option(min=5, max=1_000_000, help="Tokens in the vocabulary.")] = 32000,
    coverage: Annotated[
        float, typer.Option(help="Share of characters kept; the rarest become unknown.")
    ] = 1.0,
    layout: Annotated[str | None, typer.Option(help="The manifest's layout.")] = None,
    media_column: Annotated[str | None, typer.Option(help="The manifest's column of media.")] = None,
    caption_column: Annotated[
        list[str] | None, typer.Option(help="A column of captions. It repeats.")
    ] = None,
    caption_template: Annotated[list[str] | None, typer.Option(help="Captions made from columns.")] = None,
    split: Annotated[str | None, typer.Option(help="Train on this split of the manifest alone.")] = None,
    encoding: Annotated[
        str | None, typer.Option(help="The file's text encoding.", show_default="utf-8")
    ] = None,
) -> None:
    """Train a YouTokenToMe tokenizer on captions."""
    from prep.manifest.open import open_manifest
    from prep.manifest.options import ManifestOptions
    from prep.manifest.rows import Record, Rejection
    from prep.text.training import train_tokenizer

    options = ManifestOptions(
        layout=layout,
        media_column=media_column,
        caption_column=caption_column,
        caption_template=caption_template,
        split=split,
        encoding=encoding,
    )
    counts: Counter[str] = Counter()
    rejections: list[str] = []

    def read() -> Iterator[str]:
        if captions.lower().endswith((".txt", ".txt.gz")) and options == ManifestOptions(encoding=encoding):
            for line in _lines(captions, encoding):
                counts["used"] += 1
                yield line
            return
        for row in open_manifest(captions, options.replace(whole=True)).rows(locate=False):
            if isinstance(row, Record):
                counts["used"] += 1
                yield row.caption
            elif isinstance(row, Rejection):
                counts["rejected"] += 1
                if not rejections:
                    rejections.append(row.message)

    size = train_tokenizer(read(), folder, vocab_size=vocab_size, coverage=coverage)
    if rejections:
        say(f"Rows left out: {counts['rejected']:,}. The first: {rejections[0]}", error=True)
    short = f" (too little text for {vocab_size:,})" if size < vocab_size else ""
    say(f"Trained {size:,} tokens{short} on {counts['used']:,} captions.")
    say(f"Build with: --tokenizer {folder.absolute()}")


def _lines(path: str, encoding: str | None) -> Iterator[str]:
    from prep.manifest.entries import read_lines
    from prep.manifest.locating import without_caption_number
    from prep.media.locations import absolute

    for number, line in read_lines(absolute(path), encoding):
        if not isinstance(line, str):
            raise UsageError(f"{path}, line {number}: {line.message}")
        if _NOT_TEXT.search(line):
            raise UsageError(
                f"{path}, line {number} is not {encoding or 'utf-8'} text; name its encoding with --encoding"
            )
        name, _, caption = line.partition("\t")
        if without_caption_number(name) != name:  # Flickr8k's table is a .txt file too
            line = caption
        if line.strip():
            yield line
