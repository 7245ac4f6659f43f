"""What becomes of frames when a device fails or hangs, an engine closes, or Ctrl-C strikes.

The scheduler's lock is held throughout.
"""

import math
from time import perf_counter

from evo.scheduling import health
from evo.scheduling.board import Board, cancellation
from evo.scheduling.state import Attempt, Client, Job, Lane


def check_deadlines(board: Board) -> float:
    """Act on every deadline that has passed, and return the next."""
    now, board.alarm = perf_counter(), -math.inf
    for client in board.clients:
        _time_out(board, client, now)
    due = (_check_lane(board, c, lane, now) for c in board.clients for lane in c.lanes)
    board.alarm = min(due, default=math.inf)
    board.advance()
    return board.alarm


def fail(board: Board, attempt: Attempt, reason: str, now: float) -> None:
    """The device is at fault: send the frame elsewhere."""
    job, lane, client = attempt.job, attempt.lane, attempt.job.client
    feed, job.failures[lane] = job.feed, reason
    if job.probe or client.refusing:
        board.end(job, health.no_device_left(job))
    else:
        client.urgent.append(job)
        board.turns[client] = None
    if not (job.probe and lane.set_aside):
        lane.errors += 1
    if not health.set_aside(client, lane, reason, feed, now):
        lane.measure(now - attempt.started, now, probe=True)  # frames must not wait for one
    board.wake_by(now)
    board.end_stranded(client)


def resume(board: Board, attempt: Attempt, now: float) -> None:
    """The call has finished preparing: move its deadlines on by the time that took."""
    if attempt.paused is None:  # Ctrl-C struck before the pause
        return
    seconds, attempt.paused = now - attempt.paused, None
    attempt.preparation += seconds
    attempt.deadline += seconds
    if attempt.abandoned:  # only now can it begin to stop
        attempt.abandoned = now
    board.wake_by(attempt.abandoned or attempt.deadline)


def _time_out(board: Board, client: Client, now: float) -> None:
    for attempt in client.attempts():
        if attempt.deadline <= now and attempt.paused is None and not attempt.abandoned:
            _abandon(board, attempt)
            fail(board, attempt, f"no answer within device_timeout={client.timeout:g}", now)


def _check_lane(board: Board, client: Client, lane: Lane, now: float) -> float:
    """Probe the lane if that is due, and return when it next needs a look."""
    if lane.probe_at <= now:
        health.queue_probe(client, lane, client.blank)
        board.turns[client] = None
    timed = (each for each in lane.device.running if each.paused is None)
    deadlines = [each.deadline for each in timed if not each.abandoned]
    return min(_check_blocked(board, client, lane, now), lane.probe_at, *deadlines)


def _check_blocked(board: Board, client: Client, lane: Lane, now: float) -> float:
    """Frames must not wait for ever behind a call that could not be stopped."""
    jobs = [job for job in (*client.urgent, *client.fresh) if not job.probe]
    if lane.set_aside or not jobs:
        return math.inf
    if (limit := health.give_up_at(lane, client.timeout)) > now:
        return limit
    reason = "stuck in an earlier call that cannot be stopped"
    if not health.set_aside(client, lane, reason, jobs[0].feed, now):
        for job in jobs:
            job.failures[lane] = reason
    board.end_stranded(client)
    return math.inf


def _abandon(board: Board, attempt: Attempt) -> None:
    attempt.abandoned = perf_counter()
    board.abandoned.add(attempt)
    attempt.call.stop()
    board.wake_by(attempt.abandoned)


def cancel(board: Board, client: Client, running: bool) -> None:
    client.refusing = True
    board.end_queued(client, lambda job: cancellation() if running or not job.lane else None)
    for attempt in client.attempts():
        if running and not attempt.abandoned:
            _abandon(board, attempt)
            board.end(attempt.job, cancellation())
    board.advance()


def withdraw(board: Board, job: Job, interrupt: BaseException) -> None:
    """The job's caller has gone, and will make no call that it was given."""
    for attempt in job.client.attempts():
        if attempt.job is job and attempt.borrowed:
            board.release(attempt, perf_counter())
        elif attempt.job is job:
            _abandon(board, attempt)
    board.end_queued(job.client, lambda each: interrupt if each is job else None)
    job.client.live.pop(job, None)
    repair(board)


def repair(board: Board) -> None:
    """Ctrl-C may strike a thread as it moves anyone's job. Queue again what it dropped."""
    for client in board.clients:
        placed = {*client.fresh, *client.urgent}
        for attempt in client.attempts():
            if not attempt.begun and not attempt.job.probe:  # perhaps never handed out
                _abandon(board, attempt)
                board.release(attempt, attempt.started)
            elif not attempt.abandoned:
                placed.add(attempt.job)
        client.urgent += [job for job in client.live if job not in placed]
        board.turns[client] = None
    board.advance()
