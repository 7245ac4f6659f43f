"""An image that has been read but not decoded, so that its size is known before it takes memory."""

import os
from dataclasses import dataclass
from typing import Self

from evo.frames import images
from evo.frames.frame import Frame
from evo.frames.reduced import MaxReduction


@dataclass(frozen=True, slots=True)
class EncodedImage:
    """An image file's bytes, and its name for messages."""

    data: bytes
    name: str = "The encoded image"

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        return cls(images.read_file(path), str(path))

    def decoded_bytes(self, max_reduction: MaxReduction | None) -> int:
        """Return about how much memory `decode` will take, going by the header."""
        return 3 * images.decoded_pixels(self.data, self.name, max_reduction)

    def decode(self, max_reduction: MaxReduction | None) -> Frame:
        return images.decode_image(self.data, self.name, max_reduction)
