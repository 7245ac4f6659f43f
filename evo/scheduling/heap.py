"""Keeps the C library from giving each frame's memory back, only to ask for it again."""

import numpy as np

_REUSED_BYTES = 2**24  # a few 1080p pictures


def reuse_large_blocks() -> None:
    """Free one large block, after which glibc reuses the memory of blocks up to that size.

    Until then it maps each picture and tensor afresh. With a small detector on JPEGs, those page
    faults took a fifth of the CPU time. Unlike `mallopt`, this overrides no setting of the user's.
    """
    np.empty(_REUSED_BYTES, np.uint8)
