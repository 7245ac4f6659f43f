import html
import re
import shutil
import subprocess

import numpy as np
import pytest
from pydantic import TypeAdapter

from evo.cameras.snapshots import encode_jpeg
from evo.serving import replies
from evo.serving.http.limits import DEFAULT_LIMITS
from evo.serving.server import service_app
from tests.fakes import HANG, until
from tests.serving.servers import Server
from tests.serving.sites import camera, open_site

SHAPES = {
    "/v1/engines/dogs/predict": replies.Row,
    "/v1/history": replies.History,
    "/v1/counts": replies.Counts,
    "/v1/vision/detection": replies.Predictions,
    "/v1/vision/custom/list": replies.Detectors,
    "/v2/models/dogs/infer": replies.Outputs,
    "/v2/models/dogs/ready": replies.Readiness,
    "/v2/models/dogs": replies.ModelMetadata,
    "/v2/health/live": replies.Liveness,
    "/v2": replies.ServerMetadata,
}
TENSOR = '{"name": "x", "datatype": "FP32", "shape": [1, 3, 1, 1], "data": [1, 2, 3]}'


@pytest.mark.skipif(not shutil.which("curl"), reason="there is no curl")
def test_the_docs_open_without_the_token_and_their_commands_give_their_schemas(tmp_path):
    (tmp_path / "photo.jpg").write_bytes(encode_jpeg(np.zeros((320, 640, 3), np.uint8)))
    with open_site(tmp_path, camera("clip", live=False)) as service:
        until(lambda: service.events.feed.last_seq)
        server = Server(service_app(service, "sesame"), DEFAULT_LIMITS)
        try:
            page = html.unescape(server.get("/docs").body.decode())
            assert not re.search(
                "sesame|dogs|clip", page + server.get("/openapi.json").body.decode()
            )
            assert '"seconds": number or null' in page
            found = re.findall(r"<pre>(curl .*)</pre>", page.replace("NAME", "dogs"))
            commands = {line.rpartition(server.url)[2]: line for line in found}
            for path, shape in SHAPES.items():
                command = re.sub(r'\{"name": "x".*?\}', TENSOR, commands[path])
                script = f"EVO_API_TOKEN=sesame; {command} --noproxy '*' --fail"
                reply = subprocess.check_output(["sh", "-c", script], cwd=tmp_path, timeout=HANG)
                TypeAdapter(shape).validate_json(reply, strict=True, extra="forbid")
        finally:
            server.stop()
