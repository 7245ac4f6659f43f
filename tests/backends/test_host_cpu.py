"""The CPU's identity in cache keys. Other systems are played by changing `sys.platform`."""

import platform
import sys
from pathlib import Path
from types import SimpleNamespace

import llvmlite.binding as llvm
import pytest

from evo.backends import host_cpu


@pytest.fixture(autouse=True)
def uncached(monkeypatch):
    monkeypatch.setattr(host_cpu, "cpu_identity", host_cpu.cpu_identity.__wrapped__)


@pytest.fixture
def off_linux(monkeypatch):
    monkeypatch.setattr(host_cpu, "sys", SimpleNamespace(platform="win32"))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc/cpuinfo")
def test_on_linux_it_is_the_first_cores_lines_as_they_stand():
    keys = "vendor_id", "cpu family", "model", "model name", "flags", "CPU part", "Features"
    first_core = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    lines = [f"{line}\n" for line in first_core if line.split(":")[0].strip() in keys]
    assert host_cpu.cpu_identity() == [platform.machine(), *lines]


def test_elsewhere_it_follows_the_cpu_and_not_the_hosts_name(off_linux, monkeypatch):
    seen = [host_cpu.cpu_identity()]
    monkeypatch.setattr(platform, "node", lambda: "renamed")
    assert host_cpu.cpu_identity() == seen[0]

    def no_features():
        raise RuntimeError("failed to get host cpu features.")

    for module, name, replacement in [
        (llvm, "get_host_cpu_features", lambda: {"avx2": True, "fma": True}),
        (llvm, "get_host_cpu_features", lambda: {"avx2": True, "fma": False}),
        (llvm, "get_host_cpu_features", no_features),
        (llvm, "get_host_cpu_name", lambda: "another"),
        (platform, "machine", lambda: "another"),
        (platform, "system", lambda: "another"),
    ]:
        monkeypatch.setattr(module, name, replacement)
        assert host_cpu.cpu_identity() not in seen
        seen.append(host_cpu.cpu_identity())


@pytest.mark.parametrize("present", [False, True])
def test_elsewhere_vnni_and_bfloat16_are_found_too(off_linux, monkeypatch, present):
    features = dict.fromkeys(["avx512vnni", "avx512bf16"], present)
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: features)
    monkeypatch.setattr(platform, "machine", lambda: "AMD64")
    assert (host_cpu.saturates_8_bit(), host_cpu.has_bfloat16()) == (not present, present)
