"""Shows a run's progress: a bar on a terminal or in a notebook, and log lines elsewhere."""

import logging
import math
import sys
import time

from tqdm.auto import tqdm

from fedbeam.core.contracts.round_state import RoundReport
from fedbeam.core.processes.caller import CallerObject
from fedbeam.core.results.record import Record
from fedbeam.core.results.summary import is_headline
from fedbeam.core.rounds import driver
from fedbeam.core.rounds.job import Job

_log = logging.getLogger(__name__)
_LOG_SECONDS = 10


class ProgressReporter:
    """Follows a job, and tells a display that is in the caller's process, where the user looks."""

    def __init__(self, job: Job, done: int) -> None:
        self._job = job
        self._display = CallerObject(ProgressDisplay, done, job.last_round)
        driver.listeners[job.launch] = self.note

    def note(self, report: RoundReport) -> None:
        """For a round that has ended in this process."""
        metrics = {
            name: value
            for name, value in report.row.items()
            if is_headline(name) and value is not None and not math.isnan(value)
        }
        self._display.notify(ProgressDisplay.show, report.row["round"], metrics)

    def poll(self) -> None:
        """For rounds that run in other processes: shows the last one that was committed."""
        self._display.notify(ProgressDisplay.show, Record(self._job.folder).fields["round"], {})

    def close(self) -> None:
        del driver.listeners[self._job.launch]
        self._display.notify(ProgressDisplay.close)


class ProgressDisplay:
    def __init__(self, done: int, total: int) -> None:
        self._first, self._done, self._total = done, done, total
        self._began = time.monotonic()
        self._logged = -math.inf
        self._metrics: dict[str, float] = {}
        self._bar = None
        if sys.stderr.isatty() or "ipykernel" in sys.modules:
            self._bar = tqdm(total=total, initial=done, unit="round", leave=False)

    def show(self, round: int, metrics: dict[str, float]) -> None:
        """A metric keeps its last value through the rounds that lack it."""
        self._metrics |= metrics
        new_rounds, now = round - self._done, time.monotonic()
        if new_rounds <= 0:
            return
        self._done = round
        values = [f"{name} {value:.4g}" for name, value in self._metrics.items()]
        # The first round includes compilation, so it says nothing of the time that is left.
        is_first = round == self._first + 1
        if self._bar is not None:
            self._bar.set_postfix_str(", ".join(values), refresh=False)
            if is_first:
                self._bar.unpause()
            self._bar.update(new_rounds)
        elif now - self._logged >= _LOG_SECONDS:
            left = (now - self._began) / (round - self._first) * (self._total - round)
            estimate = [] if is_first else [f"{tqdm.format_interval(left)} left"]
            _log.info("%s", ", ".join([f"Round {round} of {self._total}", *values, *estimate]))
            self._logged = now

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
