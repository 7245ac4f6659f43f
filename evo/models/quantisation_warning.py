"""The warning for a quantised file whose scales round an output's values away."""

import json
from pathlib import Path

from evo import cache
from evo.errors import warn
from evo.models.model import Model


def warn_if_badly_quantised(model: Model) -> None:
    """Warn of each damaged output. The findings are cached, so a model is parsed only once."""
    if not model.quantised:
        return

    def examine(folder: Path) -> None:
        from evo.graph.quantisation_faults import find_faults

        faults = find_faults(model.load_source_graph().graph)
        findings = {output: fault._asdict() for output, fault in faults.items()}
        (folder / "faults.json").write_text(json.dumps(findings))

    key = cache.key_of(model.fingerprint)
    while_reading = cache.Lease()
    folder = cache.entry("faults", key, examine, while_reading)
    for output, fault in json.loads((folder / "faults.json").read_bytes()).items():
        warn(f"{model.path.name} is badly quantised. {_explain(output, **fault)}")


def _explain(output: str, tensor: str, activation: str | None, width: float, step: float) -> str:
    source = f"the {activation} {tensor!r}" if activation else repr(tensor)
    levels = round(width / step) + 1
    outcome = "all round to the same number" if levels == 1 else f"keep only {levels} levels"
    return (
        f"In its output {output!r}, the values from {source} span {width:.3g} but share a scale "
        f"with much larger ones, in steps of {step:.3g}, so they {outcome}. Quantise the float "
        "model again with `evo convert`, or leave the nodes that join these values in float."
    )
