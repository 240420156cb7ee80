"""What a video tensor's numbers mean, and conversion between such meanings."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isfinite
from typing import Literal, Self

import torch

from prep.errors import UsageError, require_choice

Encoding = Literal["uint8", "float"]
Bounds = tuple[float, float] | Literal["normalized"]
_FLOAT_RANGES = "(0, 1), (-1, 1) or 'normalized'"


@dataclass(frozen=True)
class ValueRange:
    """A value is `(brightness - mean) / std` when normalized, else brightness stretched over the bounds."""

    bounds: Bounds
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None

    @classmethod
    def declare(
        cls,
        encoding: Encoding,
        bounds: Bounds | None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
    ) -> Self:
        require_choice("encoding", encoding, ("uint8", "float"))
        bounds = tuple(bounds) if isinstance(bounds, list) else bounds
        if encoding == "uint8":
            if bounds not in (None, (0, 255)):
                raise UsageError(
                    f"encoding 'uint8' has the range (0, 255), so value_range cannot be {bounds!r}"
                )
            bounds = (0, 255)
        elif bounds is None:
            raise UsageError(f"float frames need a value_range, which is never guessed: {_FLOAT_RANGES}")
        elif bounds not in ((0, 1), (-1, 1), "normalized"):
            raise UsageError(f"value_range is {bounds!r}; with encoding 'float' it must be {_FLOAT_RANGES}")
        if bounds != "normalized":
            if mean is not None or std is not None:
                raise UsageError(f"mean and std need value_range 'normalized', not {bounds!r}")
            return cls(bounds)
        if mean is None or std is None:
            raise UsageError("value_range 'normalized' needs frames that declare a mean and a std")
        means, stds = (tuple(torch.as_tensor(v, dtype=torch.float64).flatten().tolist()) for v in (mean, std))
        if not all(map(isfinite, means + stds)) or min(stds, default=0) <= 0:
            raise UsageError(f"mean is {means} and std is {stds}; both must be finite, and std above 0")
        return cls(bounds, means, stds)

    @property
    def encoding(self) -> Encoding:
        return "uint8" if self.bounds == (0, 255) else "float"

    def to_unit(self, values: torch.Tensor) -> torch.Tensor:
        """Channels-last values as float32 brightness in [0, 1]. What overshoots saturates."""
        values = values.float()
        if self.bounds == "normalized":
            unit = values * values.new_tensor(self.std) + values.new_tensor(self.mean)
        else:
            unit = (values - self.bounds[0]) / (self.bounds[1] - self.bounds[0])
        if unit.isnan().any():
            raise UsageError("the frames hold NaN, which is no brightness")
        return unit.clamp_(0, 1)

    def from_unit(self, unit: torch.Tensor) -> torch.Tensor:
        if self.bounds == "normalized":
            return (unit - unit.new_tensor(self.mean)) / unit.new_tensor(self.std)
        values = unit * (self.bounds[1] - self.bounds[0]) + self.bounds[0]
        return values.round_().to(torch.uint8) if self.encoding == "uint8" else values

    def convert(self, values: torch.Tensor, target: "ValueRange") -> torch.Tensor:
        if target != self:
            return target.from_unit(self.to_unit(values))
        if self.bounds == "normalized" or self.encoding == "uint8":
            return values
        return values.clamp(*self.bounds)
