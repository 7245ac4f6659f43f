"""A small site to serve: a config, a detector that always finds one dog, and a long clip."""

from evo.cli.serve_setup import open_service
from tests import clips
from tests.tasks.test_detect import ROWS, fixed

ENGINES = """
[engines.dogs]
model = "m.onnx"
postprocess = { task = "detect", decoder = "yolov8", classes = ["dog"] }
[engines.spare]
model = "m.onnx"
devices = "FP16:GPU"
simulate = "always"
postprocess = "none"
"""
ZONE = "[[100, 100], [500, 100], [500, 300], [100, 300]]"


def camera(name, source="a.mp4", live=True, zone="yard"):
    """Return a camera's table. `name` and `zone` are TOML keys."""
    return (
        f'[cameras.{name}]\nsource = "{source}"\nengine = "dogs"\nlive = {str(live).lower()}\n'
        f"zones = {{ {zone} = {ZONE} }}\n"
    )


def write_site(folder, *cameras):
    """Write the files, and return the config's path. Played live, the clip lasts ten minutes."""
    fixed(folder, ROWS.T)
    times = [*(number / 10 for number in range(8)), *range(1, 30), 600]
    clips.write(folder / "a.mp4", [clips.flat(0, 640, 320)] * len(times), times=times)
    (folder / "site.toml").write_text(ENGINES + "".join(cameras))
    return folder / "site.toml"


def open_site(folder, *cameras):
    return open_service(None, {"config": write_site(folder, *cameras)})
