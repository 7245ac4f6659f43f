"""Find the vehicles on two cameras, then classify each one.

python two_cameras.py cameras.toml rtsp://north/stream clip.mp4
"""

import sys

import evo


def step(frame):
    cars = engines["cars"].infer(frame).value
    return list(zip(cars, engines["kind"].map(frame.crop(car.box) for car in cars), strict=True))


config, north, south = sys.argv[1:]
with (
    evo.load_config(config) as engines,
    evo.Pipeline({"north": north, "south": south}, step, errors="yield") as items,
):
    for item in items:
        if item.error:
            print(f"{item.source}: {item.error}", file=sys.stderr)
        for car, kind in item.value or []:
            place = (
                f"{item.source} {item.index}: {car.label} at {round(car.box[0]), round(car.box[1])}"
            )
            print(f"{place} looks like {kind.value[0].label}")
    print(items.stats())
