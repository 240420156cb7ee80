"""`prep verify`."""

from prep.cli.inspect import Out
from prep.cli.output import say
from prep.errors import DatasetError


def verify(out: Out) -> None:
    """Check every checksum, index, member and count."""
    from prep.dataset.reader import DatasetReader
    from prep.dataset.verify import verify_dataset
    from prep.progress import Progress
    from prep.report.facts import counted, made_by

    reader = DatasetReader(out)
    shards, problems = reader.info.shards, []
    with Progress(True).stage("Verifying", "shards", len(shards)) as stage:
        for problem in verify_dataset(reader, stage.counting):
            say(problem, error=True)
            problems.append(problem)
    if problems:
        remedy = f"`prep {made_by(reader.info)}`" + ", into a new folder" * bool(reader.info.selection)
        if copied := reader.info.selection.get("shards"):
            remedy = (
                f"`prep build`, or for shards up to {shards[copied - 1].stem}, which are copies, its {remedy}"
            )
        raise DatasetError(f"{out} is damaged; to mend it, run again its {remedy}")
    say(
        f"{out} is intact: {counted(reader.info.counts.samples, 'sample')} in {counted(len(shards), 'shard')}"
    )
