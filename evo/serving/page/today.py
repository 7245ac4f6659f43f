"""Today's counts by hour, in the browser's time zone."""

import time
from collections import defaultdict
from datetime import tzinfo
from typing import Any

from evo.cameras.store.periods import period_around, start_of
from evo.cameras.store.query import Query
from evo.cameras.store.reader import StoreReader
from evo.cameras.store.schema import QUARTER_MS


def describe_today(store: StoreReader, timezone: tzinfo | None) -> dict[str, Any]:
    """Return each hour's start, which hour it is now, and each series' count in each hour."""
    now = int(time.time() * 1000) // QUARTER_MS
    day = period_around(now, "day", timezone)
    hours = [period_around(day.start, "hour", timezone)]
    while hours[-1].stop < day.stop:
        hours.append(period_around(hours[-1].stop, "hour", timezone))
    starts = [start_of(hour.start, timezone).isoformat() for hour in hours]
    query = Query(since=day.start * QUARTER_MS, until=day.stop * QUARTER_MS, timezone=timezone)
    series = defaultdict[tuple[str, str, str], list[int]](lambda: [0] * len(hours))
    for row in store.counts(query, "hour"):
        series[row.camera, row.name, row.kind][starts.index(row.start)] = row.count
    return {
        "hours": starts,
        "now": next(number for number, hour in enumerate(hours) if now in hour),
        "series": [
            {"camera": camera, "name": name, "kind": kind, "counts": counts}
            for (camera, name, kind), counts in series.items()
        ],
    }
