import pickle
import re
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import evo
from grammar.diagram import draw

GRAMMAR = Path(__file__).parents[2] / "grammar"
CASES = tomllib.loads((GRAMMAR / "cases.toml").read_text())
PARSERS = {"devices": evo.parse_devices, "run_mode": evo.parse_run_mode}
BAD = [(PARSERS[kind], case) for kind in CASES for case in CASES[kind]["bad"]]


def refusal(parse, text):
    with pytest.raises(evo.DescriptorError) as caught:
        parse(text)
    return caught.value


@pytest.mark.parametrize("case", CASES["devices"]["good"], ids=lambda case: case["text"])
def test_good_devices(case):
    expected = evo.DeviceDescriptor(case["format"], tuple(case["devices"]))
    assert evo.parse_devices(case["text"]) == expected


@pytest.mark.parametrize("case", CASES["run_mode"]["good"], ids=lambda case: case["text"])
def test_good_run_modes(case):
    expected = evo.RunMode(**{name: value for name, value in case.items() if name != "text"})
    assert evo.parse_run_mode(case["text"]) == expected


@pytest.mark.parametrize(("parse", "case"), BAD, ids=[case["text"] for _, case in BAD])
def test_bad_cases(parse, case):
    error = refusal(parse, case["text"])
    assert (error.position, error.suggestion) == (case["at"], case.get("suggestion"))
    assert isinstance(error, evo.FormatError) == case.get("format_error", False)
    assert isinstance(error, ValueError)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_a_format_error_names_the_device_and_the_shared_formats():
    assert str(refusal(evo.parse_devices, "FP32:GPU,MYRIAD")) == (
        "MYRIAD does not support FP32, only FP16. The listed devices share FP16.\n"
        "    FP32:GPU,MYRIAD\n"
        "             ^\n"
        "Did you mean 'FP16:GPU,MYRIAD'?"
    )
    assert "share no format" in str(refusal(evo.parse_devices, "I8:EVE,MYRIAD"))


def test_a_syntax_error_is_in_plain_words():
    assert str(refusal(evo.parse_run_mode, "latency:cpu_threads(-1)")) == (
        "Expected a whole number (0 lets Evo choose), but found '-1'.\n"
        "    latency:cpu_threads(-1)\n"
        "                        ^\n"
        "Did you mean 'latency'?"
    )


def test_invisible_characters_are_shown():
    assert str(refusal(evo.parse_devices, "\ufeffFP32:CPU\n")) == (
        "A descriptor holds no white space.\n"
        "    \\ufeffFP32:CPU\\n\n"
        "                  ^\n"
        "Did you mean 'FP32:CPU'?"
    )


@pytest.mark.parametrize("parse", PARSERS.values())
def test_long_strings_and_other_types_are_refused(parse):
    assert str(refusal(parse, "x" * 4097)) == (
        "A descriptor has at most 4,096 characters; this one has 4,097."
    )
    assert str(refusal(parse, None)) == "A descriptor is a string, not NoneType."


def test_the_longest_string_parses():
    assert evo.parse_run_mode(f"latency:cpu_threads({'0' * 1002}7)").cpu_threads == 7


def test_many_threads_parse_at_once():
    def parse(number):
        error = refusal(evo.parse_run_mode, f"latency:cpu_threads({number}")
        return evo.parse_devices(f"FP16:GPU.{number}").devices, error.suggestion

    numbers = range(1, 500)
    with ThreadPoolExecutor(16) as pool:
        parsed = list(pool.map(parse, numbers))
    assert parsed == [((f"GPU.{n}",), f"latency:cpu_threads({n})") for n in numbers]


def test_the_diagram_is_up_to_date():
    def words(html):
        return re.findall(r"<text[^>]*>([^<]+)</text>", html)

    assert words((GRAMMAR / "railroad.html").read_text(encoding="utf-8")) == words(draw()) != []
