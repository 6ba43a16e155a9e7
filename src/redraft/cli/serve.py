import signal
import socket
import sys
from contextlib import suppress
from operator import methodcaller
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from redraft.cli.flags import ModelFlags
from redraft.errors import RedraftError, needs_extra, require

if TYPE_CHECKING:
    from redraft.llm import LLM


def serve(
    source: ModelFlags,
    host: Annotated[str, Option(help="Anything but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="REDRAFT_API_KEY", help="Clients must send it.")] = None,
    max_queue: Annotated[int, Option(min=1, help="Sequences running or waiting; more get a 429.")] = 256,
) -> None:
    """Serve an OpenAI-compatible API and a playground."""
    with needs_extra("serve"):
        from redraft.server.access import is_loopback
        from redraft.server.app import Service

    require(api_key or is_loopback(host), f"serving on {host!r} needs --api-key or REDRAFT_API_KEY")
    listener = _bind(host, port)  # before the model loads, which may take minutes
    llm = source.load()
    # A folder's path is no client's business.
    model_id = (
        source.model if source.model and not Path(source.model).expanduser().is_dir() else llm.checkpoint.name
    )
    service = Service(llm, model_id, api_key, max_queue)
    server = service.http_server()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)  # drains; a second Ctrl-C does not wait
    _warm_up(llm)

    listener.listen()
    address = f"[{host}]" if ":" in host else host
    print(f"Serving {model_id} at http://{address}:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
    service.run(server, listener)


def _warm_up(llm: "LLM") -> None:
    """Does once what a first client would wait for: compiling the decoder's kernels and the chat template."""
    llm.engine.runner.apply(methodcaller("prepare_to_serve", llm.engine.scheduler.step_tokens))
    llm.generate([[0] * 4], max_tokens=8, ignore_eos=True)
    with suppress(RedraftError):  # the model may have no template, or one that wants other messages
        llm.tokenizer.encode_chat([{"role": "user", "content": "Hello"}])


def _bind(host: str, port: int) -> socket.socket:
    # Asyncio turns off Nagle's delay only on sockets that name their protocol.
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        raise RedraftError(
            f"cannot listen on {host}:{port} ({error.strerror}); try another --port or --host"
        ) from None
    return listener
