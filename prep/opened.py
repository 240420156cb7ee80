"""`prep.open`: the commands that work on a built dataset, as methods."""

import os
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa

from prep.annotate.annotator import Annotator, RunOptions
from prep.annotate.caption import captioner
from prep.annotate.embed import embedder
from prep.annotate.evaluate import evaluate_dataset
from prep.annotate.function import BatchFunction, function_annotator
from prep.annotate.join import table_annotator
from prep.annotate.run import AnnotationResult, annotate_dataset
from prep.annotate.score import scorer
from prep.annotate.search import search_dataset
from prep.curate.rewrite import RewriteResult, rewrite_dataset
from prep.curate.select import SelectResult, select_dataset
from prep.curate.table import SampleTable
from prep.dataset.annotations import SCORE, embeddings
from prep.dataset.info import DatasetInfo
from prep.dataset.reader import DatasetReader
from prep.dataset.verify import verify_dataset
from prep.errors import DatasetError, UsageError
from prep.progress import Progress
from prep.report.page import write_report

Location = str | os.PathLike[str]


def open(out: Location) -> "BuiltDataset":
    """A built dataset's folder or URL. docs/annotating.md shows what can be done with it."""
    return BuiltDataset(out)


class BuiltDataset:
    """Each method takes its command's flags with underscores, and shows progress with `progress=True`.

    It is also the dataset's path, so it can be given to `prep.Loader`.
    """

    def __init__(self, out: Location) -> None:
        self._root = DatasetReader(out).store.root

    def __fspath__(self) -> str:
        return self._root

    def __repr__(self) -> str:
        return f"prep.open({self._root!r})"

    def __len__(self) -> int:
        return len(self._reader())

    @property
    def info(self) -> DatasetInfo:
        """What dataset.json holds."""
        return self._reader().info

    @property
    def table(self) -> pa.Table:
        """A row for each sample, with every column but the embeddings. Each use reads it again."""
        with closing(SampleTable(self._reader())) as table:
            return table.arrow()

    def embeddings(self, model: Location | None = None) -> np.ndarray:
        """The unit vectors that `embed` stored, `[samples, D]`, in the order of `table`."""
        return np.concatenate(
            list(embeddings(self._reader(), None if model is None else os.fspath(model))[1])
        )

    def embed(
        self, model: Location, *, name: str | None = None, progress: bool = False, **flags: Any
    ) -> AnnotationResult:
        return self._run(embedder(model, name), Progress(progress), flags)

    def score(
        self, model: Location, *, name: str = SCORE, progress: bool = False, **flags: Any
    ) -> AnnotationResult:
        return self._run(scorer(model, name), Progress(progress), flags)

    def caption(
        self,
        model: Location,
        *,
        prompt: str | None = None,
        frames: int = 8,
        max_tokens: int = 64,
        name: str = "generated_caption",
        batch_size: int = 4,
        progress: bool = False,
        **flags: Any,
    ) -> AnnotationResult:
        annotator = captioner(
            self._reader(), model, name, prompt=prompt, frames=frames, max_tokens=max_tokens
        )
        return self._run(annotator, Progress(progress), flags | {"batch_size": batch_size})

    def annotate(
        self,
        source: Location | BatchFunction,
        *,
        name: str | None = None,
        columns: Sequence[str] | None = None,
        prefix: str = "",
        encoding: str | None = None,
        progress: bool = False,
        **flags: Any,
    ) -> AnnotationResult:
        """Add the columns of a table's file, or of a function of a batch.

        The function gets a dict of `keys`, `frames` (a uint8 `[T, H, W, 3]` array for each sample),
        `captions` (a list for each) and `device`. It gives a value for each sample, or a dict of columns.
        """
        shown = Progress(progress)
        if isinstance(source, str | os.PathLike):
            chosen: dict[str, Any] = {"columns": columns, "prefix": prefix, "encoding": encoding}
            return self._run(table_annotator(self._reader(), source, shown, name, **chosen), shown, flags)
        if not callable(source):
            raise UsageError(f"annotate takes a table's file or a function, not {type(source).__name__}")
        if columns or prefix or encoding:
            raise UsageError("columns, prefix and encoding are for a table: a function's column has `name`")
        return self._run(function_annotator(source, name), shown, flags)

    def search(
        self, text: str, *, model: Location | None = None, top: int = 10, device: str | None = None
    ) -> list[dict[str, Any]]:
        """What `prep search --json` prints."""
        return search_dataset(self._reader(), text, model=model, top=top, device=device)

    def eval(
        self,
        model: Location,
        *,
        classify: str | None = None,
        template: str | None = None,
        batch_size: int = 16,
        device: str | None = None,
        precision: str = "float32",
        progress: bool = False,
    ) -> dict[str, dict[str, float]]:
        """What `prep eval --json` prints."""
        options = RunOptions(batch_size=batch_size, device=device, precision=precision)
        return evaluate_dataset(
            self._reader(), model, options, Progress(progress), classify=classify, template=template
        )

    def select(self, new: Location | None = None, **flags: Any) -> SelectResult:
        """Copy some samples into `new`. `keys` may also be a list of keys."""
        return select_dataset(self._root, new, **flags)

    def rewrite(self, new: Location, **flags: Any) -> RewriteResult:
        return rewrite_dataset(self._root, new, **flags)

    def report(self, output: Location | None = None, **flags: Any) -> str:
        """Gives the path of the page that it wrote."""
        return write_report(self._root, output, **flags)

    def verify(self) -> None:
        """Raises `DatasetError` with each problem."""
        if problems := list(verify_dataset(self._reader())):
            raise DatasetError("\n".join(problems))

    def _reader(self) -> DatasetReader:
        """The dataset may have grown since it was opened."""
        return DatasetReader(self._root)

    def _run(self, annotator: Annotator, progress: Progress, flags: dict[str, Any]) -> AnnotationResult:
        return annotate_dataset(self._reader(), annotator, RunOptions(**flags), progress)
