"""`prep verify`."""

from prep.cli.inspect import Out
from prep.cli.output import say
from prep.errors import DatasetError


def verify(out: Out) -> None:
    """Check every checksum, index, member and count."""
    from prep.dataset.reader import DatasetReader
    from prep.dataset.verify import verify_dataset
    from prep.progress import Progress
    from prep.report.facts import counted

    reader = DatasetReader(out)
    shards, problems = reader.info.shards, []
    with Progress(True).stage("Verifying", "shards", len(shards)) as stage:
        for problem in verify_dataset(reader, stage.counting):
            say(problem, error=True)
            problems.append(problem)
    if problems:
        remedy = "`prep select`, into a new folder" if reader.info.selection else "`prep build`"
        raise DatasetError(f"{out} is damaged; to mend it, run again its {remedy}")
    say(
        f"{out} is intact: {counted(reader.info.counts.samples, 'sample')} in {counted(len(shards), 'shard')}"
    )
