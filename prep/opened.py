"""`prep.open`: the commands that work on a built dataset, as methods."""

import base64
import html
import io
import json
import operator
import os
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from prep.annotate.annotator import Annotator, Model, evenly_spaced, name_of
from prep.annotate.balance import BalanceResult, balance_dataset
from prep.annotate.caption import captioner
from prep.annotate.embed import embedder, scorer
from prep.annotate.evaluate import Figures, evaluate_dataset
from prep.annotate.function import annotate_with
from prep.annotate.join import table_annotator
from prep.annotate.options import (
    BalanceOptions,
    CaptionOptions,
    EmbedOptions,
    EvalOptions,
    FunctionOptions,
    RunOptions,
    ScoreOptions,
    SearchOptions,
    TableOptions,
)
from prep.annotate.run import AnnotationResult, annotate_dataset
from prep.annotate.search import search_dataset
from prep.columns.table import SampleTable
from prep.curate.copying import CopyResult
from prep.curate.merge import merge_datasets
from prep.curate.rewrite import rewrite_dataset
from prep.curate.select import SelectResult, select_dataset
from prep.dataset.embeddings import embeddings
from prep.dataset.info import DatasetInfo
from prep.dataset.reader import Selection
from prep.dataset.verify import verify_dataset
from prep.errors import DatasetError
from prep.progress import Progress
from prep.report.page import write_report

Location = str | os.PathLike[str]
_SHOWN_FRAMES = 8
_ROW = '<tr><th>{}</th><td style="text-align:left">{}</td></tr>'


def open(out: Location) -> "BuiltDataset":
    """The folder or URL of a dataset or a view. docs/annotating.md shows what can be done with it."""
    return BuiltDataset(out)


class OpenedSample(dict[str, Any]):
    """A sample's columns, its `captions`, and its uint8 `frames` `[T, H, W, 3]`, which a notebook shows."""

    def __repr__(self) -> str:
        return repr(self | {"frames": f"uint8 {list(self['frames'].shape)}"})

    def _repr_html_(self) -> str:
        pictures = []
        for frame in self["frames"][evenly_spaced(len(self["frames"]), _SHOWN_FRAMES)]:
            Image.fromarray(frame).save(file := io.BytesIO(), "JPEG", quality=90)
            source = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
            pictures.append(
                f'<img src="{source}" style="display:inline;max-height:224px;margin:0 2px 2px 0">'
            )
        rows = [("caption", text) for text in self["captions"]]
        rows += [
            (name, value) for name, value in self.items() if name not in ("frames", "captions", "caption")
        ]
        cells = "".join(
            _ROW.format(html.escape(name), html.escape(str(value)[:1000])) for name, value in rows
        )
        # Without these classes, a notebook would set what stands between two dollar signs as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(pictures)}<table>{cells}</table></div>'


