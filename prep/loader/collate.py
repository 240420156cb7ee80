"""What a loader yields, and how items become one of those."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

TIMESTAMPS = "timestamps"
ALL_CAPTIONS, ALL_INPUT_IDS = "all_captions", "all_input_ids"


class WithTimestamps(dict[str, Any]):
    """A batch or an item that gives "timestamps" without listing it, so `model(**batch)` is spared it."""

    find: Callable[[], torch.Tensor] | None = None

    def __missing__(self, name: str) -> torch.Tensor:
        if name != TIMESTAMPS:
            raise KeyError(name)
        if self.find is None:
            raise KeyError(
                f"{name}: a trainer copied this batch; columns=[{name!r}] keeps them in its copies"
            )
        return self.find()

    def __reduce__(self) -> tuple[Any, ...]:
        # torch's default collation fills in a copy of the first item, which must not bring that item's times.
        return dict, (dict(self),)


def collate(items: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Join items of `Dataset` or `stream` into a batch, as a `DataLoader`'s or the Trainer's collator.

    Tensors are stacked. Text, missing values and each sample's own number of captions stay in lists.
    """
    names = list(items[0]) if items else []
    if items and all(getattr(item, "find", None) for item in items):
        names.append(TIMESTAMPS)
    return {name: _joined(name, [item[name] for item in items]) for name in dict.fromkeys(names)}


def _joined(name: str, values: list[Any]) -> Any:
    if name == ALL_INPUT_IDS or not all(isinstance(value, torch.Tensor | np.ndarray) for value in values):
        return values
    # In a worker, this stacks straight into shared memory.
    return torch.utils.data.default_collate(values)
