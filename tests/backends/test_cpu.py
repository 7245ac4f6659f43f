import pytest

import evo
from evo.backends.onnxruntime.cpu import CpuRunner
from evo.models.model import open_model
from tests.nets import floats


def test_stopping_a_call_early_or_late_stops_no_other(double):
    runner, feed = CpuRunner(open_model(double), "FP32"), {"x": floats(1)}
    (ended := runner.call(feed, 1, 30)).run()
    following = runner.call(feed, 1, 30)
    ended.stop()
    assert following.run()["y"] == 2
    (stopped := runner.call(feed, 1, 30)).stop()
    with pytest.raises(evo.DeviceError, match="terminate"):
        stopped.run()
    assert runner.call(feed, 1, 30).run()["y"] == 2
