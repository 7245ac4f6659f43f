"""Making Evo's own code raise, as a bug or a shortage of memory would."""

import pkgutil

FAULT_SITES = [
    "evo.scheduling.placement.take",
    "evo.scheduling.health.record_failure",
    "evo.scheduling.recovery.fail",
    "evo.scheduling.recovery.check_deadlines",
    "evo.scheduling.state.SchedulerState.answered",
    "evo.scheduling.state.SchedulerState.end",
    "evo.scheduling.state.SchedulerState.retry",
    "evo.scheduling.state.SchedulerState._start",
    "evo.scheduling.thread_pool.ThreadPool.spawn",
    "evo.scheduling.stats_collector.StatsCollector.call_ended",
    "evo.engine.executor.Executor._make_result",
]
BATCH_FAULT_SITES = [
    "evo.scheduling.batching._gains_by_riding",
    "evo.scheduling.batching.create_batch",
    "evo.scheduling.recovery._retry_alone",
    "evo.backends.batching.stacking.unstack",
]


class InjectedError(Exception):
    pass


def raise_once(monkeypatch, site):
    """Make the next call of a function raise. The list that is returned then gets an item."""
    original, raised, armed = pkgutil.resolve_name(site), [], iter([True])

    def faulty(*arguments, **keywords):
        if next(armed, False):
            raised.append(site)
            raise InjectedError(site)
        return original(*arguments, **keywords)

    monkeypatch.setattr(site, faulty)
    return raised
