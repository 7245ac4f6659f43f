"""How many cores this process may really use."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil


@dataclass(frozen=True)
class Machine:
    cores: int  # usable physical cores
    threads: int  # usable logical cores


def usable(allowed: Collection[int], core_of: Mapping[int, object], quota: float | None) -> Machine:
    """From the logical CPUs in the affinity mask, the core of each, and the cgroup's quota.

    The quota rounds down: a thread too many is throttled, and stalls the others with it.
    """
    limit = max(1, int(quota)) if quota else len(allowed)
    return Machine(min(len({core_of[cpu] for cpu in allowed}), limit), min(len(allowed), limit))


def read_machine(root: Path = Path("/")) -> Machine:
    logical = psutil.cpu_count() or 1
    physical = psutil.cpu_count(logical=False) or logical
    process = psutil.Process()
    allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(logical)
    core_of = {
        cpu: _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        or cpu * physical // logical  # outside Linux, siblings are numbered next to each other
        for cpu in allowed
    }
    return usable(allowed, core_of, cgroup_quota(root))


def cgroup_quota(root: Path) -> float | None:
    """In cores: the tightest limit on this process's cgroup or on any above it, v1 or v2."""
    quotas = []
    for folder in _cgroup_folders(root):
        v1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        with contextlib.suppress(ValueError, ZeroDivisionError):  # absent, or "max"
            quota, period = map(int, (_read(folder / "cpu.max") or v1).split())
            if quota > 0:
                quotas.append(quota / period)
    return min(quotas, default=None)


def _cgroup_folders(root: Path) -> Iterator[Path]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            group = PurePosixPath(path.lstrip("/"))
            # A container mounts its own group at the top, so the last parent matters too.
            for each in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / each


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
