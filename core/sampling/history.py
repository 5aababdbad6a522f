"""What clients bring back from their last turn: its RetryInfo, and how often they contributed."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fedbeam.core.contracts.computation import Tensors
from fedbeam.core.sampling.fleet.race import Fate

_FATES = [fate.name.lower() for fate in Fate]
_SHORT = 10_000
"""Rows. A shorter table is cheaper to copy than to split."""


def token(round: int, fate: int) -> str:
    """RetryInfo's token, such as `7:late`: the round, and how the turn ended."""
    return f"{round}:{_FATES[fate]}"


def tokens(round: int, fates: np.ndarray) -> np.ndarray:
    return np.array([token(round, fate) for fate in range(len(_FATES))], object)[fates]


class Turns(NamedTuple):
    """The last turn of some clients, in ascending order."""

    clients: np.ndarray
    last_round: np.ndarray
    last_fate: np.ndarray
    participations: np.ndarray
    """How many rounds have used the client's report, this one included."""
    retry_at: np.ndarray
    """The time on the virtual clock at which its delay is over."""

    def take(self, rows: np.ndarray) -> "Turns":
        return Turns(*(column.take(rows) for column in self))

    def find(self, clients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The positions in `clients` of those who have a row, and their rows."""
        rows = self.clients.searchsorted(clients)
        known = np.flatnonzero(self.clients.take(rows, mode="clip") == clients)
        return known, rows[known]

    def followed_by(self, later: "Turns") -> "Turns":
        """Both tables. A client that is in both keeps its later row."""
        if not len(self.clients):
            return later
        both = Turns(*map(np.concatenate, zip(self, later, strict=True)))
        order = both.clients.argsort(kind="stable")  # Merges the two ascending runs in one pass.
        clients = both.clients.take(order)
        return both.take(order.compress(np.append(clients[1:] != clients[:-1], True)))


NO_TURNS = Turns(*(np.zeros(0, dtype) for dtype in ("i8", "i4", "i1", "i4", "f8")))


class History(NamedTuple):
    """The turns that may still matter. A client's recent row overrules its settled one.

    State is never written to, so a table is copied to change it. With two of them, a round copies
    only the short one.
    """

    settled: Turns = NO_TURNS
    recent: Turns = NO_TURNS

    @classmethod
    def from_state(cls, state: Tensors) -> "History":
        return cls(*(Turns(*map(state.__getitem__, names)) for names in _NAMES))

    def to_state(self) -> Tensors:
        return dict(zip(_NAMES[0] + _NAMES[1], self.settled + self.recent, strict=True))

    @property
    def size(self) -> int:
        return len(self.settled.clients) + len(self.recent.clients)

    def find(self, clients: np.ndarray) -> Iterator[tuple[np.ndarray, Turns]]:
        """Positions in `clients`, with their turns. Later ones overrule earlier ones."""
        for table in self:
            if len(table.clients):
                known, rows = table.find(clients)
                yield known, table.take(rows)

    def column(self, name: str, clients: np.ndarray) -> np.ndarray:
        """A whole-number column of `Turns`, which is 0 for a client with no row."""
        values = np.zeros(len(clients), np.int64)
        for known, turns in self.find(clients):
            values[known] = getattr(turns, name)
        return values

    def updated(self, turns: Turns, matters: Callable[[Turns], np.ndarray] | None) -> "History":
        """Adds a round's turns. Rows for which `matters` is false are forgotten, now or later."""
        if not len(turns.clients):
            return self
        recent, settled = self.recent.followed_by(turns), len(self.settled.clients)
        # At this length, the copies of the recent rows have cost as much as one of all the rows.
        if settled > _SHORT and len(recent.clients) ** 2 <= 2 * settled * len(turns.clients):
            return History(self.settled, recent)
        merged = self.settled.followed_by(recent)
        return History(merged.take(np.flatnonzero(matters(merged))) if matters else merged)


_NAMES = [[f"{table}/{column}" for column in Turns._fields] for table in History._fields]
