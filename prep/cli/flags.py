"""A verb's flags, made from its options."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic.fields import FieldInfo
from typer import Option

from prep.options import Flag, Options

Verb = Callable[..., None]


def with_flags(*kinds: type[Options]) -> Callable[[Verb], Verb]:
    """Give a verb a flag for each field that has a `Flag`. Its `**flags` get those that the user gave."""

    def decorate(verb: Verb) -> Verb:
        added = {
            field.alias or name: _parameter(field.alias or name, field, flag)
            for kind in kinds
            for name, field in kind.model_fields.items()
            for flag in field.metadata
            if isinstance(flag, Flag)
        }

        @wraps(verb)
        def given_only(**arguments: Any) -> None:
            verb(
                **{name: value for name, value in arguments.items() if name not in added or value is not None}
            )

        own = [one for one in inspect.signature(verb).parameters.values() if one.kind != one.VAR_KEYWORD]
        given_only.__signature__ = inspect.Signature([*own, *added.values()])  # type: ignore[attr-defined]
        given_only.__annotations__ = {one.name: one.annotation for one in [*own, *added.values()]}
        return given_only

    return decorate


def _parameter(name: str, field: FieldInfo, flag: Flag) -> inspect.Parameter:
    """Typer only tells numbers, switches and repeated flags from text. The options check the value."""
    kinds = set(_alternatives(field.annotation))
    kind: Any = kinds.pop() if kinds in ({bool}, {int}, {float}) else str
    if any(get_origin(one) in (list, tuple, Sequence) for one in kinds):
        kind = list[str]
    default = flag.default or (None if field.is_required() or field.default in ((), []) else field.default)
    shown = "" if default is None or kind is bool else f"  [default: {str(default).removesuffix('.0')}]"
    option = Option(help=flag.help + shown, metavar=flag.metavar, show_default=False)
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if field.is_required() else None,
        annotation=Annotated[kind | None, option],
    )


def _alternatives(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) in (Union, UnionType):
        for one in get_args(annotation):
            yield from _alternatives(one)
    elif get_origin(annotation) is Annotated:
        yield from _alternatives(get_args(annotation)[0])
    elif annotation is not NoneType:
        yield annotation
