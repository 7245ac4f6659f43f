"""Runners for the partitions of a split model, each passing on the tensors that later ones need."""

from collections.abc import Sequence

from evo._util.tensors import Tensors
from evo.backends.protocols import Call, Runner
from evo.models.model import Model


def relays(whole: Model, groups: Sequence[Model], runners: Sequence[Runner]) -> list[Runner]:
    """Wrap each partition's runner so that its outputs are a whole feed for the next partition."""
    needed_later = [spec.name for spec in whole.outputs]
    chain: list[Runner] = []
    for group, runner in zip(reversed(groups), reversed(runners), strict=True):
        inputs = [spec.name for spec in group.inputs]
        produced = {spec.name for spec in group.outputs}
        chain.insert(0, _PartitionRunner(runner, inputs, needed_later))
        needed_later = [*inputs, *(name for name in needed_later if name not in produced)]
    return chain


class _PartitionRunner(Runner):
    """Runs one partition on its own inputs, and returns every tensor that is needed later."""

    def __init__(self, runner: Runner, inputs: Sequence[str], needed_later: Sequence[str]) -> None:
        self._runner, self._inputs, self._needed_later = runner, inputs, needed_later
        self.compiled_share = runner.compiled_share
        self.inline, self.self_timed = runner.inline, runner.self_timed
        self.precision, self.fallbacks = runner.precision, runner.fallbacks
        self.notes = runner.notes

    def prepare(self, units: int, streams: int) -> None:
        self._runner.prepare(units, streams)

    def compile_for(self, feed: Tensors) -> None:
        self._runner.compile_for({name: feed[name] for name in self._inputs})

    def call(self, feed: Tensors, units: int, timeout: float) -> Call:
        inputs = {name: feed[name] for name in self._inputs}
        return _PartitionCall(self._runner.call(inputs, units, timeout), feed, self._needed_later)


class _PartitionCall(Call):
    def __init__(self, call: Call, feed: Tensors, needed_later: Sequence[str]) -> None:
        self._call, self._feed, self._needed_later = call, feed, needed_later

    def run(self) -> Tensors:
        tensors = self._feed | self._call.run()
        self.modelled, self.backend = self._call.modelled, self._call.backend
        return {name: tensors[name] for name in self._needed_later}

    def stop(self) -> None:
        self._call.stop()
