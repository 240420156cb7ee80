"""Random runs of commands and mishaps, against a plain model of what each dataset must hold."""

import random
from collections import Counter
from dataclasses import dataclass, field

import pytest

import prep
from prep import PrepError, build_dataset
from tests.builder.test_known import picture
from tests.built import numbers, samples, snapshot, write_manifest

FLAGS = {"size": 48, "workers": 1, "shard_size": 3}
CAPTIONS = ("a cat", "a dog")


@dataclass
class Model:
    held: Counter = field(default_factory=Counter)  # (picture, caption)
    seen: set = field(default_factory=set)  # those, and the ones that a selection dropped
    side: str | None = None


class World:
    def __init__(self, folder, seed):
        self.folder, self.draw = folder, random.Random(seed)
        self.files, self.rows, self.models = {}, [], {"d0": Model()}
        self.sides = {}  # by picture, wherever it has shown itself

    def write(self):
        """A few files, often under a name or with a picture that has been used."""
        for _ in range(3):
            name, number = f"{self.draw.randrange(6)}.bmp", self.draw.randrange(14)
            (self.folder / name).write_bytes(picture(number))
            self.files[name] = number
            self.rows = list(dict.fromkeys([*self.rows, (name, self.draw.choice(CAPTIONS))]))

    def delete(self):
        if len(self.files) > 1:
            name = self.draw.choice(sorted(self.files))
            (self.folder / name).unlink()
            del self.files[name]

    def rename(self):
        old, new = self.draw.choice(sorted(self.files)), f"{self.draw.randrange(9)}.bmp"
        (self.folder / old).replace(self.folder / new)
        self.files[new] = self.files.pop(old)
        self.rows = list(
            dict.fromkeys((new if name == old else name, caption) for name, caption in self.rows)
        )

    def append(self, name=None):
        name = name or self.draw.choice(sorted(self.models))
        model, rows = self.models[name], [row for row in self.rows if row[0] in self.files]
        build_dataset(write_manifest(self.folder / "m.csv", rows), self.folder / name, append=True, **FLAGS)
        new = [pair for file, caption in rows if (pair := (self.files[file], caption)) not in model.seen]
        model.seen.update(new)
        if model.side:  # a picture that is new goes to one side, and stays there
            taken = {number for number, _ in self.content(name)}
            other = "val" if model.side == "train" else "train"
            for number, _ in new:
                self.sides.setdefault(number, model.side if number in taken else other)
        model.held.update(pair for pair in new if not model.side or self.sides[pair[0]] == model.side)

    def damage(self):
        """The shard comes back as it was, or stays lost when one of its files is not what it was."""
        out = self.folder / "d0"
        shard = self.draw.choice(sorted(out.glob("shards/*.tar")))
        before, data = snapshot(out / "shards"), shard.read_bytes()
        keys = [one for one in samples(out) if f"{one['key']}.json".encode() in data]
        can_mend = all(self.files.get(one["source"]) == numbers(one)[0] for one in keys)
        shard.unlink()
        if can_mend:
            self.append("d0")
        else:
            with pytest.raises(PrepError, match="cannot be made again"):
                self.append("d0")
            shard.write_bytes(data)
        assert snapshot(out / "shards")[shard.name] == before[shard.name]

    def select(self):
        name = self.draw.choice(sorted(self.models))
        old, caption = self.models[name], self.draw.choice(CAPTIONS)
        chosen = [one for one in samples(self.folder / name) if one["captions"][0] == caption]
        if chosen:
            held = Counter((numbers(one)[0], text) for one in chosen for text in one["captions"])
            self.add(name, Model(held, set(old.seen), side=old.side), where=f"caption = '{caption}'")

    def split(self):
        name = self.draw.choice([name for name, model in sorted(self.models.items()) if not model.side])
        old, both = self.models[name], Counter()
        for side in ("train", "val"):
            if prep.open(self.folder / name).select(split=side, val_share=0.5, dry_run=True).kept:
                new = self.add(name, model := Model(seen=set(old.seen), side=side), split=side, val_share=0.5)
                for number, _ in self.content(new):
                    self.sides.setdefault(number, side)
                model.held = Counter(
                    {pair: n for pair, n in old.held.items() if self.sides.get(pair[0]) == side}
                )
                both += model.held
        assert both == old.held

    def add(self, parent, model, **flags):
        self.models[name := f"d{len(self.models)}"] = model
        prep.open(self.folder / parent).select(self.folder / name, **flags)
        return name

    def content(self, name):
        return Counter(
            (numbers(one)[0], text) for one in samples(self.folder / name) for text in one["captions"]
        )


@pytest.mark.parametrize("seed", range(4))
def test_each_dataset_holds_what_the_model_says(tmp_path, seed):
    world = World(tmp_path, seed)
    world.write()
    world.append()
    steps = ["write", "append"] * 4 + ["delete", "rename", "damage", "select", "split"] * 2
    for step in world.draw.sample(steps, len(steps)):
        getattr(world, step)()
        assert {name: world.content(name) for name in world.models} == {
            name: model.held for name, model in world.models.items()
        }, step
    for name in world.models:
        prep.open(tmp_path / name).verify()
