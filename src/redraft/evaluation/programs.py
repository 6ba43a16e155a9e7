"""Takes the code out of an answer, and runs it against tests in a process of its own."""

import ast
import json
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event

CPU_SECONDS = 10
WALL_SECONDS = 30  # for a program that sleeps
POLL_SECONDS = 0.1
MEMORY_BYTES = 2**31
FILE_BYTES = 2**24
FENCE = re.compile(r"^[ \t]*```[ \w+-]*\n(.*?)(?:^[ \t]*```|```\s*\Z|\Z)", re.DOTALL | re.MULTILINE)
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)
# Only a run that reaches the last line writes the proof, so exiting early with status 0 is no pass.
RUNNER = """
import json, os, random, resource, sys
def main(pieces, limits, proof, path):
    for name, limit in limits.items():
        resource.setrlimit(getattr(resource, name), (limit, limit))
    random.seed(0)
    scope = {"__name__": "answer"}
    for piece in pieces:
        exec(piece, scope)
    with open(path, "w") as file:
        file.write(proof)
    os._exit(0)
main(**json.load(sys.stdin))
"""


@dataclass(frozen=True)
class Tests:
    checks: str
    setup: str = ""
    opening: str = ""  # code that the prompt gave, ending in a signature that a bare body continues

    def code_in(self, answer: str) -> list[str]:
        """The blocks of an answer that define something."""
        blocks = FENCE.findall(answer) or [answer]
        if self._continued_by(blocks[0]):
            return [_without_examples(self.opening + blocks[0])]
        return [code for block in blocks if (code := _without_examples(textwrap.dedent(block)))]

    def passed_by(self, answer: str, cancelled: Event | None = None) -> bool:
        code = self.code_in(answer)
        return bool(code) and run_program([self.setup, self.opening, *code, self.checks], cancelled)

    def _continued_by(self, code: str) -> bool:
        """Whether this is a bare body, and not the whole function again."""
        names = re.findall(r"^def \w+\(", self.opening, re.MULTILINE)
        indented = code.lstrip("\n").startswith((" ", "\t"))
        return bool(names and indented and names[-1] not in code and _parse(self.opening + code))


def _without_examples(code: str) -> str:
    """Up to the last definition, and the plain assignments after it. Empty if it defines nothing."""
    statements = _parse(code)
    defining = [
        index for index, each in enumerate(statements) if isinstance(each, DEFINITIONS) or _is_lambda(each)
    ]
    if not defining:
        return ""
    names = {"input", *(getattr(each, "name", "") for each in statements)}
    for each in statements[defining[-1] + 1 :]:
        used = {node.id for node in ast.walk(each) if isinstance(node, ast.Name)}
        if not isinstance(each, ast.Assign) or used & names:
            return "\n".join(code.split("\n")[: each.lineno - 1])
    return code


def _is_lambda(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Lambda)


def _parse(code: str) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(code).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []


def run_program(pieces: list[str], cancelled: Event | None = None) -> bool:
    """Limits stop accidents, not attacks: the program can still reach the user's files and network."""
    limits = {"RLIMIT_CPU": CPU_SECONDS, "RLIMIT_FSIZE": FILE_BYTES, "RLIMIT_CORE": 0}
    if sys.platform == "linux":  # macOS refuses this one
        limits["RLIMIT_AS"] = MEMORY_BYTES
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        tempfile.TemporaryFile("w+") as job,
    ):
        proof, path = secrets.token_hex(), Path(scratch) / ".proof"
        json.dump({"pieces": pieces, "limits": limits, "proof": proof, "path": str(path)}, job)
        job.seek(0)
        with subprocess.Popen(
            [sys.executable, "-I", "-c", RUNNER], cwd=scratch, env={}, start_new_session=True,
            stdin=job, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL,
        ) as process:  # fmt: skip
            try:
                _wait(process, cancelled or Event())
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)  # and whatever it started
        return path.is_file() and path.read_bytes() == proof.encode()


def _wait(process: subprocess.Popen[bytes], cancelled: Event) -> None:
    """Ctrl-C reaches neither this thread nor the program's process group, so it comes as `cancelled`."""
    deadline = time.monotonic() + WALL_SECONDS
    while process.returncode is None and not cancelled.is_set() and time.monotonic() < deadline:
        with suppress(subprocess.TimeoutExpired):
            process.wait(POLL_SECONDS)
