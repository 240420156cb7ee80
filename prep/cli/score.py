"""`prep score`."""

from typer import Context

from prep.cli import annotating as flags
from prep.cli.inspect import Out
from prep.cli.output import say


def score(
    context: Context,
    out: Out,
    model: flags.TextModel,
    name: flags.Name = "score",
    batch_size: flags.BatchSize = 16,
    device: flags.Device = None,
    precision: flags.Precision = "float32",
    replace: flags.Replace = False,
    part: flags.Part = "0/1",
    engine: flags.Engine = "local",
    address: flags.Address = None,
    workers: flags.Workers = None,
) -> None:
    """Add each sample's caption-to-video similarity, for `select` and `report`."""
    import numpy as np

    from prep.annotate.score import scorer
    from prep.dataset.annotations import Annotation
    from prep.dataset.reader import DatasetReader
    from prep.progress import Progress

    options, reader = flags.run_options(context), DatasetReader(out)
    if flags.run_annotator(reader, scorer(model, name), options, Progress(True), "Scored").complete:
        scores = [
            table[name].to_numpy() for *_, table in Annotation(reader.store, name).stored(reader.shards)
        ]
        spread = np.quantile(np.concatenate(scores), [0.1, 0.5, 0.9])
        say("10% are below {:.3f}, half below {:.3f} and 90% below {:.3f}.".format(*spread))
