"""Reading a built dataset, with every byte checked against its checksum."""

import hashlib
import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from zlib import crc32

import numpy as np
from pydantic import ValidationError

from prep.dataset.info import FORMAT_VERSION, INFO_FILE, REJECTED_FILE, DatasetInfo, ShardInfo
from prep.dataset.store import Store
from prep.dataset.table import SampleRow, decode_table
from prep.errors import DatasetError, Reason, UsageError
from prep.values import Rejection

_CHUNK = 8 << 20


class DatasetReader:
    """Opening reads `dataset.json` alone. Keeps no file open and caches nothing, so it pickles and forks."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.store = Store(location)
        self.info = self._read_info()

    def index(self, shard: ShardInfo) -> np.ndarray:
        """A record for each sample: `key` (bytes), and the `offset`, `size` and `crc32` of its members."""
        return np.load(io.BytesIO(self.read_checked(shard.index_file, shard.index_sha256)))

    def table(self, shard: ShardInfo) -> list[SampleRow]:
        return decode_table(self.read_checked(shard.table_file, shard.table_sha256), SampleRow)

    def read_sample(self, shard: ShardInfo, entry: np.void) -> bytes:
        """The packed sample of one record of the index; `split_sample` gives its members."""
        _, offset, size, _ = entry.item()
        sample = self.read_range(shard.tar_file, offset, size)
        self.check_sample(shard, entry, sample)
        return sample

    def read_range(self, name: str, offset: int, size: int) -> bytes:
        with self._reading(name):
            return self.store.read_range(name, offset, size)

    def check_sample(self, shard: ShardInfo, entry: np.void, sample: bytes | memoryview) -> None:
        _, _, size, checksum = entry.item()
        if len(sample) != size or crc32(sample) != checksum:
            key = entry["key"].decode()
            cause = "is cut short" if len(sample) < size else "does not match its checksum"
            raise DatasetError(f"{self.store.url(shard.tar_file)} is damaged: sample {key} {cause}")

    def read_checked(self, name: str, sha256: str) -> bytes:
        with self._reading(name):
            data = self.store.read(name)
        if hashlib.sha256(data).hexdigest() != sha256:
            raise DatasetError(f"{self.store.url(name)} is damaged: it does not match its checksum")
        return data

    def chunks(self, name: str) -> Iterator[bytes]:
        """A file of any size, in pieces."""
        with self._reading(name):
            yield from self.store.chunks(name, _CHUNK)

    def pretrained_files(self) -> dict[str, bytes]:
        """config.json and the tokenizer's files."""
        names = [name for name in self.info.files if "/" not in name and name != REJECTED_FILE]
        return {name: self.read_checked(name, self.info.files[name]) for name in names}

    def rejections(self) -> Iterator[Rejection]:
        rest = b""
        for chunk in self.chunks(REJECTED_FILE):
            *lines, rest = (rest + chunk).split(b"\n")
            for line in lines:
                try:
                    fields = json.loads(line)
                    rejection = Rejection(**{**fields, "reason": Reason(fields["reason"])})
                except (ValueError, TypeError, KeyError):
                    raise DatasetError(f"{self.store.url(REJECTED_FILE)} is damaged: {line[:80]!r}") from None
                yield rejection

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DatasetError(f"cannot read {self.store.url(name)}: {error.strerror}") from error

    def _read_info(self) -> DatasetInfo:
        with self._reading(INFO_FILE):
            try:
                text = self.store.read(INFO_FILE)
            except (FileNotFoundError, NotADirectoryError):
                if self.store.exists("plan"):
                    raise DatasetError(
                        f"the build of {self.store.root} is not finished: run its `prep build` command again"
                    ) from None
                raise UsageError(f"{self.store.root} is not a dataset: it has no {INFO_FILE}") from None
        url = self.store.url(INFO_FILE)
        try:
            fields = json.loads(text)
            if (version := fields["format_version"]) != FORMAT_VERSION:
                raise DatasetError(
                    f"{url} has format version {version!r}, not {FORMAT_VERSION}: upgrade prep"
                )
            return DatasetInfo.model_validate(fields)
        except ValidationError as error:
            problem = error.errors()[0]
            cause = f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
        except (KeyError, TypeError):
            cause = "it has no format_version"
        except (ValueError, RecursionError) as error:
            cause = str(error)
        raise DatasetError(f"{url} is damaged: {cause}")
