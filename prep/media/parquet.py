"""Media in a cell of a Parquet file."""

import json
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any, NamedTuple

from prep.errors import MediaError, Reason, UsageError
from prep.media.store import Store

_BATCH_BYTES = 8 << 20


class ParquetCell(NamedTuple):
    column: str  # the path of a binary column, such as `image.bytes`
    group: int
    row: int  # in its row group
    name: str  # with an extension that says whether it is a still
    path: str | None = None  # the `path` beside its bytes, which names a file when they are null
    checksum: int | None = None  # of the row's other cells, which shows a file that was written anew
    file_size: int = 0  # the bytes in its file's row groups, which tell two files of one name apart

    @property
    def size(self) -> int:
        return 0


def parquet_file(file: IO[bytes]) -> Any:
    """Columns are read a page at a time, since one row group of videos can be gigabytes."""
    from pyarrow.parquet import ParquetFile  # a build from other sources starts sooner without it

    return ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)


def binary_leaves(parquet: Any) -> dict[str, bool]:
    """The path of each column that has none inside it, and whether it holds bytes."""
    return {
        leaf.path: leaf.physical_type.endswith("BYTE_ARRAY") and leaf.logical_type.type == "NONE"
        for leaf in parquet.schema
    }


def text_columns(parquet: Any, media: str) -> list[str]:
    """The columns without bytes, and the `path` beside the media's bytes."""
    is_binary = binary_leaves(parquet)
    texts = [
        top
        for top in parquet.schema_arrow.names
        if not any(holds and f"{path}.".startswith(f"{top}.") for path, holds in is_binary.items())
    ]
    return texts + [path for path in [f"{media}.path"] if path in is_binary]


def row_checksum(row: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(row, default=str).encode())


@contextmanager
def parquet_errors() -> Iterator[None]:
    from pyarrow import ArrowException

    try:
        yield
    except FileNotFoundError:
        raise MediaError(Reason.MISSING, "no such file") from None
    except (ArrowException, OSError, ValueError, IndexError, OverflowError) as error:
        # Arrow raises OSError for damage too, but without a number.
        if getattr(error, "errno", None) or isinstance(error, UsageError):
            raise MediaError(Reason.UNREADABLE, getattr(error, "strerror", None) or str(error)) from None
        cause = str(error).partition("\n")[0]
        raise MediaError(Reason.DAMAGED, f"the file is damaged or cut short: {cause}") from None


class CellReader:
    """Cells that are asked for in their order cost one read of each row group.

    With `recheck`, a cell is refused unless the rest of its row is as it was planned.
    """

    def __init__(self, recheck: bool = False) -> None:
        self._recheck, self._checksums = recheck, list[int]()
        self._stack = ExitStack()
        self._location: str | None = None
        self._group: tuple[str, str, int] | None = None
        self._cells: Iterator[Any] = iter(())
        self._row = 0
        self._error: MediaError | None = None

    def read(self, location: str, cell: ParquetCell) -> bytes | MediaError | None:
        """None for a cell that is null."""
        if self._group != (group := (location, cell.column, cell.group)) or cell.row < self._row:
            self._group, self._cells, self._row, self._error = group, self._read_group(*group), 0, None
        try:
            while not self._error:
                value, self._row = next(self._cells), self._row + 1
                if self._row > cell.row:
                    if self._recheck and cell.checksum not in (None, self._checksums[cell.row]):
                        return MediaError(Reason.DAMAGED, "the file has changed, and has another row here")
                    return value.as_py()
        except MediaError as error:
            self._error = error
        return self._error

    def close(self) -> None:
        self._location = None
        self._stack.close()

    def _read_group(self, location: str, column: str, group: int) -> Iterator[Any]:
        with parquet_errors():
            if location != self._location:
                self.close()
                self._file = parquet_file(self._stack.enter_context(Store(location).open("")))
                self._location = location
            facts = self._file.metadata.row_group(group)
            if self._recheck:
                wanted = text_columns(self._file, column.removesuffix(".bytes"))
                texts = self._file.read_row_group(group, wanted, use_threads=False).to_batches(256)
                self._checksums = [row_checksum(row) for batch in texts for row in batch.to_pylist()]
            rows = max(_BATCH_BYTES * facts.num_rows // max(facts.total_byte_size, 1), 1)
            for batch in self._file.iter_batches(rows, [group], [column], use_threads=False):
                cells = batch.column(0)
                yield from cells.flatten()[0] if cells.type.num_fields else cells
            raise ValueError("its row group has fewer rows than when it was planned")
