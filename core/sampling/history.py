"""What the scheduler remembers of each client: its last selection, and how often it reported."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from fedbeam.core.contracts.computation import Tensors
from fedbeam.core.sampling.fleet.race import Fate

_FATES = [fate.name.lower() for fate in Fate]
_MIN_ROWS_TO_SPLIT = 10_000
"""A history with fewer rows is cheaper to copy each round than to keep in two tables."""


def token(round: int, fate: int) -> str:
    """Returns RetryInfo's token, such as `7:late`: the round, and how it ended for the client."""
    return f"{round}:{_FATES[fate]}"


def tokens(round: int, fates: np.ndarray) -> np.ndarray:
    return np.array([token(round, fate) for fate in range(len(_FATES))], object)[fates]


class ClientHistory(NamedTuple):
    """A table with a row for each of some clients, in ascending order, about its last selection."""

    clients: np.ndarray
    last_round: np.ndarray
    last_fate: np.ndarray
    participations: np.ndarray
    """How many rounds have used the client's report, this one included."""
    retry_at: np.ndarray
    """The time on the virtual clock at which its delay is over."""

    def take(self, rows: np.ndarray) -> "ClientHistory":
        return ClientHistory(*(column.take(rows) for column in self))

    def find(self, clients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The positions in `clients` of those who have a row, and their rows."""
        rows = self.clients.searchsorted(clients)
        known = np.flatnonzero(self.clients.take(rows, mode="clip") == clients)
        return known, rows[known]

    def followed_by(self, later: "ClientHistory") -> "ClientHistory":
        """Both tables. A client that is in both keeps its later row."""
        if not len(self.clients):
            return later
        both = ClientHistory(*map(np.concatenate, zip(self, later, strict=True)))
        order = both.clients.argsort(kind="stable")  # Merges the two ascending runs in one pass.
        clients = both.clients.take(order)
        return both.take(order.compress(np.append(clients[1:] != clients[:-1], True)))


EMPTY_HISTORY = ClientHistory(*(np.zeros(0, dtype) for dtype in ("i8", "i4", "i1", "i4", "f8")))


class History(NamedTuple):
    """The rows that may still affect selection. A client's recent row overrules its settled one.

    State is never written to, so a table is copied to change it. With two tables, most rounds copy
    only the short, recent one.
    """

    settled: ClientHistory = EMPTY_HISTORY
    recent: ClientHistory = EMPTY_HISTORY

    @classmethod
    def from_state(cls, state: Tensors) -> "History":
        settled, recent = (ClientHistory(*(state[key] for key in keys)) for keys in _STATE_KEYS)
        return cls(settled, recent)

    def to_state(self) -> Tensors:
        return {
            key: column
            for keys, table in zip(_STATE_KEYS, self, strict=True)
            for key, column in zip(keys, table, strict=True)
        }

    @property
    def size(self) -> int:
        return len(self.settled.clients) + len(self.recent.clients)

    def find(self, clients: np.ndarray) -> Iterator[tuple[np.ndarray, ClientHistory]]:
        """Yields, for each table, the positions in `clients` that have a row, and those rows.

        The recent table comes last, so that assigning in this order lets it overrule.
        """
        for table in self:
            if len(table.clients):
                known, rows = table.find(clients)
                yield known, table.take(rows)

    def column(
        self, name: Literal["last_round", "last_fate", "participations"], clients: np.ndarray
    ) -> np.ndarray:
        """A whole-number column of `ClientHistory`, which is 0 for a client with no row."""
        values = np.zeros(len(clients), np.int64)
        for known, entries in self.find(clients):
            values[known] = getattr(entries, name)
        return values

    def updated(
        self, entries: ClientHistory, keep: Callable[[ClientHistory], np.ndarray] | None
    ) -> "History":
        """Adds a round's rows. Those for which `keep` is false are forgotten, now or later."""
        if not len(entries.clients):
            return self
        recent, settled = self.recent.followed_by(entries), len(self.settled.clients)
        # Merge once the copies of the recent table have cost as much as one copy of all rows.
        if settled > _MIN_ROWS_TO_SPLIT and len(recent.clients) ** 2 <= 2 * settled * len(
            entries.clients
        ):
            return History(self.settled, recent)
        merged = self.settled.followed_by(recent)
        return History(merged.take(np.flatnonzero(keep(merged))) if keep else merged)


_STATE_KEYS = [
    [f"{table}/{column}" for column in ClientHistory._fields] for table in History._fields
]
