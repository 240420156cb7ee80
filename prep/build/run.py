"""`build_dataset`, and the checked request that it and `prep build` are made of."""

import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Self

from prep.build.execution import Execution
from prep.build.pool import ForkServer
from prep.errors import PrepError

if TYPE_CHECKING:
    from prep.build.dry_run import Preview
    from prep.build.engine import Engine
    from prep.dataset.info import DatasetInfo
    from prep.manifest.manifest import Manifest
    from prep.recipe import Recipe
    from prep.text.tokenizer import Tokenizer

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class BuildResult:
    dataset: "DatasetInfo | None"  # what dataset.json holds; None while other parts are still building
    built: int  # samples that this call wrote
    seconds: float


def build_dataset(
    source: Location,
    out: Location,
    recipe: "Recipe | Location" = "default",
    *,
    progress: bool = False,
    **flags: Any,
) -> BuildResult:
    """Build the rows of `source` into the dataset `out`, or carry on with a build that was stopped.

    `recipe` is a `Recipe`, a shipped recipe's name or a TOML file. `flags` are those of `prep build` with
    underscores (`media_root="videos"`, `workers=4`), and any key of a recipe. Raises `UsageError` for a wrong
    argument, and `PrepError` when the build fails.
    """
    with Request.open(source, recipe, **flags) as request:
        return request.build(out, progress=progress)


@dataclass(frozen=True)
class Request:
    manifest: "Manifest"
    recipe: "Recipe"
    tokenizer: "Tokenizer"
    execution: Execution
    engine: "Engine"
    started: float

    @classmethod
    @contextmanager
    def open(cls, source: Location, recipe: "Recipe | Location", /, **flags: Any) -> Iterator[Self]:
        """Everything that can be wrong with the arguments is found here, before any work."""
        started = time.monotonic()
        flags = {name: os.fspath(v) if isinstance(v, os.PathLike) else v for name, v in flags.items()}
        execution = Execution(**_take(flags, Execution))
        # The other imports come after this, so that the workers' own run meanwhile.
        with closing(ForkServer()) as server:
            from prep.build.engine import open_engine
            from prep.manifest.open import open_manifest
            from prep.manifest.options import ManifestOptions
            from prep.recipe import Recipe
            from prep.text.pretrained import load_pretrained

            options = ManifestOptions(**_take(flags, ManifestOptions))
            chosen = (recipe if isinstance(recipe, Recipe) else Recipe.load(recipe, **flags)).replace(**flags)
            chosen, tokenizer = load_pretrained(chosen)
            manifest = open_manifest(source, options)
            with closing(open_engine(execution, server)) as engine:
                yield cls(manifest, chosen, tokenizer, execution, engine, started)

    def build(self, out: Location, *, progress: bool) -> BuildResult:
        from prep.build.driver import Driver
        from prep.build.identity import Settings
        from prep.dataset.store import Store
        from prep.progress import Progress

        device, fingerprint = self.execution.device, self.tokenizer.fingerprint
        decoder = self.engine.choose_decoder(self.execution.decoder, device)
        settings = Settings(recipe=self.recipe, tokenizer=fingerprint, decoder=decoder, device=device)
        driver = Driver(
            Store(out),
            self.manifest,
            settings,
            self.tokenizer,
            self.execution,
            self.engine,
            Progress(progress),
        )
        try:
            return BuildResult(driver.run(), driver.built, time.monotonic() - self.started)
        except OSError as error:
            raise PrepError(
                f"cannot use {error.filename or os.fspath(out)}: {error.strerror or error}."
                " Once that is mended, the same command carries on"
            ) from error

    def preview(self) -> "Preview":
        from prep.build.dry_run import preview

        return preview(self.manifest, self.recipe, self.tokenizer, self.engine, self.execution)


def _take(flags: dict[str, Any], kind: Any) -> dict[str, Any]:
    return {field.name: flags.pop(field.name) for field in fields(kind) if field.name in flags}
