"""The routes."""

import asyncio
import socket
import threading
import time
from collections.abc import Sequence
from typing import Any, TypeVar

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from redraft.errors import RedraftError
from redraft.server import playground
from redraft.server.access import check_access
from redraft.server.access_log import AccessLog
from redraft.server.apis.completions import ChatBody, ChoicesBody, ChoicesReply, CompletionBody
from redraft.server.apis.messages import MessagesBody, MessagesReply
from redraft.server.apis.reply import Reply
from redraft.server.apis.responses import History, ResponsesBody
from redraft.server.apis.responses_reply import ResponsesReply
from redraft.server.apis.tokens import DetokenizeBody, TokenizeBody
from redraft.server.backend import Backend, Call, Order
from redraft.server.connection import Connection
from redraft.server.errors import ApiError
from redraft.server.metrics import Metrics
from redraft.server.protocol import Body, ForModel

B = TypeVar("B", bound=ForModel)
MAX_BODY_BYTES = 2**20
SHORT_BODY_BYTES = 4096
PAGE_POLICY = {"Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"}


class Service:
    def __init__(self, worker: Backend, names: Sequence[str], api_key: str | None) -> None:
        """The model answers to all of `names` and to its own, but is listed under the first."""
        self.worker, self.served, self.api_key = worker, worker.model, api_key
        self.model_id = names[0]
        self._names = {name.rstrip("/") for name in [*names, self.served.name]}
        self.metrics, self.history = Metrics(), History()
        self.card = {
            "id": self.model_id,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "redraft",
            "root": self.model_id,
            "max_model_len": self.served.context,
            "context_length": self.served.context,
        }
        self._watchers: set[asyncio.Task[None]] = set()

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)
        guarded = APIRouter(dependencies=[Depends(self.authorise)])
        guarded.post("/v1/chat/completions")(self.chat_completions)
        guarded.post("/v1/completions")(self.completions)
        guarded.post("/v1/responses")(self.responses)
        guarded.post("/v1/messages")(self.messages)
        guarded.post("/v1/messages/count_tokens")(self.count_tokens)
        guarded.post("/tokenize")(self.tokenize)
        guarded.post("/detokenize")(self.detokenize)
        guarded.get("/v1/models")(self.models)
        guarded.get("/v1/models/{name:path}")(self.model)
        guarded.get("/metrics")(self.scrape)
        guarded.get("/playground.json")(self.offers)
        app.include_router(guarded)
        app.get("/health")(self.health)
        app.get("/")(self.page)
        app.mount("/static", StaticFiles(directory=playground.STATIC))
        for kind in (ApiError, RedraftError, HTTPException, ClientDisconnect, Exception):
            app.add_exception_handler(kind, self.refuse)
        app.add_middleware(AccessLog)
        return app

    def http_server(self, log_level: str = "warning") -> uvicorn.Server:
        return uvicorn.Server(uvicorn.Config(self.app(), http=Connection, ws="none", log_level=log_level))

    def run(self, server: uvicorn.Server, listener: socket.socket) -> None:
        """Decodes on this thread and speaks HTTP on another, until the server has exited and drained."""

        def speak() -> None:
            try:
                server.run([listener])
            finally:
                self.worker.stop()

        threading.Thread(target=speak, name="http", daemon=True).start()
        self.worker.run(give_up=lambda: setattr(server, "should_exit", True))
        if self.worker.lost:
            raise self.worker.lost

    async def authorise(self, request: Request) -> None:
        check_access(request.headers, self.api_key)

    async def refuse(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, f"{request.method} {request.url.path}: {error.detail}")
        elif isinstance(error, RedraftError | ClientDisconnect):
            error = ApiError(400, str(error))
        refusal = error if isinstance(error, ApiError) else ApiError.from_failure(error)
        self.metrics.errors.labels(refusal.status).inc()
        return refusal.response(for_anthropic=request.url.path.startswith("/v1/messages"))

    async def chat_completions(self, request: Request) -> Response:
        return await self._choices(request, await self._parse(request, ChatBody))

    async def completions(self, request: Request) -> Response:
        return await self._choices(request, await self._parse(request, CompletionBody))

    async def responses(self, request: Request) -> Response:
        body = await self._parse(request, ResponsesBody)
        body.follow(self.history)
        request.state.is_long |= bool(body.previous_response_id)
        call = await self._submit(request, body)
        return await _respond(ResponsesReply(call, body, self.model_id, self.served.tokenizer, self.history))

    async def messages(self, request: Request) -> Response:
        # This API makes clients give a max_tokens, whether or not they know the context.
        call = await self._submit(request, await self._parse(request, MessagesBody), fits_context=True)
        return await _respond(MessagesReply(call, self.model_id))

    async def count_tokens(self, request: Request) -> Response:
        body = await self._parse(request, MessagesBody)
        return JSONResponse(await asyncio.to_thread(body.count_tokens, self.served.tokenizer))

    async def tokenize(self, request: Request) -> Response:
        body = await self._parse(request, TokenizeBody)
        return JSONResponse(await asyncio.to_thread(body.answer, self.served.tokenizer, self.served.context))

    async def detokenize(self, request: Request) -> Response:
        body = await self._parse(request, DetokenizeBody)
        return JSONResponse(
            await asyncio.to_thread(body.answer, self.served.tokenizer, self.served.vocab_size)
        )

    async def models(self) -> dict[str, Any]:
        return {"object": "list", "data": [self.card]}

    async def model(self, name: str) -> dict[str, Any]:
        self._check_model(name)
        return self.card

    async def health(self) -> Response:
        return (
            JSONResponse({"status": "ok"}) if self.worker.alive else JSONResponse({"status": "stopped"}, 503)
        )

    async def scrape(self) -> Response:
        return Response(self.metrics.scrape(await self.worker.load()), media_type=CONTENT_TYPE_LATEST)

    async def page(self) -> Response:
        return FileResponse(playground.STATIC / "index.html", headers=PAGE_POLICY)

    async def offers(self) -> dict[str, Any]:
        return {"model": self.model_id} | self.served.offers

    async def _choices(self, request: Request, body: ChoicesBody) -> Response:
        call = await self._submit(request, body)
        return await _respond(ChoicesReply(call, body, self.model_id, self.served.tokenizer))

    async def _parse(self, request: Request, kind: type[B]) -> B:
        request.state.arrival = time.monotonic()
        content = await _read_body(request)
        # A megabyte takes a while to read and tokenise, but for a short body changing threads costs more.
        request.state.is_long = len(content) > SHORT_BODY_BYTES
        body = await asyncio.to_thread(kind.parse, content) if request.state.is_long else kind.parse(content)
        self._check_model(body.model)
        return body

    async def _submit(self, request: Request, body: Body, fits_context: bool = False) -> Call:
        def order() -> Order:
            return Order(body.prompts(), body.options(), body.stream, request.state.is_long, fits_context)

        self.worker.check_room(1)
        call = await self.worker.submit(await asyncio.to_thread(order) if request.state.is_long else order())
        request.state.call = call
        self.metrics.calls.inc()
        watcher = asyncio.create_task(self._release_at_the_end(request, call))
        self._watchers.add(watcher)  # the loop itself holds tasks only weakly
        watcher.add_done_callback(self._watchers.discard)
        return call

    async def _release_at_the_end(self, request: Request, call: Call) -> None:
        """ASGI signals a finished response and a client that has gone in the same way."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self.worker.release(call)
        self.metrics.record(call, request.state.arrival)

    def _check_model(self, name: str | None) -> None:
        if name is not None and name.rstrip("/") not in self._names:
            raise ApiError(404, f"this server runs {self.model_id}, not {name!r}", "model", "model_not_found")


async def _respond(reply: Reply) -> Response:
    if not reply.call.order.streams:
        return JSONResponse(await reply.whole())
    return StreamingResponse(
        reply.events(), headers={"Cache-Control": "no-cache"}, media_type="text/event-stream"
    )


async def _read_body(request: Request) -> bytearray:
    too_large = ApiError(413, f"the body exceeds the limit of {MAX_BODY_BYTES} bytes", code="body_too_large")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > MAX_BODY_BYTES:
            raise too_large
    return content
