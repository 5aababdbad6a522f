"""Who may be selected at one moment."""

import dataclasses

import numpy as np

from fedbeam.core.fleet.availability import Windows
from fedbeam.core.fleet.race import Fate
from fedbeam.core.sampling.history import History
from fedbeam.protos.task_fleet_pb2 import Fleet

NO_LIMIT = np.iinfo(np.int32).max


@dataclasses.dataclass(frozen=True)
class Pool:
    """The training clients at the start of a round. A question costs what it asks about."""

    clients: np.ndarray
    """All of them, in ascending order, whether or not they may be selected."""
    round: int
    time: float
    fleet: Fleet
    windows: Windows | None
    history: History

    @property
    def is_open(self) -> bool:
        """Nobody is held back."""
        return not self.windows and not len(self.history.clients)

    def admits(self, clients: np.ndarray) -> np.ndarray:
        """Whether each is inside its daily window, past its delay and within its limits."""
        if self.windows:
            admitted = self.windows.are_open(clients, self.time)
        else:
            admitted = np.ones(len(clients), bool)
        known, rows = self.history.find(clients)
        admitted[known[self.resting(rows) | self._spent(rows)]] = False
        return admitted

    def admitted(self) -> np.ndarray:
        """Everyone who may be selected. This looks at the whole population."""
        if self.is_open:
            return self.clients
        everything = slice(None)
        free = np.ones(self.clients[-1] + 1, bool)
        free[self.history.clients] = ~(self.resting(everything) | self._spent(everything))
        admitted = free.take(self.clients)
        if self.windows:
            admitted &= self.windows.are_open(self.clients, self.time)
        return self.clients.compress(admitted)

    def guess_share(self) -> float:
        """Roughly what share of the clients may be selected."""
        remembered = len(self.history.clients) / len(self.clients)
        return max(1 - remembered, 0.25) * (self.windows.open_share if self.windows else 1.0)

    def resting(self, rows: np.ndarray | slice) -> np.ndarray:
        """Which rows of the history hold their client back for now, but not for good."""
        return (self.history.retry_at[rows] > self.time) | self._sitting_out(rows)

    def once_gathered(self, needed: int) -> "Pool":
        """The pool when the clock has run on until `needed` clients may be selected.

        Where limits leave fewer than that, it waits for those that are left.
        """
        ready = np.full(len(self.clients), self.time)
        known, rows = self.history.find(self.clients)
        barred = self._sitting_out(rows) | self._spent(rows)
        ready[known] = np.where(barred, np.inf, np.maximum(self.history.retry_at[rows], self.time))
        needed = min(needed, int(np.isfinite(ready).sum()))
        if not needed:
            return self
        time = float(np.partition(ready, needed - 1)[needed - 1])
        if self.windows:
            time = self.windows.first_gathering(self.clients, ready, needed, time)
        return dataclasses.replace(self, time=time)

    def _sitting_out(self, rows: np.ndarray | slice) -> np.ndarray:
        recent = self.history.last_round[rows] >= self.round - self.fleet.min_separation
        return recent & (self.history.last_fate[rows] == Fate.REPORTED.value)

    def _spent(self, rows: np.ndarray | slice) -> np.ndarray:
        return self.history.participations[rows] >= (self.fleet.max_participations or NO_LIMIT)
