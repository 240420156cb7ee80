"""Make tokenizers/english from WordNet 3.0 (Debian: `apt install wordnet-base`).

usage: python scripts/make_english_tokenizer.py NEW_FOLDER [WORDNET_FOLDER]

A dictionary is not a set of captions, so its definitions and examples are joined by what it lacks: the
inflected forms of common words, numbers, contractions and typographic characters.
"""

import re
import string
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from prep.text.training import train_tokenizer

VOCAB_SIZE = 32000
PARTS = {"1": "noun", "2": "verb", "3": "adj", "4": "adv", "5": "adj"}
LATIN = "".join(letter for letter in map(chr, range(0xDF, 0x180)) if letter.islower())
SYMBOLS = "‘’“”„«»–—…•·°±×÷²³½¼¾€£¥¢©®™§¡¿´\xa0"
CONTRACTIONS = (
    "i'm i've i'll i'd you're you've you'll we're we've we'll they're they've he's she's it's that's there's"
    " here's what's let's don't doesn't didn't isn't aren't wasn't can't won't"
)


def entries(wordnet: Path) -> Iterator[tuple[list[str], str]]:
    """The words of each set of synonyms, and its definition with examples."""
    for part in sorted(set(PARTS.values())):
        for line in (wordnet / f"data.{part}").read_text().splitlines():
            if not line.startswith(" "):
                head, _, gloss = line.partition(" | ")
                fields = head.split()
                words = fields[4 : 4 + 2 * int(fields[3], 16) : 2]
                yield [re.sub(r"\(\w+\)$", "", word).replace("_", " ") for word in words], gloss


def with_s(word: str) -> str:
    if re.search(r"[^aeiou]y$", word):
        return word[:-1] + "ies"
    return word + ("es" if re.search(r"(s|x|z|ch|sh)$", word) else "s")


def inflections(wordnet: Path, counts: Counter[str]) -> Iterator[str]:
    """Plurals and verb forms, as often as their stem warrants. Captions say "is dancing", not "to dance"."""
    irregular: dict[str, list[str]] = {}
    for line in (wordnet / "verb.exc").read_text().splitlines():
        form, *stems = line.split()
        for stem in stems:
            irregular.setdefault(stem, []).append(form)
    tagged: Counter[tuple[str, str]] = Counter()
    for line in (wordnet / "cntlist.rev").read_text().splitlines():
        sense, _, count = line.split()
        word, _, code = sense.partition("%")
        tagged[word, PARTS[code[0]]] += int(count)
    for (word, part), count in sorted(tagged.items()):
        if not word.isalpha() or len(word) < 3:
            continue
        forms = [word]
        if part in ("noun", "verb") and not word.endswith(("s", "man")):
            forms.append(with_s(word))
        if part == "verb":
            forms += irregular.get(word, [])
            if not any(form.endswith("ing") for form in forms[1:]):
                forms.append(re.sub(r"(?<=[^eo])e$", "", word) + "ing")
        yield from forms * min(2 + count + counts[word] // 8, 40)


def training_text(wordnet: Path) -> Iterator[str]:
    counts: Counter[str] = Counter()
    for words, gloss in entries(wordnet):
        # Without punctuation no merge takes it in, so "dog," and "dog." both begin with the token of "dog".
        found = re.findall(r"[a-z]+(?:'[a-z]+)?", " ".join([*words, gloss]).lower())
        counts.update(found)
        yield " ".join(found)
    yield from inflections(wordnet, counts)
    numbers = [*range(101), *range(1950, 2036), 360, 500, 720, 1000, 1080]
    extras = [*map(str, numbers), "1st 2nd 3rd 2d 3d 4k hd ...", CONTRACTIONS, CONTRACTIONS.replace("'", "’")]
    yield from [*extras, *string.punctuation, *"‘“–—"] * 40
    yield from LATIN + SYMBOLS


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    source = Path(sys.argv[2] if len(sys.argv) == 3 else "/usr/share/wordnet")
    out = Path(sys.argv[1])
    size = train_tokenizer(training_text(source), out, vocab_size=VOCAB_SIZE)
    # Each data file opens with the licence, on numbered lines.
    header = [line for line in (source / "data.noun").read_text().splitlines() if line.startswith("  ")]
    licence = "\n".join(re.sub(r"^ +\d+ ?", "", line).rstrip() for line in header)
    (out / "LICENSE").write_text(
        f"This vocabulary was trained on WordNet 3.0, under this licence.\n\n{licence}\n"
    )
    print(f"{out}: {size} tokens")
