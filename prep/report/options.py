"""The options of `prep report`."""

from typing import Annotated, Self

from pydantic import model_validator

from prep.options import Flag, Options


class ReportOptions(Options):
    where: Annotated[str | None, Flag('Only these samples, as in "motion > 0.01".', "SQL")] = None
    sort: Annotated[str | None, Flag('Show the lowest first, or as in "score desc" the highest.', "SQL")] = (
        None
    )
    samples: Annotated[int, Flag("Samples to show in the last section.", "N")] = 24
    seed: Annotated[int, Flag("Draws the samples that are shown.", "N")] = 0
    not_in: Annotated[
        tuple[str, ...] | str, Flag("Show the matches with this test set. May be repeated.", "OTHER")
    ] = ()
    similar: Annotated[
        float | str | None, Flag("Samples whose embeddings are this close are copies too.", "COSINE|auto")
    ] = None
    model: Annotated[str | None, Flag("Whose embeddings, if there are several.", "FOLDER|ID")] = None
    compare: Annotated[str | None, Flag("Draw what `prep compare --json` wrote.", "FILE")] = None

    @model_validator(mode="after")
    def _fits_a_page(self) -> Self:
        if not 0 <= self.samples <= 1000:
            raise ValueError(f"--samples is {self.samples}; it must be from 0 to 1000")
        return self
