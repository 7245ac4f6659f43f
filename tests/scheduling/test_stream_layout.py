import os

import numpy as np
import pytest

from evo.scheduling.dispatch import Outlook, earliest_finish, next_free
from evo.scheduling.machine import Machine, cgroup_quota, read_machine, usable
from evo.scheduling.stats import Histogram
from evo.scheduling.stream_layout import budget, stream_widths

HYPER_THREADED = {cpu: cpu % 8 for cpu in range(16)}


def test_every_plan_from_1_to_128_cores_uses_the_whole_budget_evenly():
    for cores in range(1, 129):
        machine = Machine(cores, 2 * cores)
        assert budget(machine, [0, 0]) == cores
        assert budget(machine, [1000]) == 2 * cores
        assert stream_widths("latency", cores) == (cores,)
        assert stream_widths("throughput", cores) == (1,) * cores
        for streams in range(1, 131):
            widths = stream_widths("throughput", cores, streams)
            assert (sum(widths), len(widths)) == (cores, min(streams, cores))
            assert max(widths) - min(widths) <= 1


def test_the_budget_is_the_smallest_number_stated():
    assert budget(Machine(8, 16), [0, 12, 10]) == 10


@pytest.mark.parametrize(
    ("allowed", "quota", "expected"),
    [
        (range(16), None, (8, 16)),
        ([0, 8], None, (1, 2)),
        ([0, 1, 2], None, (3, 3)),
        (range(16), 2.5, (2, 2)),
        (range(16), 12, (8, 12)),
        (range(16), 0.2, (1, 1)),
        ([3], 4, (1, 1)),
    ],
)
def test_usable_cores_follow_the_mask_and_the_quota(allowed, quota, expected):
    assert usable(allowed, HYPER_THREADED, quota) == Machine(*expected)


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, 2),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/1", v1("cpu,cpuacct", "300000"), 3),
        ("1:cpu:/job", v1("cpu/job", "50000") | v1("cpu", "-1"), 0.5),
        ("1:cpu:/", v1("cpu", "-1"), None),
        ("", {}, None),
    ],
)
def test_cgroup_quotas(tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n" * bool(text))
    assert cgroup_quota(tmp_path) == expected


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity masks")
def test_the_real_affinity_mask_is_read():
    mask = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(mask)])
    try:
        assert read_machine() == Machine(1, 1)
    finally:
        os.sched_setaffinity(0, mask)


def test_next_free_wraps_and_skips_busy_devices():
    assert [next_free([1, 0, 1], start) for start in range(4)] == [0, 2, 2, 0]
    assert next_free([0, 0], 1) is None


def test_a_slow_device_takes_only_a_frame_that_it_would_finish_first():
    slow, fast_but_busy = Outlook(10.2, [0]), Outlook(1, [0.5])
    assert earliest_finish([slow, Outlook(1, [0])], queued=1) == (0, 1)
    assert earliest_finish([slow, fast_but_busy], queued=9) is None
    assert earliest_finish([slow, fast_but_busy], queued=20) == (9, 0)
    assert earliest_finish([None, None], queued=3) is None


def test_percentiles_are_within_one_percent_in_bounded_memory():
    histogram, samples = Histogram(), np.random.default_rng(0).lognormal(-4, 1, 50_000)
    for seconds in samples:
        histogram.add(seconds)
    expected = np.percentile(samples, [50, 95, 99])
    assert list(vars(histogram.percentiles()).values()) == pytest.approx(expected, rel=0.011)
    assert len(histogram._counts) < 500
