"""The options of `embed`, `score`, `caption`, `search` and `eval`, and of `annotate` with a function."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from prep.errors import UsageError
from prep.options import Flag, Options
from prep.values import Part

_Count = Annotated[int, Field(gt=0)]
_Texts = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda value: () if value is None else (value,) if isinstance(value, str) else value),
]
_Device = Annotated[str | None, Flag("cpu, cuda or cuda:N.", "NAME", "the GPU, if there is one")]
_BATCH = Flag("Samples given to the model at once.", "N")
_NAME = Flag("The column's name.", "NAME")


class ModelOptions(Options):
    """How a model is run."""

    batch_size: Annotated[_Count, _BATCH] = 16
    device: _Device = None
    precision: Annotated[
        Literal["auto", "float32", "bfloat16", "float16", "int8"],
        Flag("float32, bfloat16, float16, int8, or auto: the quickest that agrees with float32.", "TYPE"),
    ] = "auto"
    processor: Any = None  # for a model object that takes other tensors than the dataset's


class JobOptions(Options):
    """How the shards get their columns."""

    overwrite: Annotated[
        bool, Field(alias="replace"), Flag("Overwrite what something else wrote under this name.")
    ] = False
    part: Annotated[str, Flag("Do one of N parts, as a task of a job array.", "I/N")] = "0/1"
    engine: Annotated[Literal["local", "ray"], Flag("local or ray.", "NAME")] = "local"
    address: Annotated[str | None, Flag("The Ray cluster.", "HOST:PORT", "start one here")] = None
    workers: Annotated[_Count | None, Flag("Shards at once on Ray.", "N", "fill it")] = None

    @model_validator(mode="after")
    def _check_job(self) -> Self:
        Part.parse(self.part)
        if self.engine == "local" and (self.address or self.workers):
            raise UsageError("address and workers are for a Ray cluster: set engine to 'ray'")
        return self


class RunOptions(JobOptions, ModelOptions):
    limit: Annotated[
        _Count | None, Flag("A trial: show the values of the first N samples, and store nothing.", "N")
    ] = None

    @model_validator(mode="after")
    def _check_run(self) -> Self:
        if self.engine == "ray" and self.device not in (None, "cpu", "cuda"):
            raise UsageError(f"device is {self.device!r}; Ray assigns the GPUs, so it must be cpu or cuda")
        if self.limit and (self.engine != "local" or Part.parse(self.part).of > 1):
            raise UsageError("limit is for a trial in this process: leave out engine and part")
        return self


class EmbedOptions(RunOptions):
    name: Annotated[str | None, Flag("The column's name.", "NAME", "after the model")] = None
    captions: Annotated[_Texts, Flag("Embed this column's captions, and not the frames.", "COLUMN")] = ()


class ScoreOptions(RunOptions):
    name: Annotated[str, _NAME] = "score"
    captions: Annotated[_Texts, Flag("The columns of captions to score.", "COLUMN", "caption")] = ()


class CaptionOptions(RunOptions):
    batch_size: Annotated[_Count, _BATCH] = 4
    precision: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"],
        Flag("float32, bfloat16, float16, or auto: bfloat16 where it is quicker.", "TYPE"),
    ] = "auto"
    name: Annotated[str, _NAME] = "generated_caption"
    prompt: Annotated[
        str | None,
        Flag("What it is asked. {title} stands for that column.", "TEXT", "to describe it in one sentence"),
    ] = None
    frames: Annotated[_Count, Flag("The most frames that it is shown.", "N")] = 8
    max_tokens: Annotated[_Count, Flag("The most tokens that it writes.", "N")] = 64


class FunctionOptions(RunOptions):
    name: str | None = None
    version: str | None = None  # stands for the function's code and state, which are then not looked at
    resume: bool = False  # take the stored values for this function's own, whatever has changed


class TableOptions(JobOptions):
    on: Annotated[
        Literal["key", "source"] | None,
        Flag("The column to join on: key or source.", "COLUMN", "key, if the table has it"),
    ] = None
    columns: Annotated[
        _Texts,
        Field(alias="column", validation_alias=AliasChoices("columns", "column")),
        Flag("Take this column; repeat it.", "NAME", "take all"),
    ] = ()
    prefix: Annotated[str, Flag("Goes before each column's name.", "TEXT", "none")] = ""
    encoding: Annotated[str | None, Flag("The text's.", "NAME", "utf-8")] = None
    name: Annotated[str | None, Flag("Of its folder.", "NAME", "after the table")] = None


class SearchOptions(Options):
    top: Annotated[_Count, Flag("Samples to show.", "N")] = 10
    device: _Device = None
    processor: Any = None


class EvalOptions(ModelOptions):
    where: Annotated[str | None, Flag("Only the samples for which this SQL condition holds.", "EXPR")] = None
    classify: Annotated[str | None, Flag("Also classify among this column's labels.", "COLUMN")] = None
    template: Annotated[
        _Texts, Flag("A label goes at {}; repeat it.", "TEXT", '"a photo of {}", or "a video of {}"')
    ] = ()
    ranks: Annotated[str | None, Flag("Write each query's rank to this Parquet file.", "FILE")] = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.template and self.classify is None:
            raise UsageError("--template needs --classify, which names the column of labels")
        if self.ranks is not None and not self.ranks.endswith(".parquet"):
            raise UsageError(f"--ranks is {self.ranks!r}; its name must end in .parquet")
        return self


class BalanceOptions(Options):
    concepts: Annotated[
        str | None, Flag("A concept on each line, or a JSON list.", "FILE", "the captions' own words")
    ] = None
    encoding: Annotated[str, Flag("That file's encoding.", "NAME")] = "utf-8"
    cap: Annotated[
        Annotated[int, Field(gt=0, lt=2**63)] | None,
        Flag("The samples that a common concept keeps.", "T", "6% of matches are in rarer concepts"),
    ] = None
    captions: Annotated[_Texts, Flag("A column of captions to match; repeat it.", "COLUMN", "caption")] = ()
    name: Annotated[str, _NAME] = "balance"

    @model_validator(mode="after")
    def _check_encoding(self) -> Self:
        try:
            "".encode(self.encoding)
        except LookupError as error:
            raise UsageError(str(error)) from None
        return self
