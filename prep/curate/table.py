"""All of a dataset's per-sample tables, with its scores, as one table to ask questions of."""

import tempfile
from pathlib import Path
from typing import Any

import duckdb
import pyarrow.parquet as pq

from prep.dataset.annotations import SCORE, Annotation
from prep.dataset.reader import DatasetReader
from prep.dataset.table import SampleRow
from prep.errors import UsageError


class SampleTable:
    """`samples` has the columns of `SampleRow`, `score`, and `number`, which counts through all shards."""

    def __init__(self, reader: DatasetReader) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="prep-")
        folder, shards = Path(self._folder.name), reader.info.shards
        self._database = duckdb.connect(config={"temp_directory": str(folder / "spill")})
        self._database.execute("SET enable_progress_bar = false")
        models = []
        for shard, origin, scores in Annotation(reader.store, SCORE).stored(shards):
            pq.write_table(scores, folder / f"{shard.stem}.scores")
            models.append(origin["model"])
        self.model = models[0] if len(models) == len(shards) and len(set(models)) == 1 else None
        self._partly_scored = bool(models)
        for shard in shards:
            (folder / f"{shard.stem}.table").write_bytes(
                reader.read_checked(shard.table_file, shard.table_sha256)
            )
        files = {kind: [str(folder / f"{s.stem}.{kind}") for s in shards] for kind in ("table", "scores")}
        select = "CREATE TABLE samples AS SELECT row_number() OVER () - 1 AS number, t.*"
        if self.model:
            self._database.execute(
                f"{select}, s.score FROM read_parquet($table) t POSITIONAL JOIN read_parquet($scores) s",
                files,
            )
        else:
            self._database.execute(f"{select} FROM read_parquet(?) t", [files["table"]])
        # A --where expression is about this table, and has no business with files or extensions.
        self._database.execute("SET enable_external_access = false; SET lock_configuration = true")

    def close(self) -> None:
        self._database.close()
        self._folder.cleanup()

    def query(self, sql: str, *parameters: object) -> Any:
        return self._database.execute(sql, parameters)

    def numbers_where(self, expression: str | None) -> Any:
        """The rising numbers of the samples for which an SQL condition holds."""
        samples = self._database.table("samples")
        try:
            if expression is not None:
                condition = duckdb.SQLExpression(expression)
                if (kind := str(samples.select(condition).types[0])) != "BOOLEAN":
                    raise UsageError(f"--where {expression!r} gives {kind}, not true or false")
                samples = samples.filter(condition)
            return samples.select("number").order("number").fetchnumpy()["number"]
        except duckdb.Error as error:
            cause = str(error).splitlines()[0]
            if '"score"' in cause.lower() and not self.model:
                state = (
                    "not every shard has scores from one model" if self._partly_scored else "it has no scores"
                )
                raise UsageError(f"--where uses score, but {state}: run `prep score` first") from None
            columns = ", ".join([*SampleRow._fields, *["score"] * bool(self.model)])
            raise UsageError(
                f"--where {expression!r}: {cause} The columns are {columns}; text goes in single quotes"
            ) from None
