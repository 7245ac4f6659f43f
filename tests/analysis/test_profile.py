import itertools
import json
from collections import Counter, defaultdict

from evo.analysis.measure.advice import Trial, advise
from tests import clips
from tests.programs import evo_command

RECIPE = "--color", "rgb", "--classify"


def test_a_trace_has_one_lane_a_stream_and_no_overlap_in_any(colours, tmp_path):
    clip, path = clips.write(tmp_path / "a.mp4", [clips.flat(90)] * 40), tmp_path / "trace.json"
    evo_command("run", colours, clip, *RECIPE, "--devices", "FP16:MYRIAD,GPU", "--trace", path)
    events, lanes = json.loads(path.read_text()), defaultdict(list)
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    for event in events:
        if event["name"] == "inference":
            lanes[names[event["pid"]], event["tid"]].append((event["ts"], event["dur"]))
    streams = Counter(device for device, _ in lanes)
    assert streams.keys() == {"MYRIAD (simulated)", "GPU (simulated)"}
    assert max(streams.values()) <= 2
    assert sum(map(len, lanes.values())) == 40 == sum(e["name"] == "preprocess" for e in events)
    for spans in lanes.values():
        assert all(a + length <= b for (a, length), (b, _) in itertools.pairwise(spans))


def test_profile_measures_stages_and_layers(colours, tmp_path):
    clip = clips.write(tmp_path / "a.mp4", [clips.flat(90)] * 4)
    flags = "--devices", "FP32:GPU,CPU", "--seconds", 0.1, "--json"
    report = json.loads(evo_command("profile", colours, clip, *RECIPE, *flags).stdout)
    assert list(report["stages"]) == ["decode", "preprocess", "inference", "postprocess"]
    assert {x["name"]: x["simulated"] for x in report["devices"]} == {"GPU": True, "CPU": False}
    assert {layer["op"] for layer in report["layers"]} == {"ReduceMean", "Mul"}
    assert report["simulated"]


def test_advice_follows_from_the_figures():
    stages = {"decode": 0.02, "preprocess": 0.001, "inference": 0.005, "postprocess": 0}
    trials = [
        Trial("--run-mode latency", "The other mode is faster", 104, latency=0.003),
        Trial("--devices FP32:CPU", "GPU slows the rest", 300),
        Trial("--devices FP16:GPU,CPU", "A preferred format is faster", 60, modelled=2),
    ]
    assert list(advise(stages, Trial("", "", 100, 0.006), trials, simulated=False)) == [
        "Decoding is the bottleneck, at 20 ms a frame against 5 ms of inference: use smaller "
        "pictures, or a camera's lower-resolution stream.",
        "GPU slows the rest: --devices FP32:CPU gave 3.00x the frames a second.",
        "For one frame at a time, --run-mode latency took 3 ms, against 6 ms.",
        "A preferred format is faster: --devices FP16:GPU,CPU is modelled at 2.00x the speed.",
    ]
