"""A dataset in a few lines, for the terminal and the report alike."""

from collections.abc import Iterator

from prep.dataset.info import REJECTED_FILE, DatasetInfo
from prep.text.fit import TokenFit

_BOOKKEEPING = ("dropped", "shards", "added_captions", "fence", "first_rows")
_MADE = {"select": "Selected", "rewrite": "Rewritten", "merge": "Merged"}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def human_bytes(size: float) -> str:
    for unit in ("kB", "MB", "GB", "TB"):
        size /= 1000
        if size < 1000 or unit == "TB":
            break
    return f"{size:,.1f} {unit}"


def made_by(info: DatasetInfo) -> str:
    """The command that began the dataset."""
    if info.selection.keys() & {"captions", "tokenizer", "context_length"}:
        return "rewrite"
    if "with" in info.selection:
        return "merge"
    return "select" if info.selection else "build"


def token_fit(info: DatasetInfo) -> TokenFit:
    counts = info.counts
    return TokenFit(counts.captions, counts.tokens, counts.unknown_tokens, counts.cut_captions)


def describe(info: DatasetInfo) -> Iterator[tuple[str, str]]:
    counts, recipe, fit = info.counts, info.recipe, token_fit(info)
    shards, captions = counted(len(info.shards), "shard"), counted(counts.captions, "caption")
    size = human_bytes(sum(shard.bytes for shard in info.shards))
    shards += " of another dataset" * bool(info.view)
    yield "Samples", f"{counts.samples:,} with {captions}, in {shards} ({size})"
    if counts.uncaptioned:
        yield "Uncaptioned", counted(counts.uncaptioned, "sample")
    yield "Rows", f"{counts.rows:,}" + (f" ({counts.unselected:,} not selected)" if counts.unselected else "")
    reasons = _tally(counts.reasons)
    yield "Rejected", f"{counts.rejected:,} ({reasons}), listed in {REJECTED_FILE}" if reasons else "0"
    frames = f"{recipe.frames} at {recipe.size} px"
    if recipe.frames != 1 or recipe.sampling != "uniform":  # which says nothing about photos
        frames += f", {recipe.sampling}"
    if recipe.stores_clips:
        frames = f"{recipe.store_fps:g} a second at {recipe.size} px" + ", with sound" * recipe.audio
    yield "Frames", f"{frames}, {recipe.resize}, {recipe.storage}"
    yield (
        "Tokens",
        f"{recipe.tokenizer_name}: {fit.unknown_share:.1%} unknown, {fit.cut_share:.1%} of captions cut",
    )
    fallbacks = ""
    if counts.cpu_fallbacks:
        fallbacks = f"; {counts.cpu_fallbacks:,} samples were left to PyAV on the CPU"
        fallbacks += f" ({_tally(counts.cpu_fallback_reasons)})" * bool(counts.cpu_fallback_reasons)
    yield "Decoder", f"{info.decoder} on {info.device}{fallbacks}"
    if info.selection:
        given = {key: value for key, value in info.selection.items() if key not in _BOOKKEEPING}
        yield (
            "View" if info.view else _MADE[made_by(info)],
            ", ".join(f"{key}: {_listed(value)}" for key, value in given.items()),
        )
    if dropped := info.selection.get("dropped"):
        yield "Dropped", ", ".join(f"{count:,} by {step}" for step, count in dropped.items())


def _tally(reasons: dict[str, int]) -> str:
    commonest = sorted(reasons.items(), key=lambda pair: -pair[1])
    return ", ".join(f"{count:,} {reason}" for reason, count in commonest)


def _listed(value: object) -> object:
    return " ".join(map(str, value)) if isinstance(value, list | tuple) else value
