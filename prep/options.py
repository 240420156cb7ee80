"""One value for each verb's options, from which its flags, its Python arguments and their errors all come."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from prep.errors import UsageError


@dataclass(frozen=True)
class Flag:
    """Puts a field on the command line: `size: Annotated[int, Flag("A frame's side.", "N")] = 224`."""

    help: str
    metavar: str | None = None
    default: str | None = None  # what the help calls a default that is not the field's own value


class Options(BaseModel):
    """A wrong name or value raises `UsageError`, as does a `ValueError` in a subclass's validator.

    A verb's `--help` imports its subclass, so its module imports nothing heavy.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True, arbitrary_types_allowed=True
    )

    def __init__(self, **settings: Any) -> None:
        with self._explained():
            super().__init__(**settings)

    # This mark tells pydantic not to call `__init__` for a stored value, whose errors are not a user's.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @field_validator("*", mode="before")
    @classmethod
    def _paths_as_text(cls, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [os.fspath(one) if isinstance(one, os.PathLike) else one for one in value]
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some settings changed."""
        with self._explained():
            given = {
                name: getattr(self, key)
                for name, key in self._names().items()
                if key in self.model_fields_set
            }
            return self.model_validate(given | changes)

    @classmethod
    def _names(cls) -> dict[str, str]:
        """The field behind each name that users write."""
        return {field.alias or key: key for key, field in cls.model_fields.items()}

    @classmethod
    @contextmanager
    def _explained(cls) -> Iterator[None]:
        try:
            yield
        except ValidationError as error:
            # Each member of a union has its own complaint, and the first one says enough.
            problems = {problem["loc"][:1]: problem for problem in reversed(error.errors())}
            raise UsageError("; ".join(_explain(one, cls) for one in reversed(problems.values()))) from None


def divide(flags: Mapping[str, Any], *kinds: type[Options]) -> list[dict[str, Any]]:
    """Each kind's share of the keywords, for a verb that takes several. Refuses one that none of them has."""
    known = [name for kind in kinds for name in kind._names()]
    if unknown := [name for name in flags if name not in known]:
        raise UsageError("; ".join(_unknown(name, known) for name in unknown))
    return [{name: value for name, value in flags.items() if name in kind._names()} for kind in kinds]


def _unknown(name: str, known: list[str]) -> str:
    near = get_close_matches(name, known, n=1)
    return f"unknown key {name!r}" + (f" (did you mean {near[0]!r}?)" if near else "")


def _explain(problem: Any, kind: type[Options]) -> str:
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    key = problem["loc"][0]
    if problem["type"] == "extra_forbidden":
        return _unknown(key, list(kind._names()))
    return f"{key} is {problem['input']!r:.200}: {problem['msg'][0].lower()}{problem['msg'][1:]}"
