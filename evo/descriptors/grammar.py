"""The grammar of the device descriptor and the run mode, as in grammar/descriptors.ebnf.

The rules are built once and never changed, so any number of threads may parse at once.
"""

import re
from collections.abc import Callable
from typing import NamedTuple, NoReturn, TypeVar

import pyparsing as pp

from evo._util import limits
from evo._util.text import listing
from evo.descriptors.formats import FORMATS
from evo.errors import DescriptorError

MODES = ("latency", "throughput")
PARAMETERS = ("cpu_threads", "streams", "batch")

T = TypeVar("T")


class Token(NamedTuple):
    """A word or number, and where it starts in the descriptor."""

    text: str
    position: int


def _token(rule: pp.ParserElement) -> pp.ParserElement:
    """Make a rule return a Token, so that errors can point at what it matched."""
    return rule.set_parse_action(lambda text, position, found: Token(found[0], position))


def _required(rule: pp.ParserElement, expected: str) -> pp.ParserElement:
    """Make a rule raise DescriptorError, naming what was expected, if it does not match."""

    def fail(text: str, position: int, *_: object) -> NoReturn:
        found = re.match(r"-?\w+|.", text[position:])
        instead = f"found {found[0]!a}" if found else "the text ends here"
        raise DescriptorError(f"Expected {expected}, but {instead}.", text, position)

    return rule.set_fail_action(fail)


def _one_of(name: str, words: tuple[str, ...]) -> pp.ParserElement:
    """Return a rule that requires one of these keywords."""
    choice = pp.MatchFirst(pp.Keyword(word) for word in words).set_name(name)
    return _required(_token(choice), f"a {name} ({listing(words)})")


def _punctuation(mark: str, purpose: str) -> pp.ParserElement:
    """Return a rule that requires a punctuation mark, and leaves it out of the tokens."""
    return _required(pp.Suppress(mark), f"'{mark}' {purpose}")


def _number(expected: str) -> pp.ParserElement:
    return _required(_token(pp.Word(pp.nums).set_name("number")), expected)


def _top_level(name: str, rule: pp.ParserElement) -> pp.ParserElement:
    """Finish the rule for a whole descriptor, so that it skips no white space."""
    return rule.set_name(name).leave_whitespace().parse_with_tabs().streamline()


def _devices_rule() -> pp.ParserElement:
    name = _required(_token(pp.Word(pp.alphas, pp.alphanums + "_").set_name("name")), "a device")
    device = pp.Group(name + pp.Opt(pp.Suppress(".") + _number("a unit number")))
    device.set_name("device")
    return _top_level(
        "devices",
        _one_of("format", FORMATS)
        + _punctuation(":", "and the devices")
        + device
        + pp.ZeroOrMore(pp.Suppress(",") + device)
        + _required(pp.StringEnd(), "',' or the end"),
    )


def _run_mode_rule() -> pp.ParserElement:
    parameter = pp.Group(
        _one_of("parameter", PARAMETERS)
        + _punctuation("(", "and a value")
        + _number("a whole number (0 lets Evo choose)")
        + _punctuation(")", "after the value")
    ).set_name("setting")
    settings = (
        pp.Suppress(":")
        + parameter
        + pp.ZeroOrMore(pp.Suppress(",") + parameter)
        + _required(pp.StringEnd(), "',' or the end")
    )
    end = _required(pp.StringEnd(), "':' or the end")
    return _top_level("run mode", _one_of("mode", MODES) + (settings | end))


DEVICES = _devices_rule()
RUN_MODE = _run_mode_rule()


def tokenize(rule: pp.ParserElement, text: str) -> tuple[Token, list[list[Token]]]:
    """Return the leading word, and the tokens of each comma-separated item after it."""
    if space := re.search(r"\s", text):
        raise DescriptorError("A descriptor holds no white space.", text, space.start())
    head, *items = rule.parse_string(text)
    return head, [list(item) for item in items]


def parse(text: object, read: Callable[[str], T], suggest: Callable[[str], str]) -> T:
    """Return `read(text)`. If that fails, add `suggest(text)` to the error, if it is valid."""
    if not isinstance(text, str):
        raise DescriptorError(f"A descriptor is a string, not {type(text).__name__}.")
    if len(text) > limits.DESCRIPTOR_LENGTH:
        raise DescriptorError(
            f"A descriptor has at most {limits.DESCRIPTOR_LENGTH:,} characters; "
            f"this one has {len(text):,}."
        )
    try:
        return read(text)
    except DescriptorError as error:
        try:
            suggestion = str(read(suggest(text)))
        except DescriptorError:
            suggestion = None
        raise type(error)(error.cause, text, error.position, suggestion) from None
