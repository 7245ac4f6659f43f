"""The descriptors come from a file, so changing the hardware changes no code."""

from pathlib import Path

from photos import COFFEE

import evo

with evo.load_config(Path(__file__).with_name("engines.toml")) as engines:
    for name, engine in engines.items():
        print(name, [prediction.label for prediction in engine.infer(COFFEE).value])
