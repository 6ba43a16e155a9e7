"""The routes."""

import asyncio
import socket
import threading
import time
from functools import partial
from typing import Any

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from redraft.errors import RedraftError, require
from redraft.llm import LLM
from redraft.server import playground
from redraft.server.access import check_access
from redraft.server.connection import Connection
from redraft.server.errors import ApiError
from redraft.server.metrics import Metrics
from redraft.server.protocol import MAX_CHOICES, Body, ChatBody, CompletionBody
from redraft.server.replies import Reply
from redraft.server.worker import Call, Worker

MAX_BODY_BYTES = 2**20
SHORT_BODY_BYTES = 4096
PAGE_POLICY = {"Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"}


class Service:
    def __init__(self, llm: LLM, model_id: str, api_key: str | None, max_queue: int) -> None:
        self.llm, self.model_id, self.api_key = llm, model_id, api_key
        self.worker, self.metrics = Worker(llm, max_queue), Metrics(llm.engine.scheduler)
        self.card = {"id": model_id, "object": "model", "created": int(time.time()), "owned_by": "redraft"}
        self._watchers: set[asyncio.Task[None]] = set()

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)
        guarded = APIRouter(dependencies=[Depends(self.authorise)])
        guarded.post("/v1/chat/completions")(self.chat_completions)
        guarded.post("/v1/completions")(self.completions)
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
        return refusal.response()

    async def chat_completions(self, request: Request) -> Response:
        return await self._complete(request, ChatBody)

    async def completions(self, request: Request) -> Response:
        return await self._complete(request, CompletionBody)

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
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def page(self) -> Response:
        return FileResponse(playground.STATIC / "index.html", headers=PAGE_POLICY)

    async def offers(self) -> dict[str, Any]:
        return {"model": self.model_id} | playground.offers(self.llm.checkpoint, self.llm.decoder)

    async def _complete(self, request: Request, kind: type[Body]) -> Response:
        arrival = time.perf_counter()
        self.worker.check_room(1)
        content = await _read_body(request)
        prepare = partial(self._prepare, kind, content)
        # A megabyte takes a while to tokenise, but for a short body changing threads costs more.
        body, call = await asyncio.to_thread(prepare) if len(content) > SHORT_BODY_BYTES else prepare()
        self.worker.submit(call)
        self.metrics.calls.inc()
        reply = Reply(body, self.model_id, self.llm.tokenizer)
        watcher = asyncio.create_task(self._release_at_the_end(request, call, reply, arrival))
        self._watchers.add(watcher)  # the loop itself holds tasks only weakly
        watcher.add_done_callback(self._watchers.discard)
        if body.stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(
                reply.events(call.updates()), headers=headers, media_type="text/event-stream"
            )
        return JSONResponse(await reply.whole(call.updates()))

    def _prepare(self, kind: type[Body], content: bytearray) -> tuple[Body, Call]:
        body = kind.parse(content)
        self._check_model(body.model)
        limit = min(MAX_CHOICES, self.worker.max_queue)
        require(body.n * len(body.prompts()) <= limit, f"prompts times n must be at most {limit}")
        choices = [body.options(choice) for choice in range(body.n)]
        prompts = [self.llm.encode(prompt, choices[0]) for prompt in body.prompts()]
        return body, Call(
            [self.llm.request(ids, options) for ids in prompts for options in choices], body.stream
        )

    async def _release_at_the_end(self, request: Request, call: Call, reply: Reply, arrival: float) -> None:
        """ASGI signals a finished response and a client that has gone in the same way."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self.worker.release(call)
        if reply.results:
            self.metrics.record(reply.results.values(), time.perf_counter() - arrival)

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self.model_id, self.llm.checkpoint.name):
            raise ApiError(404, f"this server runs {self.model_id}, not {name!r}", "model", "model_not_found")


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
