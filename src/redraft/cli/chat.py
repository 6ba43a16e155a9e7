import sys
from contextlib import closing, suppress
from dataclasses import asdict
from typing import Annotated

from typer import Option

from redraft.cli.flags import DecodingFlags, ModelFlags, ReplyFlags, checked_options
from redraft.errors import RedraftError, require


def chat(
    source: ModelFlags,
    decoding: DecodingFlags,
    reply: ReplyFlags,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
) -> None:
    """Talk to a model in the terminal."""
    from redraft.cli.live import DraftView

    options = asdict(decoding) | reply.options()
    checked_options(options)
    llm = source.load()
    require(llm.tokenizer.template, "this model has no chat template; use generate --raw")
    with suppress(ImportError):
        import readline  # noqa: F401 (gives `input` editing and history)

    print("Ctrl-C stops an answer, /clear forgets the conversation, Ctrl-D leaves.", file=sys.stderr)
    opening = [{"role": "system", "content": system}] if system else []
    messages = opening
    while (line := _read_line()) is not None:
        if line == "/clear":
            messages = opening
        elif line:
            asked, view = [*messages, {"role": "user", "content": line}], DraftView()
            try:
                with closing(llm.drafts(asked, **options)) as drafts:
                    view.show(drafts)
            except KeyboardInterrupt:
                print("(stopped)", file=sys.stderr)
            except RedraftError as error:
                print(f"redraft: {error} (/clear starts afresh)", file=sys.stderr)
            if view.draft.text:
                messages = [*asked, {"role": "assistant", "content": view.draft.text}]


def _read_line() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return None
    except KeyboardInterrupt:
        print()
        return ""
