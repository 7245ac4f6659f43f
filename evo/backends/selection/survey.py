"""The report of `evo devices`: tests each device that the machine has, and explains the rest."""

from collections.abc import Iterator
from dataclasses import dataclass

from evo._util.stdout import diverting_stdout
from evo._util.text import redacted_url, table
from evo.backends import registry
from evo.backends.selection import hardware
from evo.backends.selection.catalogue import Catalogue, Choice
from evo.backends.smoke_test import run_smoke_test
from evo.errors import ConfigError, DeviceError


@dataclass(frozen=True)
class DeviceStatus:
    """One row of the report."""

    name: str
    formats: tuple[str, ...]
    status: str  # real, simulated, unavailable or broken
    backend: str | None
    reason: str
    simulated: bool = False


@dataclass(frozen=True)
class Survey:
    """The status of every device. It prints as a table."""

    devices: tuple[DeviceStatus, ...]

    def __str__(self) -> str:
        rows = (
            (row.name, ", ".join(row.formats), row.status, row.backend or "-", row.reason)
            for row in self.devices
        )
        return table(("device", "formats", "status", "backend", "why"), rows)


def survey(catalogue: Catalogue) -> Survey:
    """Test each installed CPU backend and each other device in the catalogue."""
    rows = [
        _test_device(catalogue, catalogue.choose("CPU", backend=backend), catalogue.formats["CPU"])
        for backend in registry.installed_for("CPU")
    ]
    for kind in catalogue.formats:
        if kind != "CPU":
            rows += _test_accelerators(catalogue, kind)
    return Survey(tuple(rows))


def _test_accelerators(catalogue: Catalogue, kind: str) -> Iterator[DeviceStatus]:
    """Test each device of one kind, such as "GPU". With none, yield one row that says why."""
    formats = catalogue.formats[kind]
    count, faults = len(hardware.list_hardware(kind)), hardware.unusable_cards(kind)
    failures = hardware.broken_backends(kind) | faults
    names = [f"{kind}.{number}" for number in range(count)] if count > 1 else [kind]
    if faults and not count:
        names = []
    for name in names:
        try:
            choice = catalogue.choose(name)
        except DeviceError:
            yield DeviceStatus(name, formats, "unavailable", None, catalogue.why_missing(kind, 0))
        else:
            with diverting_stdout():
                row = _test_device(catalogue, choice, formats)
            yield row
    for backend, reason in failures.items():
        yield DeviceStatus(kind, formats, "broken", backend, reason)


def _test_device(catalogue: Catalogue, choice: Choice, formats: tuple[str, ...]) -> DeviceStatus:
    """Run the smoke test on a real device, in each of its float formats, or ask a remote."""

    def row(status: str, reason: str) -> DeviceStatus:
        return DeviceStatus(choice.name, formats, status, choice.backend, reason, choice.simulated)

    if choice.simulated:
        return row("simulated", choice.why)
    if choice.remote:
        from evo.backends.remote.backend import RemoteBackend

        try:
            RemoteBackend(choice.name, choice.remote).ping()
        except (ConfigError, DeviceError) as error:
            return row("unavailable", str(error).rstrip("."))
        return row("real", f"{redacted_url(choice.remote.url)} described its model")
    try:
        backend = choice.hardware.start() if choice.hardware else catalogue.backend(choice)
    except DeviceError as error:
        return row("broken", str(error))
    success = f"{choice.hardware.name if choice.hardware else 'It'} ran a tiny model"
    if choice.backend == "native":
        failure = run_smoke_test(backend, "FP32", must_compile=True)
        return row("unavailable", failure) if failure else row("real", success)

    float_formats = [format for format in formats if format.startswith("FP")]
    failures = {format: run_smoke_test(backend, format) for format in float_formats}
    if all(failures.values()):
        advice = "Reinstall the backend"
        if choice.hardware:
            advice = hardware.driver_advice(choice.backend)
        failure = " ".join(str(failures.get("FP32") or failures["FP16"]).split())
        return row("broken", f"{failure}. {advice}")
    if failures.get("FP16"):
        success += ", but not in FP16, for which it will use FP32"
    return row("real", success)
