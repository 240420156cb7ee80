"""What `prep compare --json` wrote, placed on a chart's axes."""

from typing import Annotated, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from prep.errors import UsageError
from prep.media.store import Store


class Recall(BaseModel):
    recall: Annotated[float, Field(alias="recall@1", ge=0, le=1)]
    interval: tuple[FiniteFloat, FiniteFloat] | FiniteFloat  # its ends, or half of its width

    @property
    def ends(self) -> tuple[float, float]:
        half = self.interval
        return half if isinstance(half, tuple) else (self.recall - half, self.recall + half)


class Result(Recall):
    name: str
    samples: int
    random: Recall | None = None
    threshold: FiniteFloat | None = None


class _File(BaseModel):
    selections: Annotated[list[Result], Field(min_length=1, max_length=200)]


class Axis(NamedTuple):
    ticks: list[float]

    @classmethod
    def over(cls, values: list[float]) -> "Axis":
        low, high = min(values), max(values)
        least = (high - low) / 5 or 0.01
        power = 10.0 ** np.floor(np.log10(least))
        step = next(one * power for one in (1, 2, 5, 10) if one * power >= least)
        first, last = np.floor(low / step + 1e-9), np.ceil(high / step - 1e-9)
        return cls((np.arange(first, max(last, first + 1) + 1) * step).round(12).tolist())

    def at(self, value: float) -> float:
        """In percent of its length."""
        return round(100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 2)


class Comparison(NamedTuple):
    results: list[Result]
    recall: Axis
    swept: list[Result]  # those with a threshold, by that
    threshold: Axis | None


def read_comparison(file: str) -> Comparison:
    try:
        results = _File.model_validate_json(Store(file).read("").decode("utf-8-sig")).selections
    except OSError as error:
        raise UsageError(f"--compare cannot read {file}: {error.strerror}") from None
    except ValueError as error:
        problem = error.errors()[0] if isinstance(error, ValidationError) else {"loc": (), "msg": error}
        cause = f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".lstrip(": ")  # type: ignore[call-overload]
        raise UsageError(f"{file} is not what `prep compare --json` writes: {cause}") from None
    recalls = [one for result in results for one in (result, result.random) if one]
    swept = sorted((one for one in results if one.threshold is not None), key=lambda one: one.threshold or 0)
    return Comparison(
        results,
        Axis.over([value for one in recalls for value in (*one.ends, one.recall)]),
        swept,
        Axis.over([one.threshold or 0 for one in swept]) if len(swept) > 1 else None,
    )
