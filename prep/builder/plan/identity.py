"""What a command must share with the one that began a build, and how to say what differs."""

from typing import Any, Self

from pydantic import BaseModel

from prep.manifest.manifest import Manifest
from prep.recipe import Recipe

_SELECTING = ("limit", "split")  # options that choose rows, and do not change how one is read


class DatasetSettings(BaseModel, frozen=True, defer_build=True):
    """The same for every planning of a dataset."""

    recipe: Recipe
    frames_chosen: bool = False  # `recipe.frames` came from the kind of media, not from the user
    tokenizer: str  # a fingerprint: its folder may move
    decoder: str
    device: str

    def changes(self, now: Self) -> list[str]:
        old, new = (settings.recipe.model_dump(exclude={"tokenizer"}) for settings in (self, now))
        if self.frames_chosen and new["frames"] is None:
            new["frames"] = old["frames"]
        changes = _changes(old, new, "the recipe's ")
        if self.tokenizer != now.tokenizer:
            names = self.recipe.tokenizer, now.recipe.tokenizer
            how = "has other content" if names[0] == names[1] else f"is now {names[1]!r}"
            changes.append(f"the tokenizer {names[0]!r} {how}")
        kinds = ({"decoder": one.decoder, "device": one.device.partition(":")[0]} for one in (self, now))
        return changes + _changes(next(kinds), next(kinds), "the ")


class RowOrigin(BaseModel, frozen=True, defer_build=True):
    """Where one planning's rows came from."""

    name: str
    fingerprint: str
    media_root: str
    options: dict[str, Any]
    typed: bool = False  # its format tells numbers from text

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        options = manifest.options.model_dump(exclude_defaults=True)
        options.pop("media_root", None)
        name, root = (text.encode(errors="replace").decode() for text in (manifest.name, manifest.media_root))
        return cls(
            name=name,
            fingerprint=manifest.fingerprint,
            media_root=root,
            options=options,
            typed=manifest.typed,
        )

    def changes(self, now: Self, *, any_root: bool = False) -> list[str]:
        changes = []
        if self.fingerprint != now.fingerprint:
            how = "has other content" if self.name == now.name else f"is now {now.name}"
            changes.append(f"the manifest {self.name} {how}")
        if self.media_root != now.media_root and not any_root:
            changes.append(f"the media root was {self.media_root}, and is now {now.media_root}")
        # These only confirm how a source is read, so a command that needs them now is still the same one.
        options = {
            key: value
            for key, value in now.options.items()
            if key in self.options or not _confirms(key, value)
        }
        return changes + _changes(self.options, options, "")

    def remedy(self, now: Self) -> str:
        """What to do about `changes`. It never suggests a command that would add the same clips again."""
        reading = (
            {key: value for key, value in one.options.items() if key not in _SELECTING} for one in (self, now)
        )
        if self.fingerprint == now.fingerprint and next(reading) != next(reading):
            return "Restore those options, or use a new folder"
        if self.fingerprint == now.fingerprint and self.media_root != now.media_root:
            return "If the media has moved, --retry-rejected looks for the missing rows there"
        return "--append adds the rows that it does not have yet"


def _confirms(option: str, value: Any) -> bool:
    return option == "whole" or (option, value) == ("end_column", "")


def _changes(old: dict[str, Any], new: dict[str, Any], owner: str) -> list[str]:
    def show(value: Any) -> str:
        return "unset" if value is None else repr(value)

    return [
        f"{owner}{key} was {show(old.get(key))}, and is now {show(new.get(key))}"
        for key in old | new
        if old.get(key) != new.get(key)
    ]
