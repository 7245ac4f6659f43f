"""The layer groups of a split model, each handing on what the later ones need."""

from collections.abc import Sequence

from evo._util.tensors import Tensors
from evo.backends.protocols import Call, Runner
from evo.models.model import Model


def relays(whole: Model, groups: Sequence[Model], runners: Sequence[Runner]) -> list[Runner]:
    wanted = [spec.name for spec in whole.outputs]
    chain: list[Runner] = []
    for group, runner in zip(reversed(groups), reversed(runners), strict=True):
        inputs, made = [spec.name for spec in group.inputs], {spec.name for spec in group.outputs}
        chain.insert(0, _Relay(runner, inputs, wanted))
        wanted = [*inputs, *(name for name in wanted if name not in made)]
    return chain


class _Relay(Runner):
    def __init__(self, runner: Runner, inputs: Sequence[str], onward: Sequence[str]) -> None:
        self._runner, self._inputs, self._onward = runner, inputs, onward
        self.compiled_share = runner.compiled_share
        self.inline, self.self_timed = runner.inline, runner.self_timed
        self.precision, self.fallbacks = runner.precision, runner.fallbacks
        self.notes = runner.notes

    def prepare(self, units: int, streams: int) -> None:
        self._runner.prepare(units, streams)

    def call(self, feed: Tensors, units: int, timeout: float) -> Call:
        own = {name: feed[name] for name in self._inputs}
        return _RelayCall(self._runner.call(own, units, timeout), feed, self._onward)


class _RelayCall(Call):
    def __init__(self, call: Call, feed: Tensors, onward: Sequence[str]) -> None:
        self._call, self._feed, self._onward = call, feed, onward

    def run(self) -> Tensors:
        known = self._feed | self._call.run()
        self.modelled = self._call.modelled
        return {name: known[name] for name in self._onward}

    def stop(self) -> None:
        self._call.stop()
