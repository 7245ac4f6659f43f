"""Fake devices whose calls wait until the test ends them. A timeout here only catches a hang."""

import contextlib
import queue
import time

import evo
from evo.backends.protocols import Runner
from tests.nets import floats

HANG = 20


def until(condition):
    deadline = time.monotonic() + HANG
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class Call:
    modelled, backend = None, ""

    def __init__(self, device, feed, units):
        self.device, self.units = device, units
        [(self.input, self.x)] = feed.items()
        self.number = int(self.x.flat[0])  # 0 for a probe
        self.numbers = [int(row.flat[0]) for row in self.x]  # of a batch's frames
        self.ended = False
        self._outcome = queue.SimpleQueue()

    def run(self):
        if error := self._outcome.get():
            raise error
        return {self.device.outputs[self.input]: self.x * 2}

    def finish(self, error=None):
        self.ended = True
        self._outcome.put(error)

    def fail(self):
        self.finish(RuntimeError("unplugged"))

    def stop(self):
        if self.device.stoppable:
            self.finish(RuntimeError("stopped"))


class Device(Runner):
    """A backend and its runner in one."""

    def __init__(self, inline):
        self.inline = self.stoppable = inline
        self.outputs = {"x": "y"}  # the output's name, by the input's
        self.automatic = False
        self.calls = []
        self._taken = 0

    def load(self, model, format):
        return self

    def call(self, feed, units, timeout):
        call = Call(self, feed, units)
        self.calls.append(call)
        if self.automatic:
            call.finish()
        return call

    def next(self):
        """The next call to reach this device."""
        until(lambda: len(self.calls) > self._taken)
        self._taken += 1
        return self.calls[self._taken - 1]

    @property
    def running(self):
        return [call.number for call in self.calls if not call.ended]

    def flow(self):
        self.automatic = True
        for call in list(self.calls):
            call.finish()


class Rig:
    """A runtime whose CPU and GPU are fakes. The GPU has two units, and cannot be stopped."""

    def __init__(self, model):
        self.runtime = evo.Runtime()
        self.cpu = self.runtime._core.loader.backends[("CPU", 0, False), "onnxruntime"] = Device(
            inline=True
        )
        self.gpu = self.runtime._core.loader.backends[("GPU", 0, True), "simulation"] = Device(
            inline=False
        )
        self.model = model
        self._closing, self._observing = contextlib.ExitStack(), contextlib.ExitStack()

    def engine(self, devices="FP32:CPU", run_mode="latency", **settings):
        engine = evo.Engine(self.model, devices, run_mode, runtime=self.runtime, **settings)
        self._closing.callback(engine.close, timeout=HANG)
        return engine

    def observe(self, engine, observer):
        self._observing.enter_context(engine._core.observed_by(observer))

    def close(self):
        self.cpu.flow()
        self.gpu.flow()
        self._closing.close()
        self._observing.close()


def submit(engine, *numbers):
    return [engine.submit(floats(number)) for number in numbers]
