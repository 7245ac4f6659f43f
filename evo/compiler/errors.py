"""How the compiler declines a node or a graph."""


class UnsupportedError(Exception):
    """The compiler does not handle this. The message says why, for the engine's plan."""


def require(condition: object, reason: str) -> None:
    """Raise UnsupportedError unless the condition holds."""
    if not condition:
        raise UnsupportedError(reason)
