"""The checking of servers' TLS certificates."""

import os
import re
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from evo._util.options import advice
from evo._util.text import redacted_url
from evo.errors import ConfigError

_DEFAULT_PORTS = {"https": 443, "rtsps": 322, "rtmps": 443, "tls": 443}
_PEM = re.compile(rb"-----BEGIN CERTIFICATE-----[\w+/=\s]*-----END CERTIFICATE-----")


def no_verify_advice() -> str:
    """Say how to do without the check. A command's source may come from flags or from a config."""
    return f"{advice('pass verify=False', 'set verify = false (--no-verify)')} to check nothing"


class UntrustedError(Exception):
    """A server's certificate is not trusted. The message says why, and what to do."""

    def __init__(self, url: str, reason: str) -> None:
        server = _server_of(url)
        trust = advice(
            'pass verify="camera.pem"', 'set verify = "camera.pem" (--ca-file camera.pem)'
        )
        super().__init__(
            f"the certificate of {server} is not trusted ({reason.rstrip('.')}). To trust a "
            f"self-signed camera, save its certificate with `openssl s_client -connect {server} "
            f"</dev/null | openssl x509 -out camera.pem`, and {trust}. Or {no_verify_advice()}"
        )


@dataclass(frozen=True)
class Trust:
    """Which certificates a connection accepts.

    ca_file: the trusted certificates, or None to accept any.
    pinned: the server's own certificate, if that file holds it. It need not name the URL's host.
    pinned_name: a name that the pinned certificate does hold.
    """

    ca_file: str | None
    pinned: bytes | None = None
    pinned_name: str | None = None

    def ffmpeg_options(self) -> dict[str, str]:
        """Return FFmpeg's options for this check."""
        if self.ca_file is None:
            return {"tls_verify": "0"}
        options = {"tls_verify": "1", "ca_file": self.ca_file}
        return options | {"verifyhost": self.pinned_name} if self.pinned_name else options

    def context(self) -> ssl.SSLContext:
        """Return Python's context for this check."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # a maker may have signed a camera's
        context.check_hostname = self.ca_file is not None and self.pinned is None
        if self.pinned:
            context.load_verify_locations(cadata=self.pinned)
        elif self.ca_file:
            context.load_verify_locations(self.ca_file)
        else:
            context.verify_mode = ssl.CERT_NONE
        return context

    def unnamed_problem(self, url: str) -> str | None:
        """Return why FFmpeg refuses the pinned certificate, if it holds no usable name."""
        if self.pinned is None or self.pinned_name:
            return None
        return (
            f"the certificate of {_server_of(url)} holds no name that can be checked. Make it "
            f"again with a host name or an alternative name (SAN), or {no_verify_advice()}"
        )


def check_verify(verify: object) -> bool | str:
    """Validate the `verify` argument, and return it with a path as a string."""
    if isinstance(verify, bool):
        return verify
    expected = "verify must be True, False or a PEM file of certificates"
    if not isinstance(verify, str | os.PathLike):
        raise ConfigError(f"{expected}, not {type(verify).__name__}")
    path: str = os.fspath(verify)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise ConfigError(f"{expected}; {path!r} holds none.") from None
    except OSError as error:
        raise ConfigError(f"{expected}; cannot read {path!r}: {error.strerror}.") from None
    return path


def find_trust(url: str, verify: bool | str, timeout: float) -> Trust:
    """Return what `verify` means for a URL. Given a file, ask the server for its certificate."""
    if verify is False:
        return Trust(None)
    if verify is True:
        import certifi

        # PyAV's own TLS library looks for authorities where the machine that built it kept them.
        return Trust(ssl.get_default_verify_paths().cafile or certifi.where())
    context = Trust(verify).context()
    context.check_hostname = False
    try:
        certificate, fields = _handshake(url, context, timeout)
        trusted = map(bytes.decode, _PEM.findall(Path(verify).read_bytes()))
        if certificate and certificate in map(ssl.PEM_cert_to_DER_cert, trusted):
            return Trust(verify, certificate, _name_in(fields))
    except (OSError, ValueError):  # which the real connection meets too, and reports
        pass
    return Trust(verify)


def check_server(url: str, trust: Trust, timeout: float) -> None:
    """Connect to a URL's server, and raise UntrustedError if its certificate is not trusted."""
    try:
        _handshake(url, trust.context(), timeout)
    except ssl.SSLCertVerificationError as error:
        raise UntrustedError(url, error.verify_message) from None
    except (OSError, ValueError):
        return


def _handshake(url: str, context: ssl.SSLContext, timeout: float) -> tuple[bytes | None, Any]:
    """Return a server's certificate and its fields, without sending a request."""
    parts = urlsplit(url)
    if parts.scheme not in _DEFAULT_PORTS or not parts.hostname:
        raise ValueError("not a TLS server")
    address = parts.hostname, parts.port or _DEFAULT_PORTS[parts.scheme]
    with (
        socket.create_connection(address, timeout) as connection,
        context.wrap_socket(connection, server_hostname=parts.hostname) as secured,
    ):
        return secured.getpeercert(binary_form=True), secured.getpeercert()


def _name_in(fields: Any) -> str | None:
    """Return a name that FFmpeg finds in a certificate. An address counts only as a SAN."""
    alternatives = fields.get("subjectAltName", ())
    names = [name for kind, name in alternatives if kind in ("DNS", "IP Address")]
    common = [name for part in fields["subject"] for kind, name in part if kind == "commonName"]
    names += [name for name in common if not re.fullmatch(r"\d+(\.\d+){3}", name)]
    return names[0].replace("*", "any") if names else None


def _server_of(url: str) -> str:
    """Return a URL's host and port, as far as they may be shown."""
    scheme, _, address = redacted_url(url).partition("://")
    server = address.removeprefix("***@").partition("/")[0]
    if server == "***":
        return "HOST:PORT"
    return server if re.search(r":\d+$", server) else f"{server}:{_DEFAULT_PORTS.get(scheme, 443)}"
