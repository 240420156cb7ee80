"""The `prep` command: its verbs, and how each kind of failure ends it.

Only the verb that is named gets imported, so `--help` and short commands stay quick.
"""

import gc
import signal
import sys
from collections.abc import Container
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from prep import __version__
from prep.cli.output import say
from prep.errors import PrepError, UsageError

# Each verb's file and function in this folder, and its line in the list of verbs.
_VERBS = {
    "build": ("build.build", "Build a dataset from media and captions."),
    "inspect": ("inspect.inspect", "Summarise a dataset."),
    "verify": ("inspect.verify", "Check every checksum."),
    "report": ("report.report", "Write a page to choose thresholds with."),
    "embed": ("annotating.embed", "Add a vector for each sample."),
    "score": ("annotating.score", "Add how well each caption fits."),
    "caption": ("annotating.caption", "Add a caption that a model writes."),
    "annotate": ("annotate.annotate", "Add the columns of your own table."),
    "balance": ("balance.balance", "Add weights that thin out common concepts."),
    "search": ("search.search", "Show the samples that match a text."),
    "select": ("select.select", "Choose samples and captions for a view or a copy."),
    "rewrite": ("select.rewrite", "Copy a dataset with other captions or tokens."),
    "merge": ("select.merge", "Copy datasets into one."),
    "compare": ("compare.compare", "Show which selection trains the better model."),
    "eval": ("eval.evaluate", "Measure a model on a dataset."),
    "tokenizer train": ("tokenizer.train", "Train a tokenizer on captions."),
}


def _show_version(asked: bool) -> None:
    if asked:
        say(__version__)
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Turn photos, videos and captions into WebDataset shards for training CLIP-style models."""


def _application(words: Container[str] | None = None) -> typer.Typer:
    """The verbs that are not among `words` are only listed."""
    app = typer.Typer(
        callback=_options,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    tokenizers = typer.Typer(help="Work with tokenizers.")
    for name, (place, line) in _VERBS.items():
        (group, _, verb), (file, function) = name.rpartition(" "), place.split(".")
        is_asked = words is None or (group or verb) in words
        run = getattr(import_module(f"prep.cli.{file}"), function) if is_asked else lambda: None
        (tokenizers if group else app).command(verb, short_help=line)(run)
    app.add_typer(tokenizers, name="tokenizer")
    return app


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that clean-up runs
    gc.set_threshold(10_000)  # At Python's own, collecting takes a tenth of a driver's time.
    try:
        status = _application(sys.argv[1:3])(
            sys.argv[1:] or ["--help"], prog_name="prep", standalone_mode=False
        )
    except PrepError as error:
        _fail(str(error), 2 if isinstance(error, UsageError) else 1)
    except typer.TyperException as error:
        _fail(error.format_message(), error.exit_code)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
    except (KeyboardInterrupt, typer.Abort):
        status = 130
    if status == 130:
        _fail("interrupted; the same command carries on", 130)
    gc.freeze()  # or the last collection takes a tenth of a second
    sys.exit(status or 0)


def _fail(message: str, status: int) -> NoReturn:
    say(f"prep: {' '.join(message.splitlines())}", error=True)
    sys.exit(status)
