"""Objects in S3."""

from functools import partial
from typing import Any

from fsspec.asyn import sync
from s3fs import S3FileSystem

from prep.media.remote.file import RangedReads
from prep.media.remote.transfer import Answer
from prep.media.remote.web import gather_body, range_header

_CONNECTIONS = 128  # a loader reads on 32 threads, and a process may have several loaders


class BucketFileSystem(RangedReads, S3FileSystem):
    """s3fs asks for an object's size before it reads, although the answer to a read gives that too."""

    cachable = False

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.config_kwargs: dict[str, Any] = {"max_pool_connections": _CONNECTIONS} | self.config_kwargs

    def request_range(self, path: str, start: int, stop: int) -> Answer:
        bucket, key, version = self.split_path(path)
        options = range_header(start, stop) | ({"VersionId": version} if version else {})
        options |= {"RequestPayer": "requester"} if self.requester_pays else {}
        try:
            found = self.call_s3("get_object", Bucket=bucket, Key=key, **options)
        except OSError as error:
            if getattr(error.__cause__, "response", {}).get("Error", {}).get("Code") != "InvalidRange":
                raise
            return Answer(start, start, lambda _: b"", lambda: None)  # the object ends before the range
        body, sent = found["Body"], found.get("ContentRange")
        return Answer(
            start if sent else 0,
            int(sent.rpartition("/")[2]) if sent else found["ContentLength"],
            partial(sync, self.loop, gather_body, body.read),
            partial(self.loop.call_soon_threadsafe, body.close),
            found.get("ETag"),
            ignores_range=not sent,
        )
