"""What clients bring back from their last turn: its RetryInfo, and how often they contributed."""

import dataclasses

import numpy as np

from fedbeam.core.fleet.race import Fate
from fedbeam.core.rounds.computation import Tensors


def token(round: int, fate: int) -> str:
    """RetryInfo's token, such as `7:late`: the round, and how the turn ended."""
    return f"{round}:{Fate(fate).name.lower()}"


@dataclasses.dataclass(frozen=True)
class History:
    """A row for each client that there is something to remember of, in ascending order."""

    clients: np.ndarray
    last_round: np.ndarray
    last_fate: np.ndarray
    participations: np.ndarray
    retry_at: np.ndarray
    """The time on the virtual clock at which its delay is over."""

    @classmethod
    def empty(cls) -> "History":
        dtypes = (np.int64, np.int32, np.int8, np.int32, np.float64)
        return cls(*(np.zeros(0, dtype) for dtype in dtypes))

    @classmethod
    def from_state(cls, state: Tensors) -> "History":
        return cls(*(state[field.name] for field in dataclasses.fields(cls)))

    def to_state(self) -> Tensors:
        return dict(vars(self))

    def find(self, clients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The positions in `clients` of those who have a row, and their rows."""
        if not len(self.clients):
            return self.clients, self.clients
        rows = np.searchsorted(self.clients, clients)
        known = np.flatnonzero(self.clients.take(rows, mode="clip") == clients)
        return known, rows[known]

    def updated(self, turns: "History", keep: np.ndarray) -> "History":
        """The rows to `keep`, with `turns` put in. A client's participations add up."""
        known, rows = self.find(turns.clients)
        participations = turns.participations.copy()
        participations[known] += self.participations[rows]
        turns = dataclasses.replace(turns, participations=participations)
        keep = keep.copy()
        keep[rows] = False
        kept = np.flatnonzero(keep)
        # A stable sort merges two ascending runs in one pass.
        order = np.argsort(np.concatenate([self.clients[kept], turns.clients]), kind="stable")
        sources = np.concatenate([kept, len(keep) + np.arange(len(turns.clients))])[order]
        pairs = zip(vars(self).values(), vars(turns).values(), strict=True)
        return History(*(np.concatenate(pair, dtype=pair[0].dtype)[sources] for pair in pairs))
