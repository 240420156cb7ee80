"""The options of `prep select`, `prep rewrite` and `prep merge`."""

from typing import Annotated, Any, Literal, Self

from pydantic import PositiveInt, model_validator

from prep.options import Flag, Options


class _Recorded(Options):
    def given(self) -> dict[str, Any]:
        """Those that differ from their defaults, for `dataset.json`."""
        values = {name: getattr(self, name) for name in type(self).model_fields}
        if not isinstance(values.get("keys"), str | None):
            values["keys"] = "a list"
        fields = type(self).model_fields
        return {name: value for name, value in values.items() if value != fields[name].default}


class SelectOptions(_Recorded):
    """The steps, in the order in which they run."""

    keys: Annotated[Any, Flag("Keep the samples that a file lists, or a dataset has.", "FILE|DATASET")] = None
    where: Annotated[str | None, Flag('Such as "score > 0.2 and motion > 0.01".', "SQL")] = None
    captions_where: Annotated[
        str | None, Flag("Keep single captions; `caption` and `score` are each one's own.", "SQL")
    ] = None
    best_captions: Annotated[int | None, Flag("Keep a sample's N captions with the best score.", "N")] = None
    not_in: Annotated[
        tuple[str, ...] | str,
        Flag("Drop what this dataset has too, and copies of it. May be repeated.", "OTHER"),
    ] = ()
    dedup: Annotated[bool, Flag("Keep one of each group of copies.")] = False
    similar: Annotated[
        float | str | None, Flag("Samples whose embeddings are this close are copies too.", "COSINE|auto")
    ] = None
    model: Annotated[str | None, Flag("Whose embeddings, if there are several.", "FOLDER|ID")] = None
    cap: Annotated[int | None, Flag("Keep at most N for each value of --per.", "N")] = None
    per: Annotated[str | None, Flag("Such as source, or a column of labels.", "SQL")] = None
    top: Annotated[float | None, Flag("Keep this share, the highest by --by.", "SHARE")] = None
    by: Annotated[str | None, Flag("Higher is better: score, or -motion.", "SQL")] = None
    split: Annotated[
        Literal["train", "val"] | None,
        Flag("One side of a split. A picture or video, or its copy, is never on both.", "train|val"),
    ] = None
    split_by: Annotated[
        str | None, Flag("Samples that agree in this stay together, for --split and --not-in.", "SQL")
    ] = None
    val_share: Annotated[float | None, Flag("The share in val.", "SHARE", "0.1")] = None
    seed: Annotated[int | None, Flag("Draws the split.", "N", "0")] = None
    view: Annotated[bool, Flag("Store only which samples were chosen, and copy no shard.")] = False
    dry_run: Annotated[bool, Flag("Count what each step drops, and write nothing.")] = False

    @property
    def others(self) -> tuple[str, ...]:
        return (self.not_in,) if isinstance(self.not_in, str) else self.not_in

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.split is None and (self.val_share is not None or self.seed is not None):
            raise ValueError("--val-share and --seed need --split train or --split val")
        if self.split_by is not None and not (self.split or self.not_in):
            raise ValueError("--split-by needs --split or --not-in")
        if self.val_share is not None and not 0 < self.val_share < 1:
            raise ValueError(f"--val-share is {self.val_share:g}; it must be between 0 and 1")
        if self.top is not None and not 0 < self.top <= 1:
            raise ValueError(f"--top is {self.top:g}; it must be a share above 0 and up to 1, such as 0.3")
        if self.top is not None and self.by is None:
            raise ValueError("--top needs --by, to say what ranks the samples")
        if (self.cap is None) != (self.per is None):
            raise ValueError("--cap and --per go together, as in --cap 100 --per label")
        for flag, count in (("--cap", self.cap), ("--best-captions", self.best_captions)):
            if count is not None and count < 1:
                raise ValueError(f"{flag} is {count}; it must be at least 1")
        if self.by is not None and not (self.ranks_samples or self.best_captions):
            raise ValueError("--by ranks for --top, --cap, --dedup or --best-captions, and none is given")
        if self.similar is not None and not (self.dedup or self.not_in):
            raise ValueError("--similar needs --dedup or --not-in")
        if not (self.keys is None or hasattr(self.keys, "__iter__")):
            raise ValueError(f"keys is {self.keys!r:.80}; it must be a file, a dataset or a list of keys")
        return self

    @property
    def ranks_samples(self) -> bool:
        return bool(self.top or self.cap or self.dedup)


class RewriteOptions(_Recorded):
    captions: Annotated[
        tuple[str, ...] | str,
        Flag("Columns of text that become the captions. `caption` is the present ones.", "COLUMN ..."),
    ] = ()
    tokenizer: Annotated[str | None, Flag("Tokenize with this one.", "FOLDER|ID")] = None
    context_length: Annotated[int | None, Flag("Tokens in a caption's row.", "N")] = None

    @property
    def columns(self) -> list[str]:
        return [self.captions] if isinstance(self.captions, str) else list(self.captions)

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if not self.given():
            raise ValueError("there is nothing to change: give --captions, --tokenizer or --context-length")
        return self


class MergeOptions(_Recorded):
    shard_size: Annotated[PositiveInt | None, Flag("Samples in a shard.", "N", "the first dataset's")] = None
    allow_leaks: Annotated[bool, Flag("Also take what a split or --not-in kept out of one of them.")] = False
