"""The sizes and times past which the server refuses a request or drops a client."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """The server's limits, which docs/serving.md states."""

    body_bytes: int = 64 * 2**20  # one request's body, both as sent and decompressed
    json_bytes: int = 32 * 2**20  # its JSON part, which takes many times its size to parse
    buffered_bytes: int = 256 * 2**20  # the bodies of all requests and replies under way
    stall_seconds: float = 15.0  # for the headers, or for any progress with a body or a reply
    min_bytes_per_second: int = 8192  # a body's average rate, after the first `stall_seconds`
    connections: int = 512


DEFAULT_LIMITS = Limits()
