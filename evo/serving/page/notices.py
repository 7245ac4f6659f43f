"""What the page must say above all else: how a reload went, and where events are held up."""

from collections.abc import Iterator
from typing import NamedTuple

from evo._util.text import counted
from evo.cameras.event_hub import EventHub
from evo.serving.service import Reload


class Notice(NamedTuple):
    """`tone` is good, warn or bad. `at` is its Unix time, if it tells of one moment."""

    key: str
    tone: str
    title: str
    text: str = ""
    at: float | None = None


def find_notices(reload: Reload | None, hub: EventHub) -> Iterator[Notice]:
    if reload:
        yield _reload_notice(reload)
    recorder = hub.recorder
    if recorder and recorder.problem:
        waiting = f"Waiting in memory, and not yet counted: {counted(recorder.waiting, 'event')}."
        yield Notice("store", "bad", "Events are not being stored", f"{recorder.problem} {waiting}")
    if recorder and recorder.lost:
        title = f"Lost since the server started: {counted(recorder.lost, 'event')}"
        yield Notice("lost", "bad", title, "The queue of those that waited for the store was full.")
    for name, delivery in hub.deliveries.items():
        if problem := delivery.problem:
            text = (
                f"{problem[0].upper()}{problem[1:]} Waiting: {counted(delivery.backlog, 'event')}."
            )
            yield Notice(name, "bad", f"Events do not reach {name}", text)
        if refused := delivery.totals["refused"]:
            title = f"Refused by {name} since it was set up: {counted(refused, 'event')}"
            yield Notice(f"{name} refused", "warn", title, "They are still in the history.")


def _reload_notice(reload: Reload) -> Notice:
    tone, title = {
        "running": ("warn", "Reloading the config"),
        "succeeded": ("good", "The config was reloaded"),
        "failed": ("bad", "The reload failed, so the earlier config is still running"),
    }[reload.status]
    return Notice("reload", tone, title, reload.details, reload.at)
