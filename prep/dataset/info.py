"""What `dataset.json` holds, and where a shard's files are."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from prep.recipe import Recipe

FORMAT_VERSION = 3  # what is written; every earlier one is read
INFO_FILE = "dataset.json"
REJECTED_FILE = "rejected.jsonl"
PAIRS_FILE = "pairs.parquet"
# The file that shows a folder to be the work of each command that makes datasets.
MARKS = {
    "build": "plan/made-by-prep",
    "select": "unfinished-selection",
    "rewrite": "unfinished-rewrite",
    "merge": "unfinished-merge",
}
# The folder of each of a shard's three files, and the form of their names.
SHARD_FOLDERS = {"shards": r"\d{6,}\.tar", "indexes": r"\d{6,}\.npy", "tables": r"\d{6,}\.parquet"}


def shard_name(number: int) -> str:
    return f"{number:06d}.tar"


def shard_files(number: int) -> tuple[str, str, str]:
    """A shard's tar, index and table."""
    return f"shards/{shard_name(number)}", f"indexes/{number:06d}.npy", f"tables/{number:06d}.parquet"


class _Model(BaseModel):
    # Unknown keys are ignored, so that later releases can add some within one format version.
    model_config = ConfigDict(frozen=True, defer_build=True)


class ShardInfo(_Model):
    name: Annotated[str, Field(pattern=r"^\d+\.tar$")]
    samples: Annotated[int, Field(gt=0)]
    bytes: int
    sha256: str
    index_sha256: str
    table_sha256: str

    def model_post_init(self, _: Any) -> None:
        # Every field is required, so all shards can share this set, which is a third of a shard's memory.
        object.__setattr__(self, "__pydantic_fields_set__", _SHARD_FIELDS)

    @property
    def stem(self) -> str:
        return self.name.removesuffix(".tar")

    @property
    def tar_file(self) -> str:
        return shard_files(int(self.stem))[0]

    @property
    def index_file(self) -> str:
        return shard_files(int(self.stem))[1]

    @property
    def table_file(self) -> str:
        return shard_files(int(self.stem))[2]


_SHARD_FIELDS = set(ShardInfo.model_fields)


class Counts(_Model):
    """A row that is cut into several clips counts in `captions` or `rejected` once for each clip."""

    rows: int = 0
    unselected: int = 0  # rows left out on purpose
    samples: int = 0
    captions: int = 0  # in all samples
    uncaptioned: int = 0  # samples
    rejected: int = 0  # lines of rejected.jsonl
    reasons: dict[str, int] = {}
    tokens: int = 0  # of all captions, with bos and eos
    unknown_tokens: int = 0
    cut_captions: int = 0
    cpu_fallbacks: int = 0  # samples that a GPU's decoder did not take
    cpu_fallback_reasons: dict[str, int] = {}


class Parent(_Model):
    """Where a view's samples are. The path from the view finds a parent that was moved along with it."""

    location: str
    relative: str | None = None


class DatasetInfo(_Model):
    format_version: int = FORMAT_VERSION
    recipe: Recipe
    decoder: str
    device: str
    versions: dict[str, str]
    counts: Counts
    history: list[str] = []  # the commands that led to it, oldest first
    selection: dict[str, Any] = {}  # how `select`, `rewrite` or `merge` made it from other datasets
    view: Parent | None = None
    files: dict[str, str] = {}  # the sha256 of config.json, the tokenizer's files and the other lists
    shards: list[ShardInfo]
