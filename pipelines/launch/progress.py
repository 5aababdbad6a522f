"""Shows a run's progress: a bar on a terminal or in a notebook, and log lines elsewhere."""

import logging
import math
import sys
import time

from tqdm.auto import tqdm

from fedbeam.core.contracts.round_state import RoundReport
from fedbeam.core.results.summary import is_headline

_log = logging.getLogger(__name__)
_LOG_SECONDS = 10


class ProgressDisplay:
    def __init__(self, done: int, total: int) -> None:
        self._first, self._done, self._total = done, done, total
        self._began = time.monotonic()
        self._logged = -math.inf
        self._metrics: dict[str, str] = {}
        self._bar = None
        if sys.stderr.isatty() or "ipykernel" in sys.modules:
            self._bar = tqdm(total=total, initial=done, unit="round", leave=False)

    def note(self, report: RoundReport) -> None:
        for name in filter(is_headline, report.row):
            if report.row[name] is not None and not math.isnan(report.row[name]):
                self._metrics[name] = f"{report.row[name]:.4g}"
        self.reach(report.row["round"])

    def reach(self, round: int) -> None:
        step, now = round - self._done, time.monotonic()
        if step <= 0:
            return
        self._done = round
        metrics = "".join(f", {name} {value}" for name, value in self._metrics.items())
        if self._bar is not None:
            self._bar.set_postfix_str(metrics.removeprefix(", "), refresh=False)
            if round == self._first + 1:  # Compilation says nothing of the time that is left.
                self._bar.unpause()
            self._bar.update(step)
        elif now - self._logged >= _LOG_SECONDS:
            left = (now - self._began) / (round - self._first) * (self._total - round)
            # The first round includes compilation, so it says nothing of the others.
            estimate = f", {tqdm.format_interval(left)} left" if round > self._first + 1 else ""
            _log.info("Round %d of %d%s%s", round, self._total, metrics, estimate)
            self._logged = now

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
