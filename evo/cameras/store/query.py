"""What a user may ask of a store, read from the text of a URL's query or of flags."""

import contextlib
import re
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from evo._util import checks
from evo._util.options import as_given
from evo.cameras.tracking.events import KINDS
from evo.errors import ConfigError

END_OF_TIME = round(datetime(9999, 1, 1, tzinfo=UTC).timestamp() * 1000)
MAX_SEQ = 2**63 - 1


@dataclass(frozen=True)
class Query:
    """Which events are wanted. `since` and `until` are Unix milliseconds; `until` is left out."""

    camera: str | None = None
    name: str | None = None
    kind: str | None = None
    since: int = 0
    until: int = END_OF_TIME
    timezone: tzinfo | None = None  # of hours and days; None is this machine's


def read_query(
    camera: str | None = None,
    name: str | None = None,
    kind: str | None = None,
    since: str | None = None,
    until: str | None = None,
    timezone: str | None = None,
) -> Query:
    """Check a user's filters. One that is empty filters nothing."""
    zone = _read_timezone(timezone.strip()) if timezone else None
    start = _read_time("since", since.strip(), zone) if since else 0
    end = _read_time("until", until.strip(), zone) if until else END_OF_TIME
    if since and until and start >= end:
        raise ConfigError(
            f"{as_given('until')} must be later than {as_given('since')}. A date alone stands for "
            "the midnight that begins it, so for one day, end with the next day's date."
        )
    kind = checks.choice("kind", kind.strip().lower(), KINDS) if kind else None
    return Query(camera or None, name or None, kind, start, end, zone)


def _read_timezone(name: str) -> tzinfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ConfigError(
            f"{as_given('timezone')} must be a name such as Europe/Paris or UTC, not {name!r:.60}."
        ) from None


def _read_time(key: str, text: str, zone: tzinfo | None) -> int:
    # In a URL, the + before an offset turns into a space unless it is encoded.
    repaired = re.sub(r"(:\d\d(?:\.\d+)?) (\d\d:?\d\d)$", r"\1+\2", text).upper()
    with contextlib.suppress(ValueError):
        if re.match(r"\d{4}-\d\d-\d\d", text):
            moment = datetime.fromisoformat(repaired)
            if not 1969 <= moment.year < 9999:
                return 0 if moment.year < 1969 else END_OF_TIME
            return max(round(moment.replace(tzinfo=moment.tzinfo or zone).timestamp() * 1000), 0)
    raise ConfigError(
        f"{as_given(key)} must be a date or a time such as 2026-05-04, 2026-05-04T09:30 or "
        f"2026-05-04T09:30Z, not {text!r:.60}."
    )
