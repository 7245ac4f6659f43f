"""The checking of the TLS certificates of https and rtsps sources."""

import os
import socket
import ssl
from urllib.parse import urlsplit

from evo.errors import ConfigError

_DEFAULT_PORTS = {"https": 443, "rtsps": 322}


def check_verify(verify: object) -> bool | str | None:
    """Validate the `verify` argument, and return it with a path as a string."""
    if verify is None or isinstance(verify, bool):
        return verify
    expected = "verify must be True, False or a PEM file of CA certificates"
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


def tls_options(verify: bool | str | None) -> dict[str, str]:
    """Return FFmpeg's options that check the server's certificate, unless `verify` is False."""
    if verify is False:
        return {"tls_verify": "0"}
    # PyAV's own TLS library looks for authorities where the machine that built it kept them.
    ca_file = verify if isinstance(verify, str) else ssl.get_default_verify_paths().cafile
    return {"tls_verify": "1", "ca_file": ca_file} if ca_file else {"tls_verify": "1"}


def certificate_problem(url: str, verify: bool | str | None, timeout: float) -> str | None:
    """Connect to a URL's server, and return why its certificate is not trusted, or None.

    This is for the message alone: FFmpeg makes the check, but reports a bare I/O error.
    """
    try:
        parts = urlsplit(url)
        if parts.scheme not in _DEFAULT_PORTS or not parts.hostname:
            return None
        context = ssl.create_default_context(cafile=verify if isinstance(verify, str) else None)
        address = parts.hostname, parts.port or _DEFAULT_PORTS[parts.scheme]
        with socket.create_connection(address, timeout) as connection:
            context.wrap_socket(connection, server_hostname=parts.hostname).close()
    except ssl.SSLCertVerificationError as error:
        return error.verify_message.rstrip(".")
    except (OSError, ValueError):
        return None
    return None
