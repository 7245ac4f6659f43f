"""Small sites to serve: a config, a detector that always finds one dog, and a long clip."""

import json

from evo.cli.serve_setup import open_service
from evo.serving.http.limits import DEFAULT_LIMITS
from evo.serving.server import service_app
from tests import clips
from tests.serving.servers import Server
from tests.tasks.test_detect import ROWS, fixed

DETECTOR = """model = "m.onnx"
postprocess = { task = "detect", decoder = "yolov8", classes = ["dog"] }"""
ENGINES = f"""
[engines.dogs]
{DETECTOR}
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


class Site:
    """A config in a folder, its service and its server. Every frame has a dog in its middle."""

    def __init__(self, folder):
        self.folder, self.config = folder, folder / "evo.toml"
        self.service = self.server = None

    def configure(self, text="", **engine):
        """Write a config with the engine `main`, and then `text`. Reload if it is running."""
        keys = "".join(f"{key} = {json.dumps(value)}\n" for key, value in engine.items())
        self.config.write_text(f"[engines.main]\n{DETECTOR}\n{keys}{text}", "utf-8")
        if self.service:
            assert self.service.reload()

    def start(self, token=None, service=None):
        """Start the server, on the same port as last time."""
        self.service = service or open_service(None, {"config": self.config})
        port = self.server.port if self.server else 0
        self.server = Server(service_app(self.service, token), DEFAULT_LIMITS, port)

    def stop(self):
        if self.service:
            self.server.stop()
            self.service.close()
            self.service = None
