"""How the compiler declines a node or a graph, and how its code declines a frame."""


class UnsupportedError(Exception):
    """The compiler does not handle this. The message says why, for the engine's plan."""


class OutOfRangeError(Exception):
    """The code met a value that it does not handle, such as an index past the end of an axis.

    onnxruntime is to run this frame, and give its own answer or error.
    """


def require(condition: object, reason: str) -> None:
    """Raise UnsupportedError unless the condition holds."""
    if not condition:
        raise UnsupportedError(reason)
