"""Passwords in URLs, which people type without escaping them."""

import re
from urllib.parse import quote

from evo._util.text import redacted_url
from evo.errors import ConfigError

_ESCAPE_ADVICE = (
    "Percent-encode the password: write # as %23, / as %2F, ? as %3F, % as %25 and the at sign "
    "as %40."
)
_USER_AND_PASSWORD = re.compile(r"([\w+.-]+://[^:/?#\[]*:)(.*)(@.*)", re.DOTALL)


def escape_password(url: str) -> str:
    """Percent-encode a password whose `#`, `/` or `?` would otherwise end the URL's host.

    A URL that is valid as it stands, such as `http://camera:80/a@b`, is left alone.
    """
    match = _USER_AND_PASSWORD.fullmatch(url)
    if match is None:
        return url
    before, password, after = match.groups()
    delimiter = re.search(r"[#/?]", password)
    if delimiter is None:
        return url
    head = password[: delimiter.start()]
    could_end_a_host = head.isdecimal() or "@" in head
    if could_end_a_host and delimiter[0] != "#":
        return url
    if re.search(r"@.*[/?]", password):
        raise ConfigError(
            f"It is unclear where the password in {redacted_url(url)} ends. {_ESCAPE_ADVICE}"
        )
    return before + quote(password, safe="") + after


def password_advice(url: str) -> str:
    """Return a sentence for the error of a URL whose password may have been misread, or ''."""
    match = _USER_AND_PASSWORD.fullmatch(url)
    return f" {_ESCAPE_ADVICE}" if match and re.search(r"[/?%]", match[2]) else ""
