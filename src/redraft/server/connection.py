"""HTTP connections with deadlines. Uvicorn alone waits for ever on a stalled client, even to shut down."""

import asyncio
import json

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from redraft.server.errors import ApiError

DEADLINE_SECONDS = 20.0


class Connection(H11Protocol):
    """A client has one deadline to send a whole request, and another whenever it lets our output pile up."""

    _request_timer: asyncio.TimerHandle | None = None
    _response_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Closing waits for the last unsent byte, so even one must start the timer.
        transport.set_write_buffer_limits(high=0)
        self._time_request()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._request_timer)
        _cancel(self._response_timer)
        super().connection_lost(exc)

    def handle_events(self) -> None:
        super().handle_events()
        self._time_request()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._response_timer = self.loop.call_later(DEADLINE_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        _cancel(self._response_timer)
        super().resume_writing()

    def _time_request(self) -> None:
        if self.conn.their_state not in (h11.IDLE, h11.SEND_BODY):
            _cancel(self._request_timer)
            self._request_timer = None
        elif not self._request_timer:
            self._request_timer = self.loop.call_later(DEADLINE_SECONDS, self._refuse_late_request)

    def _refuse_late_request(self) -> None:
        unanswered = self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE)
        if unanswered and not self.transport.is_closing():
            error = ApiError(408, f"the request did not arrive within {DEADLINE_SECONDS:g} s; send it again")
            body = json.dumps(error.body())
            self.transport.write(
                "HTTP/1.1 408 Request Timeout\r\nConnection: close\r\nContent-Type: application/json\r\n"
                f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
            )
        self.transport.close()


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
