"""Who may be selected at one moment."""

import dataclasses

import numpy as np

from fedbeam.core.sampling.fleet.availability import DailyWindows
from fedbeam.core.sampling.fleet.race import Fate
from fedbeam.core.sampling.history import History, Turns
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
    windows: DailyWindows | None
    history: History

    @property
    def is_open(self) -> bool:
        """Nobody is held back."""
        return not self.windows and not self.history.size

    def admits(self, clients: np.ndarray) -> np.ndarray:
        """Whether each is inside its daily window, past its delay and within its limits."""
        admitted = np.ones(len(clients), bool)
        for known, turns in self.history.find(clients):
            admitted[known] = self._free(turns)
        if self.windows:
            admitted &= self.windows.are_open(clients, self.time)
        return admitted

    def admitted(self) -> np.ndarray:
        """Everyone who may be selected. This looks at the whole population."""
        if self.is_open:
            return self.clients
        free = np.ones(self.clients[-1] + 1, bool)
        for turns in self.history:
            free[turns.clients] = self._free(turns)
        admitted = free.take(self.clients)
        if self.windows:
            admitted &= self.windows.are_open(self.clients, self.time)
        return self.clients.compress(admitted)

    def guess_share(self) -> float:
        """Roughly what share of the clients may be selected."""
        remembered = self.history.size / len(self.clients)
        return max(1 - remembered, 0.25) * (self.windows.open_share if self.windows else 1.0)

    def resting(self, turns: Turns) -> np.ndarray:
        """Which turns hold their client back for now, but not for good."""
        return (turns.retry_at > self.time) | self._sitting_out(turns)

    def once_gathered(self, needed: int) -> "Pool":
        """The pool when the clock has run on until `needed` clients may be selected.

        Where limits leave fewer than that, it waits for those that are left.
        """
        ready = np.full(len(self.clients), self.time)
        for known, turns in self.history.find(self.clients):
            barred = self._sitting_out(turns) | self._spent(turns)
            ready[known] = np.where(barred, np.inf, np.maximum(turns.retry_at, self.time))
        needed = min(needed, int(np.isfinite(ready).sum()))
        if not needed:
            return self
        time = float(np.partition(ready, needed - 1)[needed - 1])
        if self.windows:
            time = self.windows.first_gathering(self.clients, ready, needed, time)
        return dataclasses.replace(self, time=time)

    def _free(self, turns: Turns) -> np.ndarray:
        return ~(self.resting(turns) | self._spent(turns))

    def _sitting_out(self, turns: Turns) -> np.ndarray:
        recent = turns.last_round >= self.round - self.fleet.min_separation
        return recent & (turns.last_fate == Fate.REPORTED.value)

    def _spent(self, turns: Turns) -> np.ndarray:
        return turns.participations >= (self.fleet.max_participations or NO_LIMIT)
