"""The `redraft` command. Each command imports what it needs when it runs, so `--help` needs no torch."""

import atexit
import errno
import gc
import io
import logging
import os
import sys
from typing import NoReturn

import typer

from redraft.cli import bench, chat, check, convert, distill, evaluate, generate, quantize, serve, train, tune
from redraft.cli.flags import expand_groups
from redraft.errors import RedraftError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

app = typer.Typer(
    help="Run, train and evaluate diffusion language models, with decoding that can take a token back.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    generate.generate, chat.chat, serve.serve, convert.convert, distill.distill, train.train, bench.bench,
    tune.tune, check.check, quantize.quantize,
):  # fmt: skip
    app.command()(expand_groups(command))
app.command("eval")(expand_groups(evaluate.evaluate))


def main() -> NoReturn:
    logging.basicConfig(format="redraft: %(message)s")
    # Or Python spends its last half second collecting what the system frees anyway.
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a narrow locale must not cost the answer
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="redraft", standalone_mode=False))
    except BrokenPipeError:
        # The reader has gone, as with `| head`. Python would complain again while flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
        _fail(f"{cause}; make room, and the same command carries on" if error.errno in NO_ROOM else cause)
    except RedraftError as error:
        _fail(str(error))
    except typer.TyperException as error:
        _fail(f"{error.format_message()} See --help.", status=2)


def _fail(message: str, status: int = 1) -> NoReturn:
    print("redraft:", *message.splitlines(), file=sys.stderr)
    sys.exit(status)
