"""`prep.compare`, which is `prep compare`."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple

import numpy as np

from prep.columns.table import SampleTable
from prep.comparing.figures import Runs, difference, recall
from prep.comparing.heads import Training, run
from prep.comparing.options import MODEL, TEXT_MODEL, CompareOptions
from prep.comparing.pairs import Vectors
from prep.comparing.result import Comparison
from prep.curate.choose import Sieve
from prep.curate.copies import similarity
from prep.curate.options import SelectOptions
from prep.dataset.annotations import annotations_of
from prep.dataset.origin import model_record, same_model
from prep.dataset.reader import Selection
from prep.errors import PrepError, UsageError
from prep.loader.distinct import numbered
from prep.loader.sources import ask_rules
from prep.media.store import Store
from prep.progress import Progress

Location = str | os.PathLike[str]
_MOST_TESTED = 10_000


class _Part(NamedTuple):
    """The samples of a selection that are trained on, and what its rules say of each."""

    name: str
    reader: Selection
    numbers: np.ndarray
    weights: np.ndarray
    distinct: tuple[str, np.ndarray] | None
    swept: np.ndarray | None
    leaks: int = 0

    def only(self, places: np.ndarray) -> "_Part":
        distinct = self.distinct and (
            self.distinct[0],
            np.unique(self.distinct[1][places], return_inverse=True)[1].astype(np.int32),
        )
        swept = None if self.swept is None else self.swept[places]
        return self._replace(
            numbers=self.numbers[places], weights=self.weights[places], distinct=distinct, swept=swept
        )


def compare(selections: Sequence[Location], *, progress: bool = False, **flags: Any) -> Comparison:
    """Train small heads on each dataset or view, and measure them on `test`. The keywords are the flags."""
    options, shown = CompareOptions(**flags), Progress(progress)
    names = [
        os.fspath(one) for one in ([selections] if isinstance(selections, str | os.PathLike) else selections)
    ]
    if not names:
        raise UsageError("name at least one dataset or view to train on")
    readers, test_reader = list(map(Selection, names)), Selection(options.test)
    share = min(options.samples / max(map(len, readers)), 1)
    rules = zip(
        *(_for_each(flag, getattr(options, flag), len(names)) for flag in ("weights", "distinct")),
        strict=True,
    )
    parts = [
        _part(name, reader, share, weights, distinct, None if at else options.sweep, options)
        for at, (name, reader, (weights, distinct)) in enumerate(zip(names, readers, rules, strict=True))
    ]
    with closing(SampleTable(test_reader)) as table:
        tested = np.flatnonzero(_drawn(table, _MOST_TESTED / len(test_reader)))
    _require_pairs(options.test, tested, thinned=len(test_reader) > _MOST_TESTED)
    if share < 1:
        shown.tell(f"Each selection was thinned to {share:.2%} of its samples: see --samples.")
    _tell_of_judges(readers, options, shown)

    vectors = Vectors(options, shown)
    vectors.store([*readers * (share == 1), *[test_reader] * (len(test_reader) <= _MOST_TESTED)])
    parts = list(_without_leaks(parts, test_reader, options, shown))
    test, first = vectors.of(test_reader.only(tested)), parts[0]
    cuts = _cuts(first, options)
    rooms = [_room(part.weights, part.distinct) for part in parts]
    rooms += [_room(weights, first.distinct) for *_, weights in cuts]
    if (batch_size := min(options.batch_size, *rooms)) < 2:
        raise UsageError("a selection, or a share of --sweep, cannot fill a batch of two samples")
    seeds = range(options.seed, options.seed + options.seeds)

    def training_of(part: _Part) -> Training:
        return Training(vectors.of(part.reader.only(part.numbers)), part.weights, part.distinct)

    with shown.stage("Training", "runs", (2 * (len(parts) + len(cuts)) - 1) * len(seeds)) as stage:

        def runs_of(training: Training, size: int | None = None) -> Runs:
            """With `size`, each seed trains on its own random part of that size."""
            found = []
            for seed in stage.counting(seeds):
                order = np.random.default_rng([seed, 1]).permutation(len(training.weights))
                weights = training.weights * (order < (size or len(order)))
                batch = max(min(batch_size, _room(weights, training.distinct)), 1)
                found.append(
                    run(
                        training._replace(weights=weights),
                        test,
                        steps=options.steps,
                        batch_size=batch,
                        seed=seed,
                    )
                )
            return Runs.of(found)

        def entry(name: str, size: int, leaks: int, runs: Runs) -> dict[str, Any]:
            if size not in randoms:
                randoms[size] = runs_of(whole, size) if size < len(first.numbers) else baseline
            return {
                "name": name,
                "samples": size,
                **recall(runs, test),
                "random": recall(randoms[size], test),
                "to_first": difference(runs, baseline, test),
                "to_random": difference(runs, randoms[size], test),
                "leaks": leaks,
            }

        baseline, randoms = runs_of(whole := training_of(first)), dict[int, Runs]()
        entries = [entry(first.name, len(first.numbers), first.leaks, baseline)]
        entries += [
            entry(part.name, len(part.numbers), part.leaks, runs_of(training_of(part))) for part in parts[1:]
        ]
        for name, threshold, weights in cuts:
            runs = runs_of(whole._replace(weights=weights))
            entries.append(entry(name, int(np.count_nonzero(weights)), 0, runs) | {"threshold": threshold})
    return Comparison(entries, len(tested), tuple(shown.notes))


def _room(weights: np.ndarray, distinct: tuple[str, np.ndarray] | None) -> int:
    """The largest batch that an epoch fills."""
    if distinct is None:
        return int(min(weights.sum(), np.count_nonzero(weights)))
    chances = np.minimum(np.bincount(distinct[1], weights), 1)
    return int(chances.sum() - 4 * (chances * (1 - chances)).sum() ** 0.5)  # fractions come only by chance


def _for_each(flag: str, given: tuple[str, ...], count: int) -> Sequence[str | None]:
    if len(given) not in (0, 1, count):
        raise UsageError(
            f"--{flag} is given {len(given)} times for {count} selections: give one, or one for each"
        )
    return given if len(given) == count else [given[0] if given else None] * count


def _part(
    name: str,
    reader: Selection,
    share: float,
    weights: str | None,
    distinct: str | None,
    sweep: str | None,
    options: CompareOptions,
) -> _Part:
    _, times, groups = ask_rules(reader, None, weights, [distinct] if distinct else [])
    with closing(SampleTable(reader)) as table:
        drawn, swept = _drawn(table, share), table.numbers("--sweep", sweep) if sweep else None
    if swept is not None and len(np.unique(swept[~np.isnan(swept)])) < 2:
        raise UsageError(f"--sweep {sweep!r:.200} cannot rank {name}: it has fewer than two different values")
    if len(options.weights) > 1 or len(options.distinct) > 1:
        name += "".join(
            f", {flag} {one}" for flag, one in (("weights", weights), ("distinct", distinct)) if one
        )
    times = np.ones(len(reader)) if times is None else times
    apart = (distinct, numbered(groups[0])) if distinct else None
    part = _Part(name, reader, np.arange(len(reader)), times, apart, swept).only(drawn & (times > 0))
    _require_pairs(name, part.numbers, thinned=share < 1)
    return part


def _drawn(table: SampleTable, share: float) -> np.ndarray:
    """Of the samples with a caption. Their keys decide, so selections of one dataset keep the same ones."""
    chosen = table.groups("compare", "key") % 2**32 < share * 2**32
    return chosen & (table.numbers("compare", "captions") > 0)


def _require_pairs(name: str, numbers: np.ndarray, *, thinned: bool) -> None:
    if len(numbers) < 2:
        raise UsageError(
            f"{name} has fewer than two samples with a caption" + " in its thinned part" * thinned
        )


def _without_leaks(
    parts: list[_Part], test: Selection, options: CompareOptions, progress: Progress
) -> Iterator[_Part]:
    """The views of one dataset share one search."""
    places = [(part.reader.whole.store.root, part.reader.numbers_in_whole()[part.numbers]) for part in parts]
    kept: dict[str, np.ndarray] = {}
    for part, (root, own) in zip(parts, places, strict=True):
        if root not in kept:
            used = np.unique(np.concatenate([numbers for other, numbers in places if other == root]))
            kept[root] = used[_not_in(part.reader.whole.only(used), test, options, progress)]
        if (clean := np.isin(own, kept[root])).sum() < 2:
            raise UsageError(
                f"nothing of {part.name} is left to train on: its samples are in {options.test} too"
            )
        if leaks := int((~clean).sum()):
            progress.tell(
                f"{leaks:,} samples of {part.name} were left out, as the test set has them or their copies."
            )
        yield part.only(clean)._replace(leaks=leaks)


def _not_in(chosen: Selection, test: Selection, options: CompareOptions, progress: Progress) -> np.ndarray:
    """As `select --not-in`, and with `--similar auto` where both have embeddings that it knows."""
    flags = dict[str, Any]()
    with suppress(UsageError):
        if all(similarity(one, "auto", options.model) for one in (chosen, test)):
            flags = {"similar": "auto", "model": options.model}
    with ExitStack() as stack:
        scratch = Store(stack.enter_context(tempfile.TemporaryDirectory(prefix="prep-")))
        table = stack.enter_context(closing(SampleTable(chosen, progress)))
        return Sieve(table, SelectOptions(not_in=options.test, dry_run=True, **flags), scratch, stack).numbers


def _cuts(first: _Part, options: CompareOptions) -> list[tuple[str, float, np.ndarray]]:
    """For each share its name, the lowest value that stays, and the weights that are left."""
    if first.swept is None:
        return []
    best, cuts = np.argsort(-first.swept, kind="stable")[: np.count_nonzero(~np.isnan(first.swept))], []
    for share in options.shares if len(best) else ():
        kept = best[: max(round(share * len(first.swept)), 1)]
        weights, threshold = np.zeros(len(first.weights)), float(first.swept[kept[-1]])
        weights[kept] = first.weights[kept]
        cuts.append((f"--top {share:g} --by {options.sweep} (from {threshold:.4g} up)", threshold, weights))
    return cuts


def _tell_of_judges(readers: list[Selection], options: CompareOptions, progress: Progress) -> None:
    if not (models := sorted({options.model, options.text_model} - {MODEL, TEXT_MODEL})):
        return
    heads = (
        (one.name, one.first_head(reader.shards)) for reader in readers for one in annotations_of(reader)
    )
    origins = [(name, head[0]) for name, head in heads if head]
    for model in models:
        # The name may be that of a column of vectors, which a model wrote, or the user.
        record = next((origin for name, origin in origins if name == model), None) or model_record(model)
        if "model" not in record:
            continue
        if any(origin.get("kind") == "score" and same_model(origin, record) for _, origin in origins):
            progress.tell(f"{model} scored these samples, and now judges them: it will favour what it chose.")
        elif _was_trained_on_pairs(record["model"]):
            progress.tell(
                f"{model} was trained on pairs, so it will favour what any such model would choose."
            )


def _was_trained_on_pairs(model: str) -> bool:
    from prep.annotate.encoders.pretrained import pretrained_kind
    from prep.annotate.models import ModelFiles

    try:
        kind = pretrained_kind(ModelFiles(model))
    except PrepError:  # the other models that can be loaded are open_clip's
        return True
    return kind.sees and kind.reads
