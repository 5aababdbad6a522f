"""Draws a round's cohort, races it on the fleet's clock, and hands out RetryInfo."""

import dataclasses
import functools

import numpy as np

from fedbeam.core import randomness
from fedbeam.core.contracts.computation import Tensors, Workload
from fedbeam.core.contracts.outcomes import NO_STATUS, Outcomes
from fedbeam.core.contracts.population import Population
from fedbeam.core.sampling.fleet.devices import Devices
from fedbeam.core.sampling.fleet.race import Fate, race
from fedbeam.core.sampling.history import History, Turns, tokens
from fedbeam.core.sampling.pool import Pool
from fedbeam.core.sampling.samplers import Sampler
from fedbeam.protos.fl_runner_pb2 import FLRunnerResult
from fedbeam.protos.task_pb2 import Task

NOT_ELIGIBLE = FLRunnerResult.NOT_ELIGIBLE
ABSENCES = {
    Fate.DROPPED: (NO_STATUS, "the device dropped out"),
    Fate.LATE: (NO_STATUS, "missed the round's deadline"),
    Fate.SURPLUS: (NO_STATUS, "the round reached its report goal first"),
    Fate.INELIGIBLE: (NOT_ELIGIBLE, "has fewer examples than fleet.min_examples"),
    Fate.UNAVAILABLE: (
        NOT_ELIGIBLE,
        "outside its daily window, retry delay or participation limit",
    ),
}
STATUSES = np.array([ABSENCES.get(fate, (0, None))[0] for fate in Fate], np.int8)
MESSAGES = np.array([ABSENCES.get(fate, (0, None))[1] for fate in Fate], object)


@dataclasses.dataclass(frozen=True)
class Cohort:
    round: int
    participants: np.ndarray
    """The clients who will run and report in time, in ascending order."""
    absent: Outcomes
    """Those who were selected but are not eligible, drop out or arrive late."""
    selected: np.ndarray
    """Both of the above, in ascending order. `fates` and `seconds` have an element for each."""
    fates: np.ndarray
    seconds: np.ndarray | None
    """None where the task has no fleet."""
    end: float
    """On the simulated clock."""


@dataclasses.dataclass(frozen=True)
class Closing:
    state: Tensors
    abandoned: bool
    """The uploads are thrown away: the server concludes as if nobody had reported."""
    round_columns: dict[str, float]
    client_columns: dict[str, np.ndarray]
    """In the order of the outcomes. Always has `retry_token` and `retry_delay_seconds`."""


