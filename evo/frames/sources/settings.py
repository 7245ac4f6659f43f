"""The arguments of `open_source` that apply to decoded video."""

from dataclasses import dataclass

DEFAULT_FPS = 30.0


@dataclass(frozen=True)
class VideoSettings:
    """Checked arguments of `open_source`. What the user did not give is None."""

    timeout: float
    live: bool | None = None
    fps: float | None = None
    width: int | None = None
    height: int | None = None
    color_space: str | None = None
    color_range: str | None = None
    max_fps: float | None = None
    verify: bool | str = True
