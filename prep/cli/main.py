"""The `prep` command: its verbs, and how each kind of failure ends it.

A verb imports what it needs when it runs, so `--help` stays quick.
"""

import gc
import signal
import sys
from typing import Annotated, NoReturn

import typer

from prep import __version__
from prep.cli import (
    annotate,
    annotating,
    balance,
    build,
    compare,
    eval,
    inspect,
    report,
    search,
    select,
    tokenizer,
)
from prep.cli.output import say
from prep.errors import PrepError, UsageError


def _show_version(asked: bool) -> None:
    if asked:
        say(__version__)
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Turn videos, images and captions into WebDataset shards for contrastive training."""


def _application() -> typer.Typer:
    app = typer.Typer(
        callback=_options,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for verb in (
        *(build.build, inspect.inspect, inspect.verify, report.report),
        *(annotating.embed, annotating.score, annotating.caption, annotate.annotate, balance.balance),
        *(search.search, select.select, select.rewrite, select.merge, compare.compare),
    ):
        app.command()(verb)
    app.command("eval")(eval.evaluate)
    tokenizers = typer.Typer(help="Work with tokenizers.")
    tokenizers.command()(tokenizer.train)
    app.add_typer(tokenizers, name="tokenizer")
    return app


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that clean-up runs
    try:
        status = _application()(sys.argv[1:] or ["--help"], prog_name="prep", standalone_mode=False)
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
