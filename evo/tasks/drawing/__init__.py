"""Drawing values on pictures: the canvas, its captions, fonts and colours."""

from evo.tasks.drawing.canvas import Canvas
from evo.tasks.drawing.captions import caption
from evo.tasks.drawing.colors import Color, to_rgb
from evo.tasks.drawing.records import draw_record, is_record

__all__ = ["Canvas", "Color", "caption", "draw_record", "is_record", "to_rgb"]
