"""Classify real photos across three devices."""

from photos import PHOTOS

import evo

with evo.Engine(
    "resnet18", "FP16:GPU,CPU,MYRIAD", "throughput", postprocess=evo.Classify()
) as engine:
    print(engine.plan, end="\n\n")
    for photo in PHOTOS:
        result = engine.infer(photo)
        device = f"{result.device} (simulated)" if result.simulated else result.device
        best = result.value[0]
        print(f"{photo.name:15}{device:20}{best.score:4.0%}  {best.label}")
    print(f"\n{engine.stats()}")
