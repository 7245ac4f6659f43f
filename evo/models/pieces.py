"""The pieces of a split model, as files in the cache."""

from collections.abc import Sequence
from pathlib import Path

from evo import cache
from evo.graph import onnx_files, split
from evo.models.model import Model, open_model


def store_pieces(model: Model, pieces: Sequence[split.Piece]) -> list[Model]:
    """Save each piece in the cache and open it. A model in one piece is returned as it is."""
    if len(pieces) == 1:
        return [model]

    def build(folder: Path) -> None:
        for number, part in enumerate(split.extract(model.load_graph(), pieces)):
            onnx_files.save(part, folder / f"piece{number}.onnx")

    key = cache.key_of(model.fingerprint, [vars(piece) for piece in pieces])
    folder = cache.entry("pieces", key, build, model.lease)
    return [open_model(folder / f"piece{number}.onnx") for number in range(len(pieces))]
