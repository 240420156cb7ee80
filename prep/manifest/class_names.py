"""Labels that are codes, such as `7` or `n01440764`, and the files that give their names."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from prep.errors import UsageError
from prep.manifest.cells import class_code, is_blank, needs, opened, words
from prep.manifest.entries import read_lines
from prep.manifest.layouts import Layout, find_column, usual_names
from prep.media.files import suffix
from prep.media.locations import absolute

CLASS_CODE = re.compile(r"-?\d+(\.0)?|n\d{8}")
_NO_NAME = re.compile("[\0\t\udc80-\udcff]")  # a further column, or another encoding
_LINES = [
    re.compile(r"(?P<code>n\d{8})[\s,;:]+(\d+ )?(?P<name>.+)"),
    re.compile(r"(?P<code>\d+)[\s,;:]+(?P<name>.+)"),
    re.compile(r"(?P<name>.+?)[\s,;:]+(?P<code>\d+)"),
    re.compile(r"(?P<code>[^\t]+)\t(?P<name>.+)"),
]


class _CountedFromZero(dict[str, str]):
    def get(self, code: Any, default: Any = None) -> Any:
        if code == str(len(self)):
            raise UsageError(
                f"a label is {code}, and the {code} class names count from 0: if the labels count from 1, "
                "put each one's number before its name in the file of --class-names"
            )
        return super().get(code, default)


def label_column(layout: Layout) -> str:
    """The cell of the templates that may be a code."""
    names = needs(layout.template)
    likely = (name for name in names if re.search(r"label|class|categor|^\d+$", name.lower()))
    return (
        "label" if "label" in names else next(likely, names[0] if layout.class_names and names else "label")
    )


def about_codes(source: str, layout: Layout, labels: Iterable[Any]) -> str | None:
    """The doubt about labels that would go into captions as numbers."""
    codes = [str(label) for label in labels if not is_blank(label)]
    is_used = layout.class_names is None and label_column(layout) in needs(layout.template)
    if not (is_used and 2 * sum(bool(CLASS_CODE.fullmatch(code)) for code in codes) > len(codes)):
        return None
    return (
        f"the labels of {source} are codes such as {codes[0]}: pass --class-names FILE, which has a code and "
        "a name on each line, or --class-names '' to take the codes as they are"
    )


def read_class_names(file: str, codes: Collection[str] = (), must_fit: bool = False) -> dict[str, str]:
    """Names by their codes. Without codes they count from 0, or from 1 when all `codes` show that."""
    text = "".join(str(line) for _, line in read_lines(absolute(file), None)).strip()
    lines = [line for one in text.split("\n") if (line := one.rstrip(" \t,;").strip(" "))]
    is_value = suffix(file) == ".json" or text.startswith(("{", "['", '["'))
    pairs = (
        _in_value(opened(re.sub(r"(?<=[{,])\s*(\d+):", r"'\1':", text)))
        if is_value
        else _in_lines(lines, file)
    )
    if not pairs or not all(isinstance(name, str) and not _NO_NAME.search(name) for _, name in pairs):
        raise UsageError(
            f"cannot tell the class names in {file}: give a code and a name on each line, as UTF-8"
        )
    used, is_counted = set(map(class_code, codes)), pairs[0][0] is None
    if is_counted and must_fit and len(pairs) != len(used):
        return {}
    first = "0" not in used and len(pairs) == len(used)
    whole = {
        class_code(at if is_counted else code): _told_apart(code, name)
        for at, (code, name) in enumerate(pairs, first)
    }
    # A synset has several names. The first will do, unless another class has it too.
    short = {code: name.partition(",")[0] if code[0] == "n" else name for code, name in whole.items()}
    counts = Counter(name for code, name in short.items() if code in used or not used)
    names = {code: name if counts[name] < 2 else whole[code] for code, name in short.items()}
    return _CountedFromZero(names) if is_counted and not first else names


def _told_apart(code: Any, name: str) -> str:
    shared, own = usual_names()["@synsets"].get(str(code), ("", ""))
    return own if name == shared else words(name)


def _in_value(value: Any) -> list[tuple[Any, Any]]:
    """Each code and name. The codes are None where only the order gives them."""
    if isinstance(value, list):
        return [_in_row(item) if isinstance(item, dict) else (None, item) for item in value]
    if not isinstance(value, dict):
        return []
    if inner := find_column("id2label|categories|classes|names|labels", tuple(value)):
        return _in_value(value[inner])
    if all(isinstance(one, list) and one for one in value.values()):  # Keras: "0": ["n01440764", "tench"]
        return [
            (code, _told_apart(one[0], str(one[-1]))) for key, one in value.items() for code in (key, one[0])
        ]
    is_by_name = all(CLASS_CODE.fullmatch(str(code)) for code in value.values())
    return [pair[::-1] if is_by_name else pair for pair in value.items()]


def _in_row(row: dict[str, Any]) -> tuple[Any, Any]:
    name = find_column(
        "@class_name", tuple(key for key, cell in row.items() if not CLASS_CODE.fullmatch(str(cell)))
    )
    others = tuple(key for key in row if key != name)
    return row.get(find_column("@class_code", others) or ""), row.get(name or "")


def _in_lines(lines: list[str], file: str) -> list[tuple[Any, Any]]:
    if items := re.findall(r'name: "(.+)"\s+(?:label_)?id: (\d+)', "\n".join(lines)):  # a .pbtxt, as AVA has
        return [(code, name) for name, code in items]
    for at, line in enumerate(lines[:3]):  # a title may stand above a header
        separator = max("\t;|,", key=line.count)
        header = tuple(cell.strip('" ') for cell in line.split(separator))
        is_table = header[1:] or (not at and suffix(file) in (".csv", ".tsv"))
        if is_table and find_column("@class_name", header) and not any(map(CLASS_CODE.fullmatch, header)):
            rows = csv.reader(lines[at + 1 :], delimiter=separator, skipinitialspace=True)
            return [_in_row(dict(zip(header, map(str.strip, row), strict=False))) for row in rows]
    lines = [line.replace('"', "") for line in lines]
    for pattern in _LINES:
        matches = list(map(pattern.fullmatch, lines))
        pairs = [(match["code"], re.sub(r"^/\w/", "", match["name"])) for match in matches if match]
        # Names may have numbers of their own, as `20 degrees` and `Acura TL 2012` do. Then one part repeats.
        if len(dict(pairs)) == len(pairs) and 2 * len({name for _, name in pairs}) > len(lines) - 1:
            return pairs if all(matches[len(lines) > 2 :]) else []  # the first line may be a header
    return [(None, line) for line in lines]
