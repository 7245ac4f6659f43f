"""The ways in which servers of the one protocol differ, as learnt from one of them."""

from dataclasses import dataclass

from evo._util.tensors import TensorSpec


@dataclass
class Dialect:
    """How to write requests for a server. Calls share it, and each field is replaced whole."""

    takes_binary: bool  # whether it has listed binary tensors, or has taken some
    padded_inputs: frozenset[str]  # those that it wants with a last dimension of 1 added
    json_until: float = 0.0  # the monotonic time at which binary tensors are tried again
    further_outputs: tuple[str, ...] = ()  # those that it sends without being asked


def unpadded(shape: object, spec: TensorSpec) -> object:
    """Return a server's shape for a tensor, less a last dimension of 1 that the server added.

    Triton cannot describe a scalar, alone or in a batch: () is [1] there, and (n,) is [n, 1].
    """
    rank = None if spec.shape is None else len(spec.shape)
    if isinstance(shape, list) and rank in (0, 1) and shape[rank:] == [1]:
        return shape[:rank]
    return shape
