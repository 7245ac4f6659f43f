"""The hours and days of a time zone, as runs of quarters of an hour since 1970."""

from datetime import UTC, datetime, tzinfo
from itertools import count

from evo.cameras.store.schema import QUARTER_MS

PERIODS = "hour", "day"


def period_around(quarter: int, by: str, timezone: tzinfo | None) -> range:
    """Return the quarters of the hour or day that this one is in.

    Where clocks change, a day may have 23 or 25 hours, and an hour that comes twice is two periods.
    """

    def period_of(quarter: int) -> object:
        local = start_of(quarter, timezone)
        return local.date() if by == "day" else (local.hour, local.utcoffset())

    period = period_of(quarter)
    before = next(each for each in count(quarter - 1, -1) if period_of(each) != period)
    after = next(each for each in count(quarter + 1) if period_of(each) != period)
    return range(before + 1, after)


def start_of(quarter: int, timezone: tzinfo | None) -> datetime:
    """Return the local time at which a quarter begins."""
    return datetime.fromtimestamp(quarter * QUARTER_MS // 1000, UTC).astimezone(timezone)
