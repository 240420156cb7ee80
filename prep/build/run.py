"""`build_dataset`, which is what `prep build` calls."""

import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from prep.build.engine import open_engine
from prep.build.execution import Execution, Part
from prep.errors import PrepError

if TYPE_CHECKING:
    from prep.recipe import Recipe
    from prep.shards.info import DatasetInfo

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
    media_root: Location | None = None,
    layout: str | None = None,
    media_column: str | None = None,
    caption_column: str | None = None,
    start_column: str | None = None,
    end_column: str | None = None,
    encoding: str | None = None,
    split: str | None = None,
    limit: int | None = None,
    merge_cues: float | None = None,
    language: str | None = None,
    decoder: Literal["pyav", "torchcodec", "vali"] | None = None,
    device: str = "cpu",
    workers: int | None = None,
    engine: Literal["local", "ray"] = "local",
    address: str | None = None,
    part: str = "0/1",
    timeout: float = 300,
    max_memory: float = 8,
    max_rejected: float | None = None,
    download: bool = False,
    connections: int = 16,
    max_download: float = 4,
    append: bool = False,
    retry_rejected: bool = False,
    progress: bool = False,
) -> BuildResult:
    """Build the rows of `source` into the dataset `out`, or carry on with a build that was stopped.

    `recipe` is a `Recipe`, a shipped recipe's name or a TOML file. The other arguments are the flags of
    `prep build`. Raises `UsageError` for a wrong argument, and `PrepError` when the build fails.
    """
    started = time.monotonic()
    execution = Execution(
        workers=workers,
        engine=engine,
        address=address,
        part=Part.parse(part),
        timeout=timeout,
        max_memory=max_memory,
        max_rejected=max_rejected,
        download=download,
        connections=connections,
        max_download=max_download,
        append=append,
        retry_rejected=retry_rejected,
    )
    with closing(open_engine(execution)) as running, _explaining_storage(out):
        # Imported only now, so that the workers' own imports run meanwhile.
        from prep.build.driver import Driver
        from prep.build.identity import Settings
        from prep.build.progress import Progress
        from prep.manifest.open import open_manifest
        from prep.manifest.options import ManifestOptions
        from prep.recipe import Recipe
        from prep.shards.store import Store
        from prep.text.pretrained import load_pretrained

        options = ManifestOptions(
            media_root=None if media_root is None else os.fspath(media_root),
            layout=layout,
            media_column=media_column,
            caption_column=caption_column,
            start_column=start_column,
            end_column=end_column,
            encoding=encoding,
            split=split,
            limit=limit,
            merge_cues=merge_cues,
            language=language,
        )
        recipe, tokenizer = load_pretrained(recipe if isinstance(recipe, Recipe) else Recipe.load(recipe))
        manifest = open_manifest(source, options)
        chosen = running.choose_decoder(decoder, device)
        settings = Settings(recipe=recipe, tokenizer=tokenizer.fingerprint, decoder=chosen, device=device)
        driver = Driver(Store(out), manifest, settings, tokenizer, execution, running, Progress(progress))
        return BuildResult(driver.run(), driver.built, time.monotonic() - started)


@contextmanager
def _explaining_storage(out: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PrepError(
            f"cannot use {error.filename or os.fspath(out)}: {error.strerror or error}."
            " Once that is mended, the same command carries on"
        ) from error