@dataclasses.dataclass(frozen=True)
class Scheduler:
    """Pure: the same state gives the same cohort, and no argument is written to.

    Its state is the clock, and the history of those clients who need one.
    """

    task: Task
    population: Population
    clients: np.ndarray
    workload: Workload
    sampler: Sampler
    devices: Devices | None
    """None where the task has no fleet."""
    private: bool
    """A client that arrives counts as a report even if its training fails, so that what is in
    its examples cannot steer the schedule."""

    def initial_state(self) -> Tensors:
        return {"clock": np.zeros((), np.float64), **History().to_state()}

    def select(self, state: Tensors, round: int) -> Cohort:
        fleet, seed = self.task.fleet, self.task.seed
        pool = self._pool(state, round, float(state["clock"]) + fleet.pause_seconds * (round > 1))
        rng = randomness.stream(seed, "sample", round)
        selected = self.sampler(pool, rng)
        needed = fleet.report_goal or fleet.min_reports or 1
        if len(selected) < needed and not pool.is_open:
            later = pool.once_gathered(needed)
            if later.time > pool.time:
                pool, selected = later, self.sampler(later, rng)

        fates = np.zeros(len(selected), np.int8)
        seconds, end = None, float(pool.time)
        if self.devices:
            if fleet.min_examples:
                fates[self.population.counts[selected] < fleet.min_examples] = Fate.INELIGIBLE
            if self.task.training.cohorts:  # Every other sampler asks the pool first.
                fates[~pool.admits(selected)] = Fate.UNAVAILABLE
            started = np.flatnonzero(fates == 0)
            racers = selected[started]
            result = race(fleet, self.devices, racers, self.population.keys[racers], seed, round)
            fates[started] = result.fates
            seconds = np.zeros(len(selected))
            seconds[started] = result.seconds
            end += float(result.duration)

        away = np.flatnonzero(fates)
        absent = Outcomes.success(selected[away])
        absent.succeeded[:] = False
        absent.status, absent.messages = STATUSES[fates[away]], MESSAGES[fates[away]]
        return Cohort(round, selected[fates == 0], absent, selected, fates, seconds, end)

    def close(self, state: Tensors, cohort: Cohort, outcomes: Outcomes) -> Closing:
        """`outcomes` has a row for everyone in the cohort, the absent too, in any order."""
        selected, fates, end = cohort.selected, cohort.fates.copy(), cohort.end
        places = np.searchsorted(selected, outcomes.clients)
        downloads = np.count_nonzero(fates < Fate.INELIGIBLE.value)
        if not self.private:
            failed = np.flatnonzero(~outcomes.succeeded & (fates[places] == 0))
            ineligible = outcomes.status[failed] == NOT_ELIGIBLE
            fates[places[failed]] = np.where(ineligible, Fate.INELIGIBLE.value, Fate.FAILED.value)
        abandoned = bool(np.count_nonzero(fates == 0) < self.task.fleet.min_reports)
        if abandoned:
            fates[fates == 0] = Fate.ABANDONED

        round_columns: dict[str, float] = {
            "download_bytes": int(downloads) * self.workload.download_bytes,
            "upload_bytes": int(np.count_nonzero(outcomes.succeeded)) * self.workload.upload_bytes,
        }
        client_columns = {
            "retry_token": tokens(cohort.round, fates[places]),
            "retry_delay_seconds": self._delays[fates[places]],
        }
        if cohort.seconds is not None:
            round_columns |= {"simulated_seconds": end, "abandoned": int(abandoned)}
            client_columns["simulated_seconds"] = cohort.seconds[places]
        history = self._remember(self._pool(state, cohort.round + 1, end), selected, fates)
        state = {"clock": np.array(end), **history.to_state()}
        return Closing(state, abandoned, round_columns, client_columns)

    @functools.cached_property
    def _delays(self) -> np.ndarray:
        """The retry delay in seconds, by fate."""
        retry = self.task.fleet.retry
        delays = np.full(len(Fate), retry.after_failure_seconds)
        delays[Fate.REPORTED] = retry.after_success_seconds
        delays[Fate.INELIGIBLE] = retry.after_ineligible_seconds
        delays[Fate.UNAVAILABLE] = 0  # It never checked in, so its last RetryInfo still holds.
        return delays

    def _pool(self, state: Tensors, round: int, time: float) -> Pool:
        windows = self.devices.windows if self.devices else None
        return Pool(self.clients, round, time, self.task.fleet, windows, History.from_state(state))

    def _remember(self, after: Pool, selected: np.ndarray, fates: np.ndarray) -> History:
        """Adds the round's turns to the history, and forgets what can no longer matter."""
        fleet, history = self.task.fleet, after.history
        for_good = bool(self.task.training.sampler or fleet.max_participations)
        if not (for_good or fleet.min_separation or self._delays.any()):
            return history
        present = np.flatnonzero(fates != Fate.UNAVAILABLE.value)
        clients, fates = selected[present], fates[present]
        participations = (fates == 0).astype(np.int32)
        if for_good:
            participations += history.column("participations", clients)
        rounds = np.full(len(clients), after.round - 1, np.int32)
        turns = Turns(clients, rounds, fates, participations, after.time + self._delays[fates])
        return history.updated(turns, None if for_good else after.resting)
