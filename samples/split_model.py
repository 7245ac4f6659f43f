"""Find where to cut a network between your own accelerator and EVE, then run it that way."""

import warnings
from pathlib import Path

from photos import CAT, COFFEE

import evo

DEVICES = "I8:ACME,EVE"
runtime = evo.Runtime(profiles=[Path(__file__).with_name("accelerator.toml")])

cuts = ["layer3.1", "layer4.0", "layer4.1.relu1", "layer4.1"]
estimates = {cut: evo.estimate("resnet18", DEVICES, runtime, split_at=[cut]) for cut in cuts}
for cut, estimate in estimates.items():
    print(f"cut at {cut}: {estimate.fps:.1f} frames a second, modelled")
best = max(cuts, key=lambda cut: estimates[cut].fps)

warnings.filterwarnings("ignore", category=evo.EvoWarning)  # real work needs around 100 frames
with evo.Engine(
    "resnet18",
    DEVICES,
    split_at=[best],
    calibration=[CAT, COFFEE] * 2,
    postprocess=evo.Classify(top=1),
    runtime=runtime,
) as engine:
    print(engine.plan)
    for result in engine.map([CAT, COFFEE]):
        print(result.value[0].label, f"on {result.device} (simulated: {result.simulated})")
