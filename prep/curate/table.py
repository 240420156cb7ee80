from prep.columns.sources import NUMBER, Column
from prep.columns.table import SampleTable, quoted
from prep.dataset.reader import arrow_numbers

__all__ = ["NUMBER", "Column", "SampleTable", "arrow_numbers", "quoted"]
