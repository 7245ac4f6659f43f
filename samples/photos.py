"""Openly licensed photos that scikit-image ships, for the other samples.

chelsea (CC0, Stefan van der Walt), coffee (CC0, Rachel Michetti), rocket (public domain, SpaceX).
"""

from importlib.resources import files
from pathlib import Path

FOLDER = Path(str(files("skimage") / "data"))
CAT, COFFEE, ROCKET = PHOTOS = [
    FOLDER / name for name in ("chelsea.png", "coffee.png", "rocket.jpg")
]
