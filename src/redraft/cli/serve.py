import logging
import signal
import socket
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from redraft import DEFAULT_MODEL
from redraft.cli.flags import Decoder, ModelFlags
from redraft.errors import RedraftError, needs_extra, require

if TYPE_CHECKING:
    from redraft.server.backend import Backend
    from redraft.server.worker import Worker


def serve(
    source: ModelFlags,
    decoder: Decoder = None,
    served_model_name: Annotated[
        str | None, Option(help="The name that clients see.  [default: the hub id, or the folder's name]")
    ] = None,
    data_parallel: Annotated[int, Option(min=1, help="Copies of the model, behind the one port.")] = 1,
    host: Annotated[str, Option(help="Anything but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="REDRAFT_API_KEY", help="Clients must send it.")] = None,
    max_queue: Annotated[int, Option(min=1, help="Sequences running or waiting; more get a 429.")] = 256,
    access_log: Annotated[bool, Option(help="Log each request to stderr, without its text.")] = True,
) -> None:
    """Serve OpenAI's and Anthropic's APIs, and a playground."""
    with needs_extra("serve"):
        from redraft.server.access import is_loopback

        require(api_key or is_loopback(host), f"serving on {host!r} needs --api-key or REDRAFT_API_KEY")
        require(served_model_name != "", "--served-model-name cannot be empty")
        listener = _bind(host, port)  # before the model loads, which may take minutes
        from redraft.server.app import Service

    backend = _start_backend(source, decoder, data_parallel, max_queue)
    service = Service(backend, _names(source.model, served_model_name, backend.model.name), api_key)
    server = service.http_server()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)  # drains; a second Ctrl-C does not wait
    logging.getLogger("redraft.access").setLevel(logging.INFO if access_log else logging.WARNING)

    listener.listen()
    address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    print(f"Serving {service.model_id} at {address}", file=sys.stderr, flush=True)
    service.run(server, listener)


def _start_backend(source: ModelFlags, decoder: str | None, replicas: int, max_queue: int) -> "Backend":
    from redraft.distributed.data_parallel import start_replicas
    from redraft.server.replicas import Replicas, run_replica

    if decoder:
        _check_before_loading(source, decoder)
    start_worker = partial(_start_worker, source, decoder, max_queue)
    if replicas > 1:
        main = partial(run_replica, start_worker)
        return Replicas(start_replicas(main, replicas, source.device, source.tensor_parallel), max_queue)
    worker = start_worker(source.device)
    worker.warm_up()
    return worker


def _check_before_loading(source: ModelFlags, decoder: str) -> None:
    from redraft.checkpoint.checkpoint import describe_checkpoint
    from redraft.checkpoint.shapes import SHAPE_PREFIX
    from redraft.engine.options import parse_options
    from redraft.engine.suitability import choose_decoder

    options, model = parse_options({"decoder": decoder}), source.model or DEFAULT_MODEL
    if not model.startswith(SHAPE_PREFIX):
        traits = {key: getattr(source, key) for key in ("revision", "block_size", "attention", "grid")}
        choose_decoder(options, describe_checkpoint(model, **traits))


def _start_worker(source: ModelFlags, decoder: str | None, max_queue: int, device: str | None) -> "Worker":
    from redraft.decoding import parse_decoder
    from redraft.server.worker import Worker

    llm = replace(source, device=device).load()
    llm.decoder = parse_decoder(decoder or llm.decoder)
    return Worker(llm, max_queue)


def _names(model: str | None, chosen: str | None, own: str) -> list[str]:
    """The first is shown to clients. A folder's path is not, but it is answered to."""
    if not model:
        return [chosen or own, DEFAULT_MODEL]
    folder = Path(model).expanduser()
    if folder.is_dir():
        return [chosen or own, model, str(folder.absolute()), str(folder.resolve())]
    return [chosen or model, model]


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
