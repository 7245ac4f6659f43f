"""The metrics of the event store and its outlets, which are read as they are scraped."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from evo.cameras.event_hub import EventHub


class EventCollector(Collector):
    """Gives nothing while the server has no store to write."""

    def __init__(self, hub: EventHub) -> None:
        self._hub = hub

    def collect(self) -> Iterator[Metric]:
        recorder = self._hub.recorder
        if recorder is None:
            return
        yield GaugeMetricFamily(
            "evo_store_up", "0 while the event store cannot be written.", not recorder.problem
        )
        yield GaugeMetricFamily(
            "evo_store_waiting_events", "Events that wait to be stored.", recorder.waiting
        )
        yield CounterMetricFamily(
            "evo_store_lost_events", "Events that found the store's queue full.", recorder.lost
        )
        up = GaugeMetricFamily(
            "evo_outlet_up", "0 while events do not get through.", labels=["outlet"]
        )
        backlog = GaugeMetricFamily(
            "evo_outlet_backlog_events", "Stored events not yet dealt with.", labels=["outlet"]
        )
        tries = CounterMetricFamily(
            "evo_outlet_deliveries", "Tries to deliver, by outcome.", labels=["outlet", "status"]
        )
        for name, delivery in self._hub.deliveries.items():
            up.add_metric([name], not delivery.problem)
            backlog.add_metric([name], delivery.backlog)
            for status in "delivered", "refused", "failed":
                tries.add_metric([name, status], delivery.totals[status])
        yield from (up, backlog, tries)
