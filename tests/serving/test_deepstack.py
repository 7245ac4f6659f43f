"""The requests are made as Frigate and DeepStack's own examples make them, with `requests`."""

import numpy as np
import pytest
import requests

import evo
from evo.cameras.snapshots import encode_jpeg
from tests.fakes import HANG
from tests.serving.servers import serving
from tests.tasks.test_detect import ROWS, fixed

CAT = {"label": "cat", "x_min": 240, "y_min": 120, "x_max": 400, "y_max": 200}
PHOTO = encode_jpeg(np.zeros((320, 640, 3), np.uint8))


def post(server, path="detection", image=PHOTO, headers=None, **fields):
    with requests.Session() as session:
        session.trust_env = False
        files = {"image": image} if image else None
        url = f"{server.url}/v1/vision/{path}"
        reply = session.post(url, fields, files=files, headers=headers, timeout=HANG)
    assert reply.json()["success"] == (reply.status_code == 200)
    return reply.status_code, reply.json()


def detector(folder, table=ROWS.T):
    return evo.Engine(fixed(folder, table), postprocess=evo.Detect("yolov8"), backend="onnxruntime")


@pytest.fixture
def engines(tmp_path, double):
    with detector(tmp_path) as pets, evo.Engine(double) as other:
        yield {"pets": pets, "other": other}


def test_the_only_detector_answers_best_first(engines):
    with serving(engines) as server:
        first, second = post(server, api_key="")[1]["predictions"]
        assert first == CAT | {"confidence": pytest.approx(0.9)}
        assert second["confidence"] == pytest.approx(0.7)
        for least in "0.8", "0,8":
            assert post(server, "custom/pets", min_confidence=least)[1]["predictions"] == [first]
        assert post(server, "custom/list", None)[1]["models"] == ["pets"]


def test_a_crowd_is_cut_to_what_frigate_has_room_for(tmp_path):
    rows = [[2 + 2 * n, 32, 1, 1, 0.5 + n / 100, 0, 0] for n in range(30)]
    with detector(tmp_path, np.float32(rows).T) as engine, serving({"a": engine}) as server:
        scores = [each["confidence"] for each in post(server)[1]["predictions"]]
    assert scores == pytest.approx([0.5 + n / 100 for n in range(29, 9, -1)])


def test_the_token_is_the_api_key_and_nothing_is_told_without_it(engines):
    with serving(engines, token="sesame") as server:
        for path in "detection", "custom/pets", "custom/unknown", "custom/list", "face":
            for fields in {}, {"api_key": "wrong"}:
                status, reply = post(server, path, **fields)
                assert (status, "pets" in str(reply)) == (401, False)
        assert post(server, api_key="sesame")[0] == 200
        assert post(server, headers={"Authorization": "Bearer sesame"})[0] == 200
        assert post(server, "custom/list", None, api_key="sesame")[0] == 200
        assert engines["pets"].stats().completed == 2


def test_failures_are_in_deepstacks_form(engines):
    with serving(engines | {"more": engines["pets"]}) as server:
        for (status, reply), expected, message in [
            (post(server), 400, "/v1/vision/custom/NAME, where NAME is 'pets' or 'more'"),
            (post(server, "custom/pet"), 404, "did you mean 'pets'"),
            (post(server, "custom/other"), 400, "does not find boxes"),
            (post(server, "custom/pets", None), 400, "has no image"),
            (post(server, "custom/pets", b"\xff\xd8junk"), 400, "image"),
            (post(server, "custom/pets", min_confidence="40"), 400, "from 0 to 1"),
            (post(server, "face"), 404, "no route"),
        ]:
            assert (status, message in reply["error"]) == (expected, True), reply
