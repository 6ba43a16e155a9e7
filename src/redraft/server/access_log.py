"""One line for each request. It has counts, but nothing of a body, a query or a header."""

import logging
import time
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

log = logging.getLogger("redraft.access")

POLLED = ("/health", "/metrics")  # logged only when they fail


class AccessLog:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrival, status = time.monotonic(), 500

        async def watch(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, watch)
        finally:
            if scope["type"] == "http" and (scope["path"] not in POLLED or status != 200):
                _write(scope, status, time.monotonic() - arrival)


def _write(scope: Scope, status: int, seconds: float) -> None:
    call = scope.get("state", {}).get("call")
    counts = f" prompt_tokens={call.prompt_tokens} completion_tokens={call.completion_tokens}" if call else ""
    client, path = (scope.get("client") or ["-"])[0], quote(scope["path"][:200])
    log.info("%s %s %s %d %.3fs%s", client, scope["method"], path, status, seconds, counts)
