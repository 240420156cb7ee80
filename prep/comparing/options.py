"""The options of `compare`."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from prep.errors import UsageError
from prep.options import Flag, Options

# Neither was trained on pairs of pictures and text, so neither shares the taste of a model that scored them.
MODEL, TEXT_MODEL = "facebook/dinov2-small", "sentence-transformers/all-MiniLM-L6-v2"

_Count = Annotated[int, Field(gt=0)]
_Each = Annotated[
    tuple[str, ...], BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)
]


class CompareOptions(Options):
    test: Annotated[str, Flag("The dataset or view to measure on.", "TEST")]
    model: Annotated[str, Flag("Embeds the frames.", "ID")] = MODEL
    text_model: Annotated[str, Flag("Embeds the captions.", "ID")] = TEXT_MODEL
    weights: Annotated[
        _Each, Flag("As the loader's. Give one for all selections, or one for each.", "EXPR")
    ] = ()
    distinct: Annotated[
        _Each, Flag("The same. caption is a sample's first, and key asks for nothing.", "EXPR")
    ] = ()
    sweep: Annotated[str | None, Flag("Also try the best shares of the first selection by this.", "EXPR")] = (
        None
    )
    share: Annotated[
        tuple[Annotated[float, Field(gt=0, lt=1)], ...],
        Flag("A share for --sweep; repeat it.", "S", "0.9 to 0.3"),
    ] = ()
    seeds: Annotated[int, Field(ge=2, le=100), Flag("Runs of each selection.", "N")] = 3
    seed: Annotated[int, Field(ge=0, lt=2**31), Flag("That of the first run.", "N")] = 0
    steps: Annotated[_Count, Flag("In every run.", "N")] = 300
    batch_size: Annotated[int, Field(ge=2), Flag("Samples in a step.", "N")] = 256
    samples: Annotated[
        int, Field(ge=2), Flag("All selections are thinned alike until none has more.", "N")
    ] = 20_000
    device: Annotated[
        str | None, Flag("For embedding: cpu, cuda or cuda:N.", "NAME", "the GPU, if there is one")
    ] = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.share and self.sweep is None:
            raise UsageError("--share needs --sweep, which says what ranks the samples")
        return self

    @property
    def shares(self) -> list[float]:
        return sorted(set(self.share) or {0.9, 0.8, 0.7, 0.5, 0.3}, reverse=True) if self.sweep else []
