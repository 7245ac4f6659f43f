import pytest

from evo.serving.monitoring.rates import INTERVALS, Rates


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def flow(gap, frames):
    clock = Clock()
    rates = Rates(clock)
    for number in range(frames):
        clock.now = 0.3 + number * gap
        rates.add(0.05)
    return rates, clock


@pytest.mark.parametrize("gap", [0.01, 0.7, 5, 25])
def test_a_steady_flow_gives_steady_figures(gap):
    rates, _ = flow(gap, max(int(20 / gap), 8))
    settled = rates.samples()[int(gap) + 2 :]
    assert len(settled) > 5
    for sample in settled:
        assert sample == pytest.approx((1 / gap, 0.05), rel=0.02)


def test_a_flow_that_stops_is_idle_within_seconds_and_is_then_forgotten():
    rates, clock = flow(0.01, 1000)
    clock.now += 8
    assert rates.latest() == (0, None)
    clock.now = 1e9
    assert rates.samples() == [(0, None)] * INTERVALS


def test_a_lone_frame_has_a_latency_and_no_rate():
    rates, clock = flow(1, 1)
    clock.now = 30
    assert rates.latest() == pytest.approx((0, 0.05), rel=0.02)
