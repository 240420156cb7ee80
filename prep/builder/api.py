"""`build_dataset`, and the checked request that it and `prep build` are made of."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from prep.builder.execution import TASK_MODULE, Execution
from prep.engines.engine import Engine, open_engine, open_local
from prep.errors import PrepError, UsageError
from prep.manifest.options import ManifestOptions
from prep.options import divide
from prep.recipe import Recipe

if TYPE_CHECKING:
    from prep.builder.dry_run import Preview
    from prep.dataset.info import DatasetInfo
    from prep.manifest.manifest import Manifest
    from prep.text.tokenizer import Tokenizer

Location = str | os.PathLike[str]
Source = Location | Iterable[Any]


@dataclass(frozen=True)
class BuildResult:
    dataset: "DatasetInfo | None"  # what dataset.json holds; None while other parts are still building
    built: int  # samples that this call wrote
    seconds: float
    notes: tuple[str, ...] = ()  # what the command would print beside its summary


def build_dataset(
    source: Source,
    out: Location,
    recipe: Recipe | Location = "default",
    *,
    progress: bool = False,
    **flags: Any,
) -> BuildResult:
    """Build the rows of `source` into the dataset `out`, or carry on with a build that was stopped.

    `source` is what `prep build` takes, or the rows themselves: dicts, a pandas or Arrow table, or a
    `datasets.Dataset`, whose media are paths, bytes, `{"bytes", "path"}` or Pillow images.
    `recipe` is a `Recipe`, a shipped recipe's name or a TOML file. `flags` are those of `prep build` with
    underscores (`media_root="videos"`, `workers=4`), and any key of a recipe. Raises `UsageError` for a wrong
    argument, and `PrepError` when the build fails.
    """
    with BuildRequest.open(source, recipe, **flags) as request:
        return request.build(out, progress=progress)


@dataclass(frozen=True)
class BuildRequest:
    manifest: "Manifest"
    recipe: Recipe
    tokenizer: "Tokenizer"
    execution: Execution
    engine: Engine
    started: float

    @classmethod
    @contextmanager
    def open(cls, source: Source, recipe: Recipe | Location, /, **flags: Any) -> Iterator[Self]:
        """Everything that can be wrong with the arguments is found here, before any work."""
        started = time.monotonic()
        running, reading, flags = divide(flags, Execution, ManifestOptions, Recipe)
        execution, options = Execution(**running), ManifestOptions(**reading)
        # The other imports come after this, so that the workers' own run meanwhile.
        with closing(open_local(TASK_MODULE)) as server:
            from prep.manifest.open import open_manifest
            from prep.text.pretrained import load_pretrained

            chosen = (recipe if isinstance(recipe, Recipe) else Recipe.load(recipe, **flags)).replace(**flags)
            chosen, tokenizer = load_pretrained(chosen)
            manifest = open_manifest(source, options)
            with closing(
                open_engine(execution.engine, execution.address, server, execution.workers)
            ) as engine:
                yield cls(manifest, chosen, tokenizer, execution, engine, started)

    def build(self, out: Location, *, progress: bool) -> BuildResult:
        from prep.builder.pipeline import Pipeline
        from prep.builder.plan.identity import DatasetSettings
        from prep.media.store import Store
        from prep.progress import Progress

        settings = DatasetSettings(
            recipe=self.recipe,
            tokenizer=self.tokenizer.fingerprint,
            decoder=self._decoder(),
            device=self.execution.device,
        )
        shown = Progress(progress)
        pipeline = Pipeline(self.manifest, settings, self.tokenizer, self.execution, self.engine, shown)
        try:
            info = pipeline.run(Store(out))
        except OSError as error:
            raise PrepError(
                f"cannot use {error.filename or os.fspath(out)}: {error.strerror or error}."
                " Once that is mended, the same command carries on"
            ) from error
        return BuildResult(info, pipeline.built, time.monotonic() - self.started, tuple(shown.notes))

    def preview(self) -> "Preview":
        from prep.builder.dry_run import preview

        return preview(self.manifest, self.recipe, self.tokenizer, self.engine, self.execution)

    def _decoder(self) -> str:
        from prep.video.decode import choose_decoder, decoder_for

        decoder, device = self.execution.decoder, self.execution.device
        if self.execution.engine == "local" or device == "cpu":
            return choose_decoder(decoder, device)
        if device != "cuda":
            raise UsageError(f"device is {device!r}; Ray assigns the GPUs, so it must be cpu or cuda")
        return decoder_for(decoder, device)  # the GPUs may all be on other nodes
