"""The public names, arguments and flags as a set of facts, to which a later version may only add."""

import dataclasses
import inspect
import re
import typing

import numpy as np

import prep
from tests.released.usage import command

_PROTOCOLS = {"__call__", "__len__", "__iter__", "__getitem__", "__enter__", "__exit__"}


def listing(home, result):
    """`facts` must all stay true, and nothing may join what is `required` of a caller."""
    found = {"facts": [], "required": {}}
    for name in prep.__all__:
        thing = getattr(prep, name)
        found["facts"].append(f"prep has {name}")
        if inspect.isclass(thing):
            bases = [base.__name__ for base in thing.__mro__[1:-1] if _is_public(base)]
            found["facts"] += [f"{name} is a {base}" for base in bases]
        if not (inspect.isclass(thing) and issubclass(thing, Exception) and name != "MediaError"):
            _list_arguments(found, name, thing.__init__ if inspect.isclass(thing) else thing)
    for name, value in _instances(home, result).items():
        _list_members(found, name, value)
    for key, field in prep.Recipe.model_fields.items():
        found["facts"].append(f"Recipe key {key} is {field.default!r} by default")
        if typing.get_origin(field.annotation) is typing.Literal:
            found["facts"] += [f"Recipe key {key} may be {one!r}" for one in field.annotation.__args__]
    _list_command(found)
    return found | {"facts": sorted(set(found["facts"]))}


def flags(*verb):
    """By each spelling of a flag: whether it takes a value, and its default where the help gives one word."""
    found = {}
    for entry in re.split(r"\n(?=  -)", command(*verb, "--help").partition("\nCommands:")[0])[1:]:
        names, value = re.match(r"  ((?:-[\w-]+(?:, | / )?)+)( \S)?", entry).groups()
        default = re.search(r"\[default:\s+\(?([\w.-]+)\)?(\]|;\s+[\d.]*<?=?x)", entry)
        found |= dict.fromkeys(re.findall(r"-[\w-]+", names), (bool(value), default and default[1]))
    return found


def _instances(home, result):
    video, out = home / "media/a.mp4", home / "jpeg-uniform"
    return {
        "Recipe": prep.Recipe(),
        "Processor": prep.Processor.from_pretrained(out),
        "RuCLIPProcessor": (ruclip := prep.RuCLIPProcessor(home / "tokenizer/bpe.model")),
        "RuCLIPProcessor.tokenizer": ruclip.tokenizer,
        "Normalize": prep.Normalize(),
        "Loader": prep.Loader(out, 2),
        "Dataset": prep.Dataset(out),
        "stream()": prep.stream(out),
        "VideoReader": prep.VideoReader(video),
        "VideoClips": prep.VideoClips([str(video)], 2),
        "Frames": prep.Frames(np.zeros((2, 4, 4, 3), np.uint8), layout="THWC"),
        "MediaError": prep.MediaError("missing", "no such file"),
        "BuildResult": result,
        "BuildResult.dataset": result.dataset,
        "BuildResult.dataset.counts": result.dataset.counts,
        "BuildResult.dataset.shards[0]": result.dataset.shards[0],
    }


def _is_ours(kind):
    return kind.__module__.partition(".")[0] == "prep"


def _is_public(kind):
    return kind.__name__ in prep.__all__ or not _is_ours(kind)


def _list_members(found, owner, value):
    names = set(getattr(value, "__dict__", ()))
    # Of a result only the fields are promised: its methods serve the package itself.
    if not owner.startswith("BuildResult"):
        names.update(name for kind in type(value).__mro__ if _is_ours(kind) for name in vars(kind))
    elif dataclasses.is_dataclass(value):
        names.update(field.name for field in dataclasses.fields(value))
    for name in names:
        if name in _PROTOCOLS or not name.startswith(("_", "model_")):
            found["facts"].append(f"{owner} has {name}")
            if inspect.isroutine(method := getattr(type(value), name, None)):
                _list_arguments(found, f"{owner}.{name}", method)


def _list_arguments(found, owner, function):
    required = found["required"][owner] = []
    arguments = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    for place, one in enumerate(arguments):
        if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            found["facts"].append(f"{owner} takes {one.kind.description} arguments")
            continue
        if one.kind != one.KEYWORD_ONLY:
            found["facts"].append(f"{owner} takes {one.name} at place {place}")
        if one.kind != one.POSITIONAL_ONLY:
            found["facts"].append(f"{owner} takes {one.name} by keyword")
        if one.default is one.empty:
            required.append(one.name)
        else:
            found["facts"].append(f"{owner} takes {one.name} as {one.default!r} by default")


def _list_command(found, *verb):
    owner, text = " ".join(["`prep", *verb]) + "`", command(*verb, "--help")
    for flag, (takes_value, default) in flags(*verb).items():
        found["facts"].append(f"{owner} takes {flag} {'with' if takes_value else 'without'} a value")
        if default:
            found["facts"].append(f"{owner} takes {flag} as {default} by default")
    entries = re.findall(r"^  (\S+)(.*(?:\n   .*)*)", text.partition("\nCommands:")[0], re.MULTILINE)
    found["required"][owner] = [name for name, rest in entries if "required]" in rest]
    arguments = re.findall(
        r"^  (\w+)", text.partition("Arguments:")[2].partition("Options:")[0], re.MULTILINE
    )
    found["facts"] += [f"{owner} takes {name} at place {place}" for place, name in enumerate(arguments)]
    for below in re.findall(r"^  (\w+)", text.partition("\nCommands:")[2], re.MULTILINE):
        _list_command(found, *verb, below)
