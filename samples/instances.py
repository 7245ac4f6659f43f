"""Two instances in code. They share their weights, the thread budget and the dispatcher."""

from photos import CAT, COFFEE

import evo

settings = {"devices": "FP32:CPU,GPU", "run_mode": "latency", "postprocess": evo.Classify(top=1)}

with evo.Engine("resnet18", **settings) as door, evo.Engine("resnet18", **settings) as kitchen:
    for engine, photo in (door, CAT), (kitchen, COFFEE):
        result = engine.infer(photo)
        print(f"{result.value[0].label}, on {result.device} (simulated: {result.simulated})")
