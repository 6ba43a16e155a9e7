"""Runs the manual's code blocks, a page at a time in an empty folder, and follows its links.

A block under a comment such as `<!-- needs: a GPU -->` is only checked against the real flags and options.
"""

import ast
import inspect
import re
import shlex
import subprocess
from dataclasses import fields
from itertools import pairwise, takewhile
from pathlib import Path
from typing import NamedTuple

import pytest
from typer.main import get_command

from redraft import LLM, Options
from redraft.checkpoint.hub import Repository
from redraft.cli import app
from redraft.engine_setup import EngineSettings
from redraft.evaluation.runs import sweep

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^(<!-- needs: .+ -->\n)?```(\w*)\n((?:.*\n)*?)```$", re.MULTILINE)
COMMAND = re.compile(r"^.*<<'EOF'\n(?:.*\n)*?EOF$|^(?:.*\\\n)*.+$", re.MULTILINE)
WRITES_TEXT = ("echo", "cat")  # the only programs besides redraft that are run
COMMANDS = get_command(app).commands
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


class Block(NamedTuple):
    needs: str
    language: str
    code: str


def blocks(page):
    found = map(Block._make, FENCED.findall(page.read_text(encoding="utf-8")))
    return [block for block in found if block.language in ("sh", "python")]


def words_of(command):
    return shlex.split(command.replace("\\\n", "").partition("\n")[0], comments=True)


def redraft_arguments(words):
    starts = [
        index
        for index, (before, word) in enumerate(pairwise(["|", *words]))
        if word == "redraft" and (before in ("|", "&&", "-m") or "=" in before)
    ]
    after = words[starts[0] + 1 :] if starts else []
    return list(takewhile(lambda word: word not in ("|", ">", "&", "&&"), after))


def check_command(words):
    for word in words:
        if re.match(r"(\./)?(benchmarks|examples|recipes|tests)/", word):
            assert (ROOT / word).exists(), word
    if arguments := redraft_arguments(words):
        name, *flags = arguments
        COMMANDS[name].make_context(name, list(flags))
        for flag, value in pairwise(flags):
            if flag == "--decoder":
                sweep(value)


def check_python(code):
    def keywords(function, settings):
        return {*inspect.signature(function).parameters, *(field.name for field in fields(settings))}

    known = {f"llm.{name}": keywords(getattr(LLM, name), Options) for name in ("generate", "chat", "stream")}
    known["LLM"] = keywords(LLM, EngineSettings)
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Call) and (allowed := known.get(ast.unparse(node.func))):
            assert {keyword.arg for keyword in node.keywords if keyword.arg} <= allowed


@each_page
def test_every_block_uses_real_flags_options_and_files(page):
    for block in blocks(page):
        if block.language == "python":
            check_python(block.code)
        else:
            for command in COMMAND.findall(block.code):
                check_command(words_of(command))


def run_command(command, redraft):
    words, piped = words_of(command), b""
    if words and words[0] in WRITES_TEXT:
        writer = command.partition("| redraft")[0]
        piped = subprocess.run(["bash", "-c", writer], check=True, capture_output=True).stdout
    if arguments := redraft_arguments(words):
        assert words[0] in ("redraft", *WRITES_TEXT) and arguments[0] != "serve", f"mark {command!r}"
        outcome = redraft(*arguments, stdin=piped)
        assert outcome.status == 0, f"{command}\n{outcome.err}"


@each_page
def test_every_unmarked_block_runs(page, redraft, monkeypatch):
    def refuse(repository, *arguments, **settings):
        pytest.fail("this block needs a hub model; name tiny, or mark the block with what it needs")

    monkeypatch.setattr(Repository, "fetch", refuse)
    namespace = {"__name__": "__main__"}
    for block in blocks(page):
        if block.needs:
            continue
        if block.language == "python":
            exec(compile(block.code, page.name, "exec"), namespace)
        else:
            for command in COMMAND.findall(block.code):
                run_command(command, redraft)


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_every_link_leads_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} <= set(
        re.findall(r"docs/[\w-]+\.md", prose(ROOT / "README.md"))
    )
