"""Trying every device that this machine has, and saying what became of the rest."""

from collections.abc import Iterator
from dataclasses import dataclass

from evo._util.text import table
from evo.backends import hardware, registry
from evo.backends.accelerator import run_smoke_test
from evo.backends.catalogue import INSTALL_HINTS, Catalogue, Choice
from evo.errors import DeviceError


@dataclass(frozen=True)
class Finding:
    name: str
    formats: tuple[str, ...]
    status: str  # real, simulated, unavailable or broken
    backend: str | None
    reason: str
    simulated: bool = False


@dataclass(frozen=True)
class Survey:
    devices: tuple[Finding, ...]

    def __str__(self) -> str:
        rows = (
            (x.name, ", ".join(x.formats), x.status, x.backend or "-", x.reason)
            for x in self.devices
        )
        return table(("device", "formats", "status", "backend", "why"), rows)


def survey(catalogue: Catalogue) -> Survey:
    return Survey(tuple(_findings(catalogue)))


def _findings(catalogue: Catalogue) -> Iterator[Finding]:
    for backend in registry.installed_for("CPU"):
        yield _tried(catalogue, catalogue.choose("CPU", backend=backend), catalogue.formats["CPU"])
    for kind, formats in list(catalogue.formats.items())[1:]:
        try:
            count = len(hardware.list_hardware(kind))
        except DeviceError as error:
            yield Finding(kind, formats, "broken", None, str(error))
            continue
        for name in [f"{kind}.{n}" for n in range(count)] if count > 1 else [kind]:
            try:
                yield _tried(catalogue, catalogue.choose(name), formats)
            except DeviceError:
                yield Finding(name, formats, "unavailable", None, catalogue.why_missing(kind, 0))


def _tried(catalogue: Catalogue, choice: Choice, formats: tuple[str, ...]) -> Finding:
    if choice.simulated:
        return Finding(choice.name, formats, "simulated", choice.backend, choice.why, True)
    backend = choice.hardware.open() if choice.hardware else catalogue.backend(choice)
    what = f"{choice.hardware.name if choice.hardware else 'It'} ran a tiny model"
    if choice.backend == "native":
        fault = run_smoke_test(backend, "FP32", must_compile=True)
        status = "unavailable" if fault else "real"
        return Finding(choice.name, formats, status, choice.backend, fault or what)
    faults = {each: run_smoke_test(backend, each) for each in formats if each.startswith("FP")}
    if all(faults.values()):
        advice = INSTALL_HINTS.get(choice.name.partition(".")[0], "Reinstall the backend")
        fault = " ".join(str(faults.get("FP32") or faults["FP16"]).split())
        return Finding(choice.name, formats, "broken", choice.backend, f"{fault}. {advice}")
    what += ", but not in FP16, for which it will use FP32" * bool(faults.get("FP16"))
    return Finding(choice.name, formats, "real", choice.backend, what)
