"""Takes a run forward from its last commit, one exchange at a time, committing as it goes.

Both placements are `start`, then `advance` with each exchange's merged result. They differ only
in where the blocks run.
"""

import dataclasses
import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from fedbeam.core import files
from fedbeam.core.contracts.computation import BlockResult
from fedbeam.core.contracts.round_state import RoundReport, RoundState
from fedbeam.core.results import journal, round_checkpoints
from fedbeam.core.results.record import PENDING, Record
from fedbeam.core.rounds import merging
from fedbeam.core.rounds.job import Job
from fedbeam.core.rounds.simulation import Diverged, Exchange
from fedbeam.core.task.options import budgets
from fedbeam.core.training import client_state

_HELD_ROWS = 500_000
"""A commit is due once this many client rows wait in memory."""
_ROWS_PER_REPORT = 100
"""A round's own row takes about the memory of this many client rows."""
_REMOTE_POLL_SECONDS = 5

Counter = Callable[[dict[str, int]], object]
"""Is given `Outcomes.totals` of the clients that have trained, for the runner's own metrics."""

listeners: dict[str, Callable[[RoundReport], None]] = {}
"""By launch: told of each round that ends in this process."""


@dataclasses.dataclass(frozen=True)
class DriverState:
    """A run between two exchanges. Times are wall-clock, since it moves between machines."""

    exchange: Exchange | None
    """None once there is nothing more to do in this job."""
    until: int = 0
    reports: tuple[RoundReport, ...] = ()
    """Those not yet committed."""
    held_rows: int = 0
    round_began: float = 0.0
    committed_at: float = 0.0
    polled_at: float = 0.0


def committed_state(job: Job) -> RoundState:
    round = Record.of_launch(job.folder, job.launch).fields["round"]
    if round == 0:
        return job.simulation().initial_state()
    return round_checkpoints.read_checkpoint(
        files.join(job.folder, round_checkpoints.name_of(round)), round
    )


def stop_marker(job: Job) -> str:
    """A file at this path asks the workers to commit and stop after the current round."""
    return files.join(job.folder, PENDING, f"stop-{job.launch}")


def start(job: Job, until: int) -> DriverState:
    """The first exchange on the way from the last commit to round `until`."""
    simulation, state = job.simulation(), committed_state(job)
    if simulation.is_over(state) or state.round >= until:
        return DriverState(None)
    now = time.time()
    return DriverState(simulation.begin(state), until, round_began=now, committed_at=now)


def advance(job: Job, current: DriverState, result: BlockResult) -> DriverState:
    """Settles an exchange with its merged result, commits if that is due, and begins the next."""
    if current.exchange is None:
        return current
    simulation, execution = job.simulation(), job.task.settings.execution
    outcome = simulation.settle(current.exchange, result)
    if isinstance(outcome, Exchange):
        return dataclasses.replace(current, exchange=outcome)
    if isinstance(outcome, Diverged):
        _commit(job, current.exchange.state, current.reports, keep=True)
        Record.of_launch(job.folder, job.launch).save(status="failed", message=outcome.reason)
        return DriverState(None)

    state, now = outcome.state, time.time()
    row = {"round": state.round, "seconds": now - current.round_began} | outcome.report.row
    report = dataclasses.replace(outcome.report, row=row)
    if listener := listeners.get(job.launch):
        listener(report)
    reports, committed_at = (*current.reports, report), current.committed_at
    held_rows = (
        current.held_rows + _ROWS_PER_REPORT + len(report.clients) + len(report.evaluation or ())
    )
    polls = not files.is_remote(job.folder) or now - current.polled_at >= _REMOTE_POLL_SECONDS
    over = simulation.is_over(state)
    ends = over or state.round >= current.until or (polls and bool(files.stat(stop_marker(job))))
    keep = over or state.round % execution.checkpoint_every == 0
    overdue = now - committed_at >= execution.checkpoint_seconds or held_rows >= _HELD_ROWS
    if ends or keep or overdue:
        _commit(job, state, reports, keep)
        reports, held_rows, committed_at = (), 0, time.time()
    if ends:
        return DriverState(None)
    polled_at = now if polls else current.polled_at
    return DriverState(
        simulation.begin(state), current.until, reports, held_rows, now, committed_at, polled_at
    )


def _commit(job: Job, state: RoundState, reports: tuple[RoundReport, ...], keep: bool) -> None:
    journal.commit(job.folder, job.launch, job.clients().population.ids, state, reports, keep)


def drop_stale_files(job: Job, state: RoundState) -> None:
    """Call only once `state` is committed and no earlier round can be retried."""
    for path in client_state.unreferenced(state.server, job.folder):
        files.delete(path)


def run_here(job: Job, until: int, count: Counter) -> None:
    """Runs up to round `until` in this process, with blocks on threads."""
    simulation, threads = job.simulation(), budgets.threads(job.task.settings.options)
    pool = ThreadPoolExecutor(threads, thread_name_prefix="block")
    try:
        current = start(job, until)
        while exchange := current.exchange:
            if not current.reports and not exchange.evaluates:
                drop_stale_files(job, exchange.state)
            phase = simulation.phase(exchange.evaluates)
            run = functools.partial(phase.run, exchange.download)
            results = merging.run_in_order(run, exchange.blocks, pool, ahead=2 * threads)
            result = merging.merge_blocks(phase, results, len(exchange.blocks))
            if not exchange.evaluates:
                count(result.outcomes.totals())
            current = advance(job, current, result)
    finally:
        pool.shutdown(cancel_futures=True)
