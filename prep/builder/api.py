"""`build_dataset`, and the checked request that it and `prep build` are made of."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from prep.builder.execution import TASK_MODULE, Execution
from prep.engines.open import open_engine
from prep.engines.pool import open_local
from prep.errors import PrepError, UsageError
from prep.manifest.options import ManifestOptions
from prep.options import divide
from prep.recipe import Recipe

if TYPE_CHECKING:
    from prep.builder.context import Context
    from prep.dataset.info import DatasetInfo

Location = str | os.PathLike[str]
Source = Location | Iterable[Any]


@dataclass(frozen=True)
class BuildResult:
    dataset: "DatasetInfo | None"  # what dataset.json holds; None while other parts are still building
    built: int  # samples that this call wrote
    seconds: float
    notes: tuple[str, ...] = ()  # what the command would print beside its summary

    def __repr__(self) -> str:
        counts = self.dataset and self.dataset.counts
        total = f"; the dataset has {counts.samples:,}, and {counts.rejected:,} rejections" if counts else ""
        return "\n".join([f"Built {self.built:,} samples in {self.seconds:.1f} s{total}.", *self.notes])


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
    with BuildRequest.open(source, recipe, progress=progress, **flags) as request:
        return request.build(out)


@dataclass(frozen=True)
class BuildRequest:
    context: "Context"
    started: float

    @classmethod
    @contextmanager
    def open(
        cls, source: Source, recipe: Recipe | Location, /, *, progress: bool = False, **flags: Any
    ) -> Iterator[Self]:
        """Everything that can be wrong with the arguments is found here, before any work."""
        started = time.monotonic()
        running, reading, settings = divide(flags, Execution, ManifestOptions, Recipe)
        execution, options = Execution(**running), ManifestOptions(**reading)
        # The other imports come after this, so that the workers' own run meanwhile.
        with closing(open_local(TASK_MODULE)) as server:
            from prep.builder.context import Context
            from prep.builder.plan.identity import DatasetSettings
            from prep.manifest.open import open_manifest
            from prep.progress import Progress
            from prep.text.pretrained import load_for_build

            asked = (recipe if isinstance(recipe, Recipe) else Recipe.load(recipe, **settings)).replace(
                **settings
            )
            chosen, tokenizer, video_frames = load_for_build(asked)
            manifest = open_manifest(source, options)
            shared = DatasetSettings(
                recipe=chosen,
                tokenizer=tokenizer.fingerprint,
                decoder=_decoder(execution),
                device=execution.device,
            )
            line = _command(source, recipe, options, asked, settings, execution.append)
            with closing(
                open_engine(execution.engine, execution.address, server, execution.workers)
            ) as engine:
                parts = manifest, shared, video_frames, line, tokenizer, execution, engine, Progress(progress)
                yield cls(Context(*parts), started)

    def build(self, out: Location) -> BuildResult:
        from prep.builder.pipeline import run_pipeline
        from prep.builder.plan.inherited import adopt
        from prep.dataset.lock import locked
        from prep.media.store import Store

        store, execution, progress = Store(out), self.context.execution, self.context.progress
        try:
            adopt(store, execution.append, progress)
            with locked(store, "build", progress, execution.own_part) as lock:
                info, built = run_pipeline(replace(self.context, scratch=str(lock.scratch)), lock)
        except OSError as error:
            raise PrepError(
                f"cannot use {error.filename or os.fspath(out)}: {error.strerror or error}."
                " Once that is mended, the same command carries on"
            ) from error
        return BuildResult(info, built, time.monotonic() - self.started, tuple(progress.notes))


def _decoder(execution: Execution) -> str:
    from prep.video.decode import choose_decoder, decoder_for

    decoder, device = execution.decoder, execution.device
    if execution.engine == "local" or device == "cpu":
        return choose_decoder(decoder, device)
    if device != "cuda":
        raise UsageError(f"device is {device!r}; Ray assigns the GPUs, so it must be cpu or cuda")
    return decoder_for(decoder, device)  # the GPUs may all be on other nodes


def _command(
    source: Source,
    recipe: Recipe | Location,
    options: ManifestOptions,
    asked: Recipe,
    given: Any,
    append: bool,
) -> str:
    """The dataset's record of this build. It leaves out how the build was run, which changes no byte."""
    from prep.dataset.history import command

    is_named = not isinstance(recipe, Recipe)
    flags = {"config": recipe} if is_named and recipe != "default" else {}
    flags |= options.model_dump(exclude_defaults=True)
    flags |= asked.model_dump(include=set(given) if is_named else None, exclude_defaults=not is_named)
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "ROWS"
    return command("build", [name, "OUT"], flags | {"append": append or None})
