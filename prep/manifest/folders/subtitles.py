"""SRT and WebVTT: each cue, or a run of cues, is a caption with a span."""

import html
import re
from collections.abc import Iterator
from dataclasses import replace
from io import StringIO
from typing import NamedTuple

from prep.errors import Reason
from prep.manifest.entries import Entry, RowError, malformed
from prep.manifest.folders.sidecars import File
from prep.manifest.options import ManifestOptions
from prep.manifest.times import parse_span
from prep.media.files import suffix

LANGUAGE = re.compile(r"[A-Za-z]{2,3}(?:[-_][A-Za-z0-9]+)*")
_TIMING = re.compile(r"\s*(\S+?)\s*-{1,2}>\s*(\S+).*", re.DOTALL)
_LOOKS_TIMED = re.compile(
    r"\s*\S{0,16}\d:\d\S{0,16}\s*-->|\s*\S{1,24}\s*-->\s*\d+:\d|\s*(\d+:)+\d+[.,]\d+\s.{0,8}\d:\d"
)
_TIME = r"(\d+(?::\d\d)*(?:[.,]\d+)??)s?"
# A start, an end and a text, as in Audacity's labels and Whisper's output. A cue's settings are no text.
TIMED_LINE = re.compile(
    rf"[(\[]?{_TIME}(?: ?(?:-+>?|\u2013|to|,(?= ?[\d:.]+s?[,)\]])) ?|\s){_TIME}"
    r"(?:[)\]\s#]|[:,](?!\d))+(?!\w+:\S)(\S.*)"
)
_TAG = re.compile(r"<rt>[^<]*|</?[A-Za-z][^<>]*>|<[\d:.]+>|\{\\[^{}]*\}")  # <rt> is a reading aid, not speech
_TOUCHING = 0.05  # seconds between cues that follow each other on screen
_LONGEST_PAUSE = 2.0  # seconds of silence that merging may bridge


class _Cue(NamedTuple):
    line: int
    start: float
    end: float
    text: list[str]
    error: RowError | None = None


def in_language(video: str, files: list[File], language: str | None) -> list[File]:
    """The first file of each language. With none asked for, the file that names none."""
    by_language: dict[str, File] = {}
    for file in files:
        tag = file.name.removeprefix(video).removeprefix(video.rpartition(".")[0])[1:-4]
        if not tag or LANGUAGE.fullmatch(tag):
            by_language.setdefault(tag.lower(), file)
    if (wanted := (language or "").lower()) in by_language:
        return [by_language[wanted]]
    return [file for tag, file in by_language.items() if not wanted or re.split("[-_]", tag)[0] == wanted]


def read_cues(text: str, whole: Entry, options: ManifestOptions) -> Iterator[Entry]:
    """The entries of one subtitle file, which is the place of `whole`."""
    cues = _without_repeats(_cues(text, suffix(whole.place) == ".txt"))
    for line, start, end, said, error in _merged(cues, options.merge_cues) if options.merge_cues else cues:
        place = f"{whole.place}, line {line}"
        yield replace(whole, place=place, caption=" ".join(said), start=start, end=end, error=error)
    if not cues:
        cause = f"it has no cues as {options.encoding or 'utf-8'} text; --encoding names another encoding"
        yield replace(whole, error=RowError(Reason.EMPTY_CAPTION, cause))


def _cues(text: str, is_plain: bool) -> Iterator[_Cue]:
    """A cue runs from its timing line to the next, since real files have too many or too few blank lines."""
    start, timing, body = 0, "", list[str]()
    for number, line in enumerate((one.removeprefix("\ufeff") for one in StringIO(text)), 1):
        if is_plain and not timing and (match := TIMED_LINE.match(line.strip())):
            yield _cue(number, f"{match[1]} --> {match[2]}", [match[3]])
        elif _LOOKS_TIMED.match(line) or _is_broken_timing(line, body):
            if body and (body[-1].strip().isdigit() or body[-2:-1] == ["\n"]):
                body.pop()  # the next cue's number or name
            if timing:
                yield _cue(start, timing, body)
            start, timing, body = number, line, []
        elif is_plain and not timing and line.strip("0123456789 \n") not in ("", "WEBVTT"):
            yield _Cue(number, 0, 0, [], malformed("the line is not a start, an end and a text"))
        else:
            body.append(line)
    if timing:
        yield _cue(start, timing, body)


def _is_broken_timing(line: str, body: list[str]) -> bool:
    """What is left of a time under a cue's number starts a cue, or it would join the caption before it."""
    return body[-2:-1] == ["\n"] and body[-1].strip().isdigit() and bool(re.search(r"\d\d:|->", line))


def _cue(line: int, timing: str, body: list[str]) -> _Cue:
    try:
        match = _TIMING.fullmatch(timing[:200])
        start, end = parse_span(match[1], match[2], decimal_comma=True) if match else (None, None)
        if start is None or end is None:
            raise malformed(f"{timing.strip()[:60]!r} is not a cue's START --> END")
    except RowError as error:
        return _Cue(line, 0, 0, [], error)
    first, *rest = ("\n" + "".join(body)).split("\n\n")  # a cue may have no text at all
    spoken = "\n".join(
        [first, *(block for block in rest if not block.lstrip().startswith(("NOTE", "STYLE", "REGION")))]
    )
    lines = (" ".join(html.unescape(each).split()) for each in _TAG.sub("", spoken).split("\n"))
    return _Cue(line, start, end, [each for each in lines if each])


def _without_repeats(cues: Iterator[_Cue]) -> list[_Cue]:
    """Automatic captions roll: a cue shows the last lines of the one before, and then perhaps a new one."""
    kept: list[_Cue] = []
    before: _Cue | None = None
    for cue in cues:
        rolls = before and not (before.error or cue.error) and cue.start <= before.end + _TOUCHING
        shown = before.text[-8:] if before and rolls else []
        count = max(n for n in range(len(shown) + 1) if cue.text[:n] == shown[len(shown) - n :])
        if not rolls or cue.text[count:]:
            kept.append(cue._replace(text=cue.text[count:]))
        elif cue.text:
            kept[-1] = kept[-1]._replace(end=max(kept[-1].end, cue.end))
        before = cue
    return kept


def _merged(cues: list[_Cue], length: float) -> list[_Cue]:
    kept = cues[:1]
    for cue in cues[1:]:
        held = kept[-1]
        fits = held.start <= cue.start <= held.end + _LONGEST_PAUSE and cue.end - held.start <= length + 1e-9
        if fits and not (held.error or cue.error):
            kept[-1] = held._replace(end=max(held.end, cue.end), text=held.text + cue.text)
        else:
            kept.append(cue)
    return kept
