"""Classify real photos across three devices, then find the objects in one and draw them."""

import warnings

from photos import COFFEE, PHOTOS
from PIL import Image

import evo

# The output below already says which devices are simulated.
warnings.simplefilter("ignore", evo.SimulatedDeviceWarning)

with evo.Engine("resnet18", "FP16:GPU,CPU,MYRIAD", "throughput", postprocess="auto") as engine:
    print(engine.plan, end="\n\n")
    for photo in PHOTOS:
        result = engine.infer(photo)
        device = f"{result.device} (simulated)" if result.simulated else result.device
        best = result.value[0]
        print(f"{photo.name:15}{device:20}{best.score:4.0%}  {best.label}")
    print(f"\n{engine.stats()}")

with evo.Engine("detr-resnet50", postprocess="auto") as engine:
    engine.prepare(COFFEE)  # DETR's input follows the picture's size, so compile for this one now
    print(f"\n{engine.plan}")
    detections = engine.infer(COFFEE).value
Image.fromarray(evo.draw(COFFEE, detections).to_array("rgb")).save("demo.jpg")
print(f"\nDrew {', '.join(found.label for found in detections)} on {COFFEE.name}: see demo.jpg")