class BuiltDataset:
    """Each method takes its command's flags with underscores, and shows progress with `progress=True`.

    It is also the dataset's path, so it can be given to `prep.Loader`.
    """

    def __init__(self, out: Location) -> None:
        self._root = Selection(out).store.root

    def __fspath__(self) -> str:
        return self._root

    def __repr__(self) -> str:
        counts = self.info.counts
        return f"<{counts.samples:,} samples with {counts.captions:,} captions: prep.open({self._root!r})>"

    def __len__(self) -> int:
        return len(self._reader())

    def __getitem__(self, which: int | str) -> OpenedSample:
        """A sample, by its place in `table` or by its key."""
        reader = self._reader()
        number = _number_of(reader, which) if isinstance(which, str) else operator.index(which)
        if not -len(reader) <= number < len(reader):
            raise IndexError(f"sample {number} is out of range: {self._root} has {len(reader):,}")
        one = reader.only(np.array([number % len(reader)]))
        with closing(SampleTable(one)) as table:
            [row] = table.arrow([column.name for column in table.columns(manifest=False)]).to_pylist()
        about = (sample := one.sample(0)).description()
        for name, value in json.loads(about["extra"][0]).items():
            row[f"manifest_{name}" if name in (*row, "frames") else name] = value
        return OpenedSample(row, captions=about["captions"], frames=np.array(reader.payload.pictures(sample)))

    @property
    def info(self) -> DatasetInfo:
        """What dataset.json holds."""
        return self._reader().info

    @property
    def table(self) -> pa.Table:
        """A row for each sample, with every column but the embeddings. Each use reads it again."""
        with closing(SampleTable(self._reader())) as table:
            return table.arrow()

    def embeddings(self, model: Model | None = None) -> np.ndarray:
        """The unit vectors that `embed` stored, `[samples, D]`, in the order of `table`."""
        return np.concatenate(list(embeddings(self._reader(), name_of(model))[1]))

    def embed(self, model: Model, *, progress: bool = False, **flags: Any) -> AnnotationResult:
        """`model` is a name, a path, or an object with `encode_image` or `encode_video`."""
        return self._run(embedder, model, EmbedOptions(**flags), Progress(progress))

    def score(self, model: Model, *, progress: bool = False, **flags: Any) -> AnnotationResult:
        return self._run(scorer, model, ScoreOptions(**flags), Progress(progress))

    def caption(self, model: Location, *, progress: bool = False, **flags: Any) -> AnnotationResult:
        return self._run(captioner, model, CaptionOptions(**flags), Progress(progress))

    def balance(self, *, progress: bool = False, **flags: Any) -> BalanceResult:
        return balance_dataset(self._reader(), BalanceOptions(**flags), Progress(progress))

    def annotate(self, source: Any, *, progress: bool = False, **flags: Any) -> AnnotationResult:
        """Add the columns of a table (a file, DataFrame or Arrow table), or of a function of a batch.

        The function gets a dict of `keys`, `frames` (a uint8 `[T, H, W, 3]` array for each sample),
        `captions` (a list for each) and `device`. It gives a value for each sample, or a dict of columns.
        A column of vectors serves as embeddings. `version` names the function in place of its code and
        state, as for parts whose processes hold different variables.
        """
        reader, shown = self._reader(), Progress(progress)
        if callable(source):
            return annotate_with(reader, source, FunctionOptions(**flags), shown)
        options = TableOptions(**flags)
        return annotate_dataset(reader, table_annotator(reader, source, options, shown), options, shown)

    def search(
        self, text: str, *, model: Model | None = None, progress: bool = False, **flags: Any
    ) -> list[dict[str, Any]]:
        """What `prep search --json` prints."""
        return search_dataset(self._reader(), text, model, SearchOptions(**flags), Progress(progress))

    def eval(self, model: Model, *, progress: bool = False, **flags: Any) -> Figures:
        """What `prep eval --json` prints."""
        return evaluate_dataset(self._reader(), model, EvalOptions(**flags), Progress(progress))

    def select(self, new: Location | None = None, **flags: Any) -> SelectResult:
        """Copy some samples into `new`. `keys` may also be a list of keys."""
        return select_dataset(self._root, new, **flags)

    def rewrite(self, new: Location, **flags: Any) -> CopyResult:
        return rewrite_dataset(self._root, new, **flags)

    def merge(self, others: Location | Sequence[Location], new: Location, **flags: Any) -> CopyResult:
        """Copy this dataset and the others into `new`."""
        listed = [others] if isinstance(others, str | os.PathLike) else others
        return merge_datasets([self._root, *listed], new, **flags)

    def report(self, output: Location | None = None, **flags: Any) -> str:
        """Gives the path of the page that it wrote."""
        return write_report(self._root, output, **flags)

    def verify(self) -> None:
        """Raises `DatasetError` with each problem."""
        if problems := list(verify_dataset(self._reader())):
            raise DatasetError("\n".join(problems))

    def _reader(self) -> Selection:
        """The dataset may have grown since it was opened."""
        return Selection(self._root)

    def _run(
        self, make: Callable[..., Annotator], model: Model, options: RunOptions, progress: Progress
    ) -> AnnotationResult:
        reader = self._reader()
        return annotate_dataset(reader, make(reader, model, options, progress), options, progress)


def _number_of(reader: Selection, key: str) -> int:
    for shard, start in zip(reader.shards, reader.starts, strict=False):
        if len(places := np.flatnonzero(reader.index(shard)["key"] == key.encode(errors="replace"))):
            return start + int(places[0])
    raise KeyError(f"{reader.store.root} has no sample with the key {key!r}")
