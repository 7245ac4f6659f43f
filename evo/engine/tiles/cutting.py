"""Where a picture's tiles lie."""

import math

from evo._util.options import as_given
from evo.errors import FrameError

Area = tuple[int, int, int, int]  # x1, y1, x2, y2

MIN_TILE_SIZE = 32
MAX_TILES = 4096
_MIN_OVERLAP = 0.2  # of a tile's side. An object of that size is whole in some tile.


def cut_tiles(width: int, height: int, size: int) -> list[Area]:
    """Return evenly spread tiles that cover a picture, or none if it fits in one."""
    columns, rows = _spans(width, size), _spans(height, size)
    count = len(columns) * len(rows)
    if count > MAX_TILES:
        raise FrameError(
            f"A picture of {width}x{height} makes {count:,} tiles of {size} pixels, and the limit "
            f"is {MAX_TILES:,}; raise {as_given('tiles')}."
        )
    return [(x1, y1, x2, y2) for y1, y2 in rows for x1, x2 in columns] if count > 1 else []


def _spans(length: int, size: int) -> list[tuple[int, int]]:
    """Return where the tiles start and end along one side."""
    spare = length - size
    steps = max(math.ceil(spare / (size * (1 - _MIN_OVERLAP))), 0)
    # A tile that starts on an even pixel is a view of a 4:2:0 frame, and not a copy.
    starts = [spare * step // steps // 2 * 2 for step in range(steps)]
    return [*((start, start + size) for start in starts), (max(spare, 0) // 2 * 2, length)]
