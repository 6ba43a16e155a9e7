import signal
import socket
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from redraft.cli.flags import ModelFlags
from redraft.errors import RedraftError, needs_extra, require


def serve(
    source: ModelFlags,
    host: Annotated[str, Option(help="Anything but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="REDRAFT_API_KEY", help="Clients must send it.")] = None,
    max_queue: Annotated[int, Option(min=1, help="Sequences running or waiting; more get a 429.")] = 256,
) -> None:
    """Serve an OpenAI-compatible API and a playground."""
    with needs_extra("serve"):
        import uvicorn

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
    server = uvicorn.Server(uvicorn.Config(service.app(), log_level="warning"))
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)  # drains; a second Ctrl-C does not wait
    # So that no client waits for set-up.
    llm.generate([[0]], max_tokens=1, decoder="vanilla:steps=1", block_size=1)

    listener.listen()
    address = f"[{host}]" if ":" in host else host
    print(f"Serving {model_id} at http://{address}:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
    service.run(server, listener)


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
