"""`${NAME}` in a config's addresses, which keeps passwords out of the file."""

import os
import re
from urllib.parse import quote

from evo.errors import ConfigError

_VARIABLE = re.compile(r"\$\{(?:([A-Za-z_][A-Za-z0-9_]*)\})?")


def expand_variables(address: str) -> str:
    """Return an address with each `${NAME}` replaced by that environment variable."""
    return _VARIABLE.sub(_expand_variable, address)


def _expand_variable(match: re.Match[str]) -> str:
    """Return a variable's value, percent-encoded if it is a URL's credential or a query's value."""
    name = match[1]
    if name is None:
        raise ConfigError("a variable is written as ${NAME}, with letters, digits and _ alone")
    if name not in os.environ:
        raise ConfigError(f"the environment variable {name} is not set")
    before, after = match.string[: match.start()], match.string[match.end() :]
    value = os.environ[name]
    if re.fullmatch(r"[^/]+://[^/]*", before) and re.match(r"[^/]*@", after):
        is_whole_login = before.endswith("://") and after.startswith("@")  # user:password
        return quote(os.fsencode(value), safe=":" if is_whole_login else "")
    if re.search(r"[?&][^?&=/]+=$", before):
        return quote(os.fsencode(value), safe="")
    return value
