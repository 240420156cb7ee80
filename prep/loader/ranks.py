"""Which of the training processes this one is."""

import os

import torch

from prep.errors import UsageError
from prep.loader.order import require_integer


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The caller's values, else torch.distributed's, else torchrun's variables, else 0 of 1."""
    if (rank is None) != (world_size is None):
        raise UsageError("pass both rank and world_size, or neither")
    if rank is None or world_size is None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        elif "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        else:
            rank, world_size = 0, 1
    world_size = require_integer("world_size", world_size, 1)
    return require_integer("rank", rank, 0, world_size - 1), world_size
