"""What `build` and `inspect` print about a dataset."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from prep.cli.output import say, say_fields
from prep.dataset.info import DatasetInfo
from prep.report.facts import describe, human_bytes, token_fit

if TYPE_CHECKING:
    from prep.builder.dry_run import Preview
    from prep.manifest.manifest import Manifest


def show_dataset(location: str, info: DatasetInfo) -> None:
    say_fields([("Dataset", location), *describe(info)])
    for warning in token_fit(info).warnings(info.recipe):
        say(f"Warning: {warning}", error=True)


def show_preview(manifest: "Manifest", seen: "Preview") -> None:
    say_fields(_preview_fields(manifest, seen))
    say("")
    say("# The layout that was used. To change it, save it as a .toml file, and pass that as --layout.")
    for line in manifest.layout_text().splitlines():
        say(line)


def _preview_fields(manifest: "Manifest", seen: "Preview") -> Iterator[tuple[str, str]]:
    yield "Layout", manifest.layout
    yield "Media root", manifest.media_root
    yield "Rows", f"{seen.rows:,}" + (f" ({seen.unselected:,} not selected)" if seen.unselected else "")
    if manifest.warning:
        yield "Warning", manifest.warning
    for record in seen.records:
        end = "end" if record.end is None else f"{record.end:g} s"
        span = "" if record.start is None and record.end is None else f" [{record.start or 0:g} s to {end}]"
        yield f"  row {record.row}", f"{record.source}{span}: {record.caption[:100]}"
    if seen.rejections.count:
        yield "Problems", seen.rejections.describe() + manifest.advice(seen.rejections.commonest)
    others = {"missing": seen.missing, "URLs for --download": seen.urls, "not checked": seen.unchecked}
    yield "Files", ", ".join([f"{seen.found:,} exist", *(f"{n:,} {kind}" for kind, n in others.items() if n)])
    if seen.bytes is None:
        yield "Expected", "unknown, as no file could be tried"
    else:
        yield "Expected", f"about {seen.samples:,} samples and {human_bytes(seen.bytes)}, less any rejections"
