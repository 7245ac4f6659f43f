"""The sizes and times past which the server refuses a request or drops a client."""

import sys
from dataclasses import dataclass, replace

import psutil


@dataclass(frozen=True)
class Limits:
    """The server's limits, which docs/serving.md states."""

    body_bytes: int = 64 * 2**20  # one request's body, both as sent and decompressed
    json_bytes: int = 32 * 2**20  # its JSON part, which takes many times its size to parse
    buffered_bytes: int = 256 * 2**20  # the bodies of all requests and replies under way
    stall_seconds: float = 15.0  # for the headers, or for any progress with a body or a reply
    min_bytes_per_second: int = 8192  # a body's average rate, after the first `stall_seconds`
    connections: int = 512

    @property
    def requests(self) -> int:
        """The most requests under way. The other connections can always make way for a new one."""
        return max(self.connections * 7 // 8, 1)

    @property
    def listeners(self) -> int:
        """The most of those requests that may be event streams, which never end."""
        return self.connections * 3 // 4

    def within_descriptor_limit(self) -> "Limits":
        """Return limits that leave half of the free file descriptors to cameras and models."""
        if sys.platform == "win32":
            return self
        import resource

        allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if allowed == resource.RLIM_INFINITY:
            return self
        free = allowed - psutil.Process().num_fds()
        return replace(self, connections=min(self.connections, max(free // 2, 2)))


DEFAULT_LIMITS = Limits()
