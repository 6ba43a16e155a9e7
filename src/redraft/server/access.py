"""Who may use the server."""

import hmac
import ipaddress

from starlette.datastructures import Headers

from redraft.server.errors import ApiError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_access(headers: Headers, api_key: str | None) -> None:
    if api_key:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if not any(hmac.compare_digest(each.encode("latin-1"), api_key.encode()) for each in offered):
            raise ApiError(
                401, "send the server's API key as a Bearer token or x-api-key", code="invalid_api_key"
            )
        return
    # Loopback alone does not keep out a web page that the user has open, even under a rebound DNS name.
    host, origin = headers.get("host", ""), headers.get("origin")
    name = host if host.endswith("]") else host.rsplit(":", 1)[0]
    if not is_loopback(name) or origin not in (None, f"http://{host}"):
        raise ApiError(403, "without an API key this server answers only localhost; start it with --api-key")
