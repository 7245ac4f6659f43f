"""A device's failure costs no frame, and a bad frame costs no device."""

import numpy as np
import pytest

import evo
from tests import nets
from tests.fakes import HANG, submit, until
from tests.nets import floats


def test_a_failed_device_is_set_aside_until_it_answers_a_probe(rig, monkeypatch, caplog):
    monkeypatch.setattr("evo.scheduling.health.FIRST_PROBE_DELAY_S", 0.01)
    engine = rig.engine("FP32:GPU,CPU", dispatch="priority")
    rig.cpu.flow()
    [future] = submit(engine, 1)
    rig.gpu.next().fail()
    assert (future.result(HANG).device, future.result().outputs["y"]) == ("CPU", 2)
    assert "GPU (simulated) failed and is set aside: unplugged" in caplog.text

    rig.gpu.next().fail()
    probe = rig.gpu.next()
    assert (probe.number, engine.infer(floats(2)).device) == (0, "CPU")
    rig.gpu.flow()
    until(lambda: not engine.stats().devices["GPU"].set_aside)
    assert engine.infer(floats(3)).device == "GPU"
    assert [(d.frames, d.errors) for d in engine.stats().devices.values()] == [(1, 1), (2, 0)]


def test_a_hung_call_is_abandoned_and_its_late_result_dropped(rig):
    engine = rig.engine("FP32:GPU,CPU")
    rig.cpu.flow()
    [future] = submit(engine, 1)
    [attempt] = engine._core.queue.attempts()
    attempt.deadline = 0  # a short timeout could catch the healthy CPU too
    engine._core.runtime.scheduler.watchdog.wake()
    assert future.result(HANG).device == "CPU"
    rig.gpu.next().finish()
    engine.close()
    assert (engine.stats().completed, engine.stats().devices["GPU"].frames) == (1, 0)


def test_the_last_device_is_never_set_aside(rig):
    engine = rig.engine("FP32:GPU,CPU")
    [future] = submit(engine, 1)
    rig.gpu.next().fail(), rig.cpu.next().fail()
    assert str(future.exception(HANG)) == (
        "No device could run the frame. GPU (simulated): unplugged; CPU: unplugged."
    )
    rig.cpu.flow()
    assert engine.infer(floats(2)).device == "CPU"


def test_an_engine_is_failing_until_its_last_device_answers_a_probe(rig, monkeypatch):
    monkeypatch.setattr("evo.scheduling.health.FIRST_PROBE_DELAY_S", 0.01)
    engine = rig.engine()
    [good] = submit(engine, 1)
    rig.cpu.next().finish()
    good.result(HANG)
    huge = engine.submit(floats(*range(1, 100)))
    rig.cpu.next().fail()
    assert isinstance(huge.exception(HANG), evo.DeviceError)
    rig.cpu.next().fail()
    probe = rig.cpu.next()
    assert (probe.x.tolist(), engine._core.queue.is_failing) == ([0], True)
    probe.finish()
    until(lambda: not engine._core.queue.is_failing)
    assert engine.stats().devices["CPU"].errors == 1


def test_frames_do_not_wait_for_ever_behind_a_call_that_cannot_be_stopped(rig):
    hung, behind = submit(rig.engine("FP32:GPU", device_timeout=0.05), 1, 2)
    assert "no answer within device_timeout=0.05" in str(hung.exception(HANG))
    assert "stuck in an earlier call" in str(behind.exception(HANG))


def test_a_short_timeout_takes_the_cpu_from_no_other_engine(rig):
    hasty, patient = rig.engine(device_timeout=0.05), rig.engine()
    with pytest.raises(evo.DeviceError, match="device_timeout"):
        hasty.infer(floats(1))
    rig.cpu.flow()
    assert patient.infer(floats(2)).device == "CPU"


def test_a_real_endless_model_is_stopped(tmp_path):
    text = """g (int64 n, float[1] x) => (float[1] y) {
        y = Loop(n, , x) <body = b (int64 i, bool c, float[1] v) => (bool d, float[1] w) {
            d = Identity(c)
            w = Neg(v) }> }"""
    with evo.Engine(nets.save(tmp_path / "loop.onnx", text), device_timeout=1) as engine:
        with pytest.raises(evo.DeviceError, match="device_timeout=1"):
            engine.infer({"n": np.array(10**15), "x": floats(1)})
        assert engine.infer({"n": np.array(3), "x": floats(1)}).outputs["y"] == -1


def test_a_frame_that_the_model_rejects_counts_against_no_device(tmp_path):
    text = "g (float[n] x) => (float[2] y) { y = Add(x, w) }"
    model = nets.save(tmp_path / "pair.onnx", text, w=floats(1, 2))
    with evo.Engine(model, "FP32:GPU,CPU") as engine:
        for _ in "GPU", "CPU":
            with pytest.raises(evo.FrameError, match=r"cannot run on x \(3,\)"):
                engine.infer(floats(1, 2, 3))
        assert engine.infer(floats(1, 1)).device == "GPU"
        assert [device.errors for device in engine.stats().devices.values()] == [0, 0]
