"""Count the people who come to a table, and say how long each one stays.

python count_visitors.py people.mp4            # or: people.mp4 yolox_nano.onnx
"""

import sys

import evo

video = sys.argv[1]
model = sys.argv[2] if len(sys.argv) > 2 else "yolox-nano"
tracker = evo.Tracker()
table = evo.Zone("table", [(200, 150), (600, 150), (600, 432), (200, 432)])


def follow(item):
    tracks = tracker.update(item.value.value, item.frame.time, item.frame)
    return table.update(tracks, item.frame.time)


def report(events):
    for event in events:
        if event.kind == "leave":
            print(f"#{event.id} left at {event.time:.1f} s, after {event.seconds:.1f} s")


people = evo.Detect("yolox", classes=["person"])
with (
    evo.Engine(model, run_mode="throughput", postprocess=people) as engine,
    evo.Pipeline({"room": video}, engine.infer, in_flight=4, then=lambda source: follow) as items,
):
    for item in items:
        report(item.value)
report(table.finish())  # whoever is still there
print(f"Visits: {table.counts['enter']}")
