"""What can be checked in the manual without running it: its links, and the spelling of its commands."""

import re
import shlex

import pytest
import typer

from prep.cli.main import _application
from tests.pages import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return BLOCK.sub("", page.read_text())


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    return [target.partition("#")[::2] for target in targets if "://" not in target]


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in links(page):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_leads_to_every_page():
    assert {ROOT / name for name, _ in links(PAGES[0])} >= set(PAGES[1:])


@each_page
def test_commands_parse(page):
    blocks = [block for language, block in BLOCK.findall(page.read_text()) if language == "sh"]
    lines = re.findall(r"^prep .*", "".join(blocks).replace("\\\n", " "), re.M)
    # In a sentence, a command with no arguments is only being named.
    mentioned = re.findall(r"`(prep [^`]+)`", prose(page))
    program = typer.main.get_command(_application())
    for line in lines + mentioned:
        command, words = program, shlex.split(line, comments=True)[1:]
        while words and words[0] in getattr(command, "commands", ()):
            command = command.commands[words.pop(0)]
        if "--help" not in words and (words or line in lines):
            assert not hasattr(command, "commands"), f"no such command: {line}"
            command.make_context(line, words)
