"""Whether a task gives boxes, which tracking and tiles need."""

from evo.errors import ConfigError
from evo.tasks.classify import Classify
from evo.tasks.embed import Embed
from evo.tasks.pixel_map import PixelMap
from evo.tasks.task import Postprocess


def require_boxes(users: str, postprocess: Postprocess | None) -> None:
    """Raise ConfigError if a task is known to give no boxes. `users` starts the message."""
    if postprocess is None or type(postprocess) in (Classify, Embed, PixelMap):
        found = "no task" if postprocess is None else f"the task {type(postprocess).__name__}"
        raise ConfigError(
            f"{users} need boxes, but the engine has {found}. Use a model that finds objects, "
            "with the task detect, oriented, segment or pose."
        )
