"""HTTP requests for sources, whose errors quote nothing of a URL."""

import hashlib
import http.client
import ssl
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from evo.frames.sources.certificates import Trust, UntrustedError


class FetchError(Exception):
    """A request failed. The message is its reason."""


class _TlsHandler(urllib.request.HTTPSHandler):
    """Names the server whose certificate is refused, which after a redirect is not the first."""

    def https_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        try:
            return super().https_open(request)
        except urllib.error.URLError as error:
            if isinstance(error.reason, ssl.SSLCertVerificationError):
                raise UntrustedError(request.full_url, error.reason.verify_message) from None
            raise


class _Passwords(urllib.request.HTTPPasswordMgr):
    """Users and passwords by scheme, host and port. Its base would give https's to http too."""

    def __init__(self) -> None:
        self.by_server: dict[tuple[str, ...], tuple[str, str]] = {}

    def find_user_password(self, realm: str, authuri: str) -> tuple[str | None, str | None]:
        return self.by_server.get(urlsplit(authuri)[:2], (None, None))


class _DigestHandler(urllib.request.HTTPDigestAuthHandler):
    """Adds SHA-256, which newer cameras offer before MD5."""

    def get_algorithm_impls(self, algorithm: str) -> Any:
        name = algorithm.replace("-", "").lower()
        if name not in ("md5", "sha256"):
            return super().get_algorithm_impls(algorithm)

        def digest(*parts: str) -> str:
            return hashlib.new(name, ":".join(parts).encode()).hexdigest()

        return digest, digest


class HttpClient:
    """Follows redirects, keeps cookies, and gives a URL's password only to that URL's server."""

    def __init__(self, trust: Trust, timeout: float) -> None:
        self._timeout = timeout
        self._passwords = _Passwords()
        # The usual opener would also let a playlist name a local file.
        self._opener = urllib.request.OpenerDirector()
        for handler in (
            urllib.request.ProxyHandler(),
            urllib.request.HTTPHandler(),
            _TlsHandler(context=trust.context()),
            urllib.request.DataHandler(),
            urllib.request.UnknownHandler(),
            urllib.request.HTTPCookieProcessor(),
            urllib.request.HTTPRedirectHandler(),
            _DigestHandler(self._passwords),
            urllib.request.HTTPBasicAuthHandler(self._passwords),
            urllib.request.HTTPErrorProcessor(),
            urllib.request.HTTPDefaultErrorHandler(),
        ):
            self._opener.add_handler(handler)
        self._opener.addheaders = [("User-Agent", "evo"), ("Accept", "*/*")]

    def get(self, url: str, headers: dict[str, str] | None = None) -> Any:
        """Return the open response, or raise FetchError or UntrustedError."""
        try:
            request = urllib.request.Request(self._take_password(url), headers=headers or {})
            return self._opener.open(request, timeout=self._timeout)
        except (OSError, ValueError, http.client.HTTPException) as error:
            if isinstance(error, urllib.error.HTTPError):
                error.close()
            problem = self.describe(error)
        raise FetchError(problem)

    def describe(self, error: object) -> str:
        """Return the reason for an error of a request or its response."""
        if isinstance(error, urllib.error.HTTPError):
            return f"Server returned {error.code} {http.client.responses.get(error.code, '')}"
        if isinstance(error, urllib.error.URLError):
            error = error.reason
        if isinstance(error, TimeoutError):
            return f"no answer for {self._timeout:g} s"
        return getattr(error, "strerror", None) or "the address or the server's answer is not valid"

    def _take_password(self, url: str) -> str:
        """Keep a URL's user and password for when its server asks, and return it without them."""
        parts = urlsplit(url)
        if parts.username is not None:
            login = unquote(parts.username), unquote(parts.password or "")
            parts = parts._replace(netloc=parts.netloc.rpartition("@")[2])
            self._passwords.by_server[parts[:2]] = login
            url = parts.geturl()
        return quote(url, safe="%/:=&?~#+!$,;'@()*[]|")
