"""Decides who may use the server, and tells browsers what its replies may do."""

import functools
import hashlib
import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from evo.serving.http.errors import DEEPSTACK_PATHS, error_response

# These need no token, and hold no data. A link cannot carry one, and the page has to load to ask.
_PUBLIC_PATHS = re.compile(
    r"/v2/health/(live|ready)|/|/page/static/[\w-]+(\.\w+)+|/docs(/style\.css)?|/openapi\.json"
)
# These may have the token in their form, and each of them calls `check_api_key`.
_FORM_PATHS = re.compile(rf"{DEEPSTACK_PATHS}(detection|custom/.+)")
_AWAITED_TOKEN = "evo.awaited_token"  # in a scope: the hash of the token that its form must have
_ASK_FOR_TOKEN = {"WWW-Authenticate": "Bearer"}
_HOST_HEADER = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[^:]+))(?::\d+)?")
_SECURITY_HEADERS = {
    b"content-security-policy": (
        b"default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        b"img-src 'self' blob: data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    b"x-content-type-options": b"nosniff",
    b"cross-origin-resource-policy": b"same-origin",  # an <img> is fetched with no Origin
    b"referrer-policy": b"same-origin",  # with none at all, the page's POSTs could have Origin null
    b"cache-control": b"no-store",
}


@functools.lru_cache(16)
def is_loopback(host: str) -> bool:
    """Return whether a host name or an address can only mean this machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().removesuffix(".") == "localhost"


class Guard:
    """Wraps a whole app: checks each request's token or origin, and adds the security headers."""

    def __init__(self, app: ASGIApp, token: str | None, host: str) -> None:
        self._app = app
        self._token_hash = _hash(token.encode(errors="surrogateescape")) if token else None
        self._checks_host = is_loopback(host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = list(message.get("headers", ()))
                present = {name for name, _ in headers}
                headers += [item for item in _SECURITY_HEADERS.items() if item[0] not in present]
                message = {**message, "headers": headers}
            await send(message)

        await (self._refusal(scope) or self._app)(scope, receive, send_with_headers)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        if self._token_hash is None:
            return self._refuse_foreign(scope, headers)
        if _PUBLIC_PATHS.fullmatch(scope["path"]):
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(_hash(token.strip().encode("latin-1")), self._token_hash)
        if matches and scheme.lower() == "bearer":
            return None
        if scope["method"] == "POST" and _FORM_PATHS.fullmatch(scope["path"]):
            scope[_AWAITED_TOKEN] = self._token_hash
            return None
        message = "Send the server's EVO_API_TOKEN in the header 'Authorization: Bearer TOKEN'."
        cause = "The token is wrong." if scheme.lower() == "bearer" else "A token is needed."
        return error_response(scope, 401, f"{cause} {message}", _ASK_FOR_TOKEN)

    def _refuse_foreign(self, scope: Scope, headers: Headers) -> Response | None:
        """Refuse other sites' pages, even one whose name has been pointed at this machine."""
        host = headers.get("host", "localhost").lower()  # only HTTP/1.0 can leave it out
        parts = _HOST_HEADER.fullmatch(host)
        if self._checks_host and not (parts and is_loopback(parts["ipv6"] or parts["name"])):
            return error_response(
                scope,
                403,
                "The Host header does not name this machine. Use localhost or 127.0.0.1, or set "
                "EVO_API_TOKEN on the server.",
            )
        origin = headers.get("origin")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            return error_response(
                scope,
                403,
                "The Origin header names another site, whose pages may not use this server.",
            )
        return None


def needs_api_key(request: Request) -> bool:
    """Return whether the guard has let a request in only so that its form can be read."""
    return _AWAITED_TOKEN in request.scope


def check_api_key(request: Request, key: bytes | None) -> None:
    """Raise a 401 if a request still has to show the token, and `key` is not that."""
    awaited = request.scope.get(_AWAITED_TOKEN)
    if awaited and not hmac.compare_digest(_hash((key or b"").strip()), awaited):
        cause = "The api_key is wrong." if key else "An api_key is needed."
        message = f"{cause} Send the server's EVO_API_TOKEN as the form's api_key."
        raise HTTPException(401, message, _ASK_FOR_TOKEN)


def _hash(token: bytes) -> bytes:
    """Hash a token, so that the time of a comparison does not show even its length."""
    return hashlib.sha256(token).digest()
