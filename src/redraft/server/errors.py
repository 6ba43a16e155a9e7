from typing import Any

from fastapi.responses import JSONResponse

from redraft.errors import RedraftError

ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
ANTHROPIC_TYPES = ERROR_TYPES | {
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "api_error",
}


class ApiError(Exception):
    """An error for a client, in OpenAI's shape or in Anthropic's."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def __reduce__(self) -> tuple[Any, ...]:
        return ApiError, (self.status, str(self), self.param, self.code)  # to come from a replica

    @classmethod
    def from_failure(cls, error: BaseException) -> "ApiError":
        """For a request that was accepted. Only Redraft's own messages are fit for a client's eyes."""
        return cls(
            500, str(error) if isinstance(error, RedraftError) else "decoding failed; see the server's log"
        )

    def body(self) -> dict[str, Any]:
        kind = ERROR_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def response(self, for_anthropic: bool) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return JSONResponse(self.anthropic_body() if for_anthropic else self.body(), self.status, headers)
