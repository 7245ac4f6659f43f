import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

import evo
from evo.descriptors import DEVICE_FORMATS, FORMATS

PIECES = [*FORMATS, *DEVICE_FORMATS, "latency", "throughput", "cpu_threads", "streams", "batch"]
PIECES += [*":,.()-01 \n", "12", "\u0665", "\u00b2"]
NEAR_MISSES = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
NUMBERS = st.integers(0, 10**30)


@pytest.mark.parametrize("parse", [evo.parse_devices, evo.parse_run_mode])
@given(text=st.text() | NEAR_MISSES)
def test_any_text_round_trips_or_raises_descriptor_error(parse, text):
    try:
        value = parse(text)
    except evo.DescriptorError as error:
        assert 0 <= error.position <= len(text)
        assert error.suggestion is None or str(parse(error.suggestion)) == error.suggestion
    else:
        assert parse(str(value)) == value


@given(st.sampled_from(FORMATS), st.lists(st.sampled_from([*DEVICE_FORMATS]), min_size=1), NUMBERS)
def test_devices_parse_exactly_when_all_take_the_format(format, kinds, unit):
    devices = tuple(kind if kind == "CPU" else f"{kind}.{unit}" for kind in dict.fromkeys(kinds))
    value = evo.DeviceDescriptor(format, devices)
    if all(format in DEVICE_FORMATS[kind] for kind in kinds):
        assert evo.parse_devices(str(value)) == value
    else:
        with pytest.raises(evo.FormatError):
            evo.parse_devices(str(value))


@given(NUMBERS, NUMBERS, st.integers(0, 1024))
def test_run_modes_round_trip(threads, streams, batch):
    throughput = evo.RunMode("throughput", threads, streams, batch)
    for value in evo.RunMode("latency", threads), throughput:
        assert evo.parse_run_mode(str(value)) == value


def test_a_run_mode_that_was_pickled_without_a_batch_still_loads():
    earlier = evo.RunMode("throughput", 4, 2)
    del vars(earlier)["batch"]
    loaded = pickle.loads(pickle.dumps(earlier))
    assert (loaded, str(loaded)) == (evo.RunMode("throughput", 4, 2, 0), str(earlier))
