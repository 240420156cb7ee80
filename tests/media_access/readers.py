"""The recipe of these tests, and each way of reading a whole dataset."""

from prep import Dataset, Loader, stream
from tests.commands import prep_here

RECIPE = {"size": 224, "frames": 4, "storage": "uint8", "shard_size": 2}


def readers(url, scratch):
    def by_two_ranks():
        return [item for rank in (0, 1) for item in stream(url, rank=rank, world_size=2)]

    def items():
        dataset = Dataset(url)
        return [dataset[number] for number in range(len(dataset))]

    return {
        "Loader": lambda: list(Loader(url, batch_size=4)),
        "Dataset": items,
        "stream": by_two_ranks,
        "verify": lambda: prep_here("verify", url),
        "select": lambda: prep_here("select", url, scratch / "selected", "--where", "true"),
    }
