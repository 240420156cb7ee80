"""`prep balance`."""

from typing import Any

from prep.annotate.options import BalanceOptions
from prep.cli.flags import with_flags
from prep.cli.inspect import Out
from prep.cli.output import say
from prep.progress import Progress


@with_flags(BalanceOptions)
def balance(out: Out, **flags: Any) -> None:
    """Add a weight for each sample that thins out common concepts, for the loader's `weights`."""
    from prep.annotate.balance import balance_dataset
    from prep.dataset.reader import Selection
    from prep.report.facts import counted

    found = balance_dataset(Selection(out), BalanceOptions(**flags), Progress(True))
    samples, concepts = counted(found.samples, "sample"), counted(found.concepts, "concept")
    say(f"Weighed {samples} by {concepts}, as {found.name}.")
    commonest = ", ".join(f"{name:.40} ({count:,})" for name, count in found.commonest)
    say(f"A cap of {found.cap:,} thins out {counted(found.capped, 'concept')}. Top: {commonest}.")
    if found.unmatched:
        say(f"Samples with no concept, whose weight is 0: {found.unmatched:,}.")
    say(f'With weights="{found.name}", an epoch has {counted(round(found.epoch), "sample")}.')
