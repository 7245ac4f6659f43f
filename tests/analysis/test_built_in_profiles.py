"""The shipped MYRIAD and GPU profiles, and their stated errors, are what the fit gives."""

from pathlib import Path

import pytest

import evo
from benchmarks import fit_profiles
from evo.analysis.predict.fit import value_of
from evo.backends.simulated.profile import built_in_profiles

MANUAL = Path(__file__).parents[2] / "docs/simulation.md"


@pytest.fixture(scope="module")
def fits(built_in, data):
    built_in("resnet18"), built_in("resnet50")
    samples = fit_profiles.published_samples()
    return {device: fit_profiles.fit_device(device, samples[device]) for device in samples}


@pytest.mark.parametrize("device", fit_profiles.PARAMETERS)
def test_a_profile_holds_the_fitted_numbers(fits, device):
    shipped, fitted = built_in_profiles()[device], fits[device]
    for keys in fit_profiles.PARAMETERS[device]:
        expected = pytest.approx(value_of(fitted.profile, keys), rel=0.005)
        assert [value_of(shipped, (key,)) for key in keys] == [expected] * len(keys)
    assert shipped.error_margin == dict.fromkeys(shipped.formats, round(fitted.error_margin, 2))
    assert fitted.median_error < 0.15


def test_the_fit_models_what_estimate_does(fits):
    model = fit_profiles.models()["Inception-v3"]
    speeds = fit_profiles.PUBLISHED["Inception-v3"]
    for (device, format), fps in zip(fit_profiles.COLUMNS, speeds, strict=True):
        expected = fps * fits[device].in_fit["Inception-v3", format]
        assert evo.estimate(model, f"{format}:{device}").fps == pytest.approx(expected, rel=0.005)


def test_the_manual_states_the_leave_one_out_errors(fits):
    text = MANUAL.read_text()
    for network, speeds in fit_profiles.PUBLISHED.items():
        cells = (
            f"{fps:,} ({fits[device].left_out[network, format] - 1:+.0%})"
            for (device, format), fps in zip(fit_profiles.COLUMNS, speeds, strict=True)
        )
        assert f"| {network} | {' | '.join(cells)} |" in text
    for device, fitted in fits.items():
        assert f"| {device} | {fitted.median_error:.0%} | {fitted.error_margin:.2f} |" in text
