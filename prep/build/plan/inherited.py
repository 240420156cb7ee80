"""What a dataset that was copied from another knows of the rows that went into the first."""

from contextlib import suppress

from prep.build.plan.stored import Plan, Planning
from prep.dataset.reader import DatasetReader
from prep.errors import PrepError


def lineage(reader: DatasetReader) -> tuple[Plan, list[Planning]]:
    """The plan that numbered the dataset's rows, and those of its plannings that added published rows."""
    plan, info = Plan(reader.store), reader.info
    if info.selection and not plan.plannings:  # The first release's selections name only their parent.
        with suppress(PrepError, RecursionError):
            if (parent := DatasetReader(info.selection["from"])).info.counts.rows >= info.counts.rows:
                plan, _ = lineage(parent)
    return plan, [one for one in plan.plannings if one.rows and one.first_row < info.counts.rows]
