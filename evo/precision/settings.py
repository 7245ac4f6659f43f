"""The choices that steer a conversion."""

from dataclasses import dataclass

from evo._util import checks
from evo.errors import ConfigError
from evo.precision.ranges import METHODS

BY_ROW = "rows"
"""The method that needs no calibration, as each row gets its range while the model runs."""


@dataclass(frozen=True)
class Settings:
    """The validated options of `evo.convert`."""

    format: str
    method: str = "percentile"
    tolerance: float = 0.05
    keep_float: tuple[str, ...] = ()
    max_frames: int = 128

    def __post_init__(self) -> None:
        checks.choice("format", self.format, ("FP16", "BF16", "I8"))
        checks.choice("method", self.method, (*METHODS, BY_ROW))
        checks.number("tolerance", self.tolerance, 0, 1)
        checks.whole_number("max_frames", self.max_frames, least=2)
        if not all(isinstance(name, str) for name in self.keep_float):
            raise ConfigError("keep_float must be a list of layers' names")
