"""`rewrite_dataset`, which is `prep rewrite`: other captions or tokens beside the same frames."""

import tempfile
from contextlib import closing
from typing import Any

import numpy as np

from prep.builder.fence import Fence
from prep.builder.videos import Videos
from prep.columns.captions import OWN, CaptionColumns
from prep.columns.sources import history_of
from prep.columns.table import SampleTable
from prep.curate.captions import store_captions
from prep.curate.copying import Copy, CopyResult, Location, Source, new_dataset, write_copy
from prep.curate.options import RewriteOptions
from prep.dataset.annotations import Annotation
from prep.dataset.history import command, without_secrets
from prep.dataset.lock import require_own_folder
from prep.dataset.reader import Selection
from prep.dataset.view import CaptionFiles
from prep.media.store import Store
from prep.progress import Progress
from prep.recipe import Recipe
from prep.text.pretrained import load_pretrained, pretrained_files
from prep.text.tokenizer import Tokenizer

_TEXT_KEYS = {"tokenizer", "context_length", "text_style"}
_OF_CAPTIONS = {"score": "score", "text": "embed", "balance": "balance"}  # kinds, and their commands
_PIXEL_KEYS = {"size", "mean", "std"}


def rewrite_dataset(out: Location, new: Location, *, progress: bool = False, **flags: Any) -> CopyResult:
    """Copy the dataset `out` into `new` with other text. The keywords are the flags of `prep rewrite`."""
    options = RewriteOptions(**flags)
    reader, shown, columns = Selection(out), Progress(progress), options.columns
    require_own_folder(Store(new), "rewrite")
    given = options.given() | ({"captions": columns} if columns else {})
    text_settings = {key: value for key, value in given.items() if key != "captions"}
    recipe, encoder = _new_tokenizer(reader, text_settings, shown)
    with closing(SampleTable(reader, shown)) as table, tempfile.TemporaryDirectory(prefix="prep-") as scratch:
        captions = CaptionFiles(Store(scratch), {})
        if columns:
            _gather(table, CaptionColumns(table, columns), captions)
        chosen = reader.only(np.arange(len(reader)), captions)
        kinds = {one.prefix: one.origin.get("kind") for one in table.annotations if columns}
        stale = {name: _OF_CAPTIONS[kind] for name, kind in kinds.items() if kind in _OF_CAPTIONS}
        carried = {
            one.prefix: Annotation(chosen, one.prefix).read
            for one in table.annotations
            if one.prefix not in stale
        }
        made = {
            "recipe": recipe,
            "selection": {"from": without_secrets(reader.store.root), **given},
            "history": [*history_of(reader), command("rewrite", [reader.store.root, "NEW"], given)],
        }
        fence = Fence.of(reader)
        copy = Copy(
            [Source(table, chosen, carried)],
            reader.info.model_copy(update=made),
            pretrained_files(recipe, encoder),
            fence,
            fence.names_for(Videos(reader.whole), reader),
            encoder if text_settings else None,
            {"recipe": recipe, "tokenizer": encoder.fingerprint},
        )
        with new_dataset(Store(new), "rewrite", shown) as lock:
            info = write_copy(lock, copy)
    for name, verb in stale.items():
        shown.tell(f"{name} measured the old captions, and is left behind: run `prep {verb}` again.")
    return CopyResult(info, tuple(shown.notes))


def _new_tokenizer(reader: Selection, given: dict[str, Any], progress: Progress) -> tuple[Recipe, Tokenizer]:
    """A tokenizer's folder gives the settings for text, as in a build. Those of the frames cannot change."""
    if "tokenizer" not in given:
        recipe = reader.recipe.replace(**given)
        return recipe, load_pretrained(recipe.replace(tokenizer=reader.store.root))[1]
    theirs, tokenizer = load_pretrained(Recipe(**given))
    wanted = theirs.model_dump(include=_PIXEL_KEYS, exclude_unset=True)
    if others := sorted(key for key, value in wanted.items() if value != getattr(reader.recipe, key)):
        progress.tell(
            f"The model of {theirs.tokenizer} expects another {', '.join(others)} than the frames have."
            " Only a build changes those."
        )
    return reader.recipe.replace(**theirs.model_dump(include=_TEXT_KEYS)), tokenizer


def _gather(table: SampleTable, columns: CaptionColumns, files: CaptionFiles) -> None:
    reader, without_text = table.reader, 0
    with table.progress.stage("Reading captions", "shards", len(reader.shards)) as stage:
        for shard in stage.counting(reader.shards):
            changed = {}
            for key, found in zip(reader.index(shard)["key"].tolist(), columns.of(shard), strict=True):
                firsts: dict[str, Any] = {}
                if kept := [
                    one for one in found if firsts.setdefault(one.text, one) is one or one.column == OWN
                ]:
                    changed[key.decode()] = kept
            without_text += shard.samples - len(changed)
            store_captions(reader, files, shard, changed)
    if without_text:
        names = ", ".join(column.name for column in columns.columns)
        table.progress.tell(f"Samples with no text in {names} keep their captions: {without_text:,}.")
