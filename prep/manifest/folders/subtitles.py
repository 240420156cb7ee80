"""SRT and WebVTT: each cue, or a run of cues, is a caption with a span."""

import html
import re
from collections.abc import Iterator
from typing import NamedTuple

from prep.errors import Reason
from prep.manifest.entries import MAX_ROW_CHARACTERS, Entry, RowError, malformed, read_lines, row_too_large
from prep.manifest.options import ManifestOptions
from prep.manifest.times import parse_span

SUBTITLE_SUFFIXES = (".vtt", ".srt")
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


def read_cues(location: str, name: str, source: str, path: str, options: ManifestOptions) -> Iterator[Entry]:
    """The entries of one subtitle file, for the video `source` at `path`."""
    cues = _without_repeats(_cues(location, options.encoding))
    if options.merge_cues:
        cues = _merged(cues, options.merge_cues)
    cue = None
    for cue in cues:
        place, caption = f"{name}, line {cue.line}", " ".join(cue.text)
        yield Entry(place, source, caption, cue.start, cue.end, path=path, error=cue.error)
    if cue is None:
        problem = (
            f"no cues found in it as {options.encoding or 'utf-8'} text; --encoding names another encoding"
        )
        yield Entry(name, source, path=path, error=RowError(Reason.EMPTY_CAPTION, problem))


def _cues(location: str, encoding: str | None) -> Iterator[_Cue]:
    """A cue runs from its timing line to the next, since real files have too many or too few blank lines."""
    start, timing, size = 0, "", 0
    body: list[str] = []
    is_plain = location.lower().endswith(".txt")
    for number, line in read_lines(location, encoding):
        if isinstance(line, RowError):
            size = MAX_ROW_CHARACTERS + 1
        elif is_plain and not timing and (match := TIMED_LINE.match(line.strip())):
            yield _cue(number, f"{match[1]} --> {match[2]}", [match[3]], 0)
        elif _LOOKS_TIMED.match(line) or _is_broken_timing(line, body):
            if body and (body[-1].strip().isdigit() or body[-2:-1] == ["\n"]):
                body.pop()  # the next cue's number or name
            if timing:
                yield _cue(start, timing, body, size)
            start, timing, size, body = number, line, 0, []
        elif is_plain and not timing and line.strip("0123456789 \n") not in ("", "WEBVTT"):
            yield _Cue(number, 0, 0, [], malformed("the line is not a start, an end and a text"))
        elif (size := size + len(line)) <= MAX_ROW_CHARACTERS:
            body.append(line)
    if timing:
        yield _cue(start, timing, body, size)


def _is_broken_timing(line: str, body: list[str]) -> bool:
    """What is left of a time under a cue's number starts a cue, or it would join the caption before it."""
    return body[-2:-1] == ["\n"] and body[-1].strip().isdigit() and bool(re.search(r"\d\d:|->", line))


def _cue(line: int, timing: str, body: list[str], size: int) -> _Cue:
    try:
        if size > MAX_ROW_CHARACTERS:
            raise row_too_large()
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


def _without_repeats(cues: Iterator[_Cue]) -> Iterator[_Cue]:
    """Automatic captions roll: a cue shows the last lines of the one before, and then perhaps a new one."""
    held = before = None
    for cue in cues:
        new = cue.text
        rolling = (
            before is not None and not (before.error or cue.error) and cue.start <= before.end + _TOUCHING
        )
        if before and rolling:
            most = min(len(before.text), len(new), 8)
            new = new[
                next(
                    count
                    for count in range(most, -1, -1)
                    if new[:count] == before.text[len(before.text) - count :]
                ) :
            ]
        before = cue
        if held and rolling and not new:
            if cue.text:
                held = held._replace(end=max(held.end, cue.end))
            continue
        if held:
            yield held
        held = cue._replace(text=new)
    if held:
        yield held


def _merged(cues: Iterator[_Cue], length: float) -> Iterator[_Cue]:
    held = None
    for cue in cues:
        if (
            held
            and not (held.error or cue.error)
            and held.start <= cue.start <= held.end + _LONGEST_PAUSE
            and cue.end - held.start <= length + 1e-9
        ):
            held = held._replace(end=max(held.end, cue.end), text=held.text + cue.text)
            continue
        if held:
            yield held
        held = cue
    if held:
        yield held
