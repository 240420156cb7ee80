"""What a processor returns."""

from typing import Any, Self

import torch


class Inputs(dict[str, torch.Tensor]):
    """A model's keyword arguments: `model(**inputs)`. Each is also an attribute."""

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Like `Tensor.to`, except that ids and masks stay integers."""
        moved = type(self)()
        for name, value in self.items():
            if value.is_floating_point():
                moved[name] = value.to(*args, **kwargs)
            else:
                # An empty tensor lets torch itself say which device the arguments mean.
                device = value.new_empty(0).to(*args, **kwargs).device
                moved[name] = value.to(device, non_blocking=kwargs.get("non_blocking", False))
        return moved

    def __getattr__(self, name: str) -> torch.Tensor:
        if name not in self:
            raise AttributeError(name)
        return self[name]
