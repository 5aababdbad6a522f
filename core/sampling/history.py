"""What clients bring back from their last turn: its RetryInfo, and how often they contributed."""

import dataclasses

import numpy as np
import pyarrow as pa

from fedbeam.core.fleet.race import Fate
from fedbeam.core.rounds.computation import Tensors

_FATES = [fate.name.lower() for fate in Fate]


def token(round: int, fate: int) -> str:
    """RetryInfo's token, such as `7:late`: the round, and how the turn ended."""
    return f"{round}:{_FATES[fate]}"


def tokens(round: int, fates: np.ndarray) -> pa.Array:
    """The tokens of one round. Built from buffers, as `pa.array` costs more than the draw."""
    texts = [token(round, fate).encode() for fate in range(len(_FATES))]
    offsets = np.cumsum([0, *map(len, texts)], dtype=np.int32)
    words = pa.StringArray.from_buffers(len(texts), *map(pa.py_buffer, (offsets, b"".join(texts))))
    return words.take(pa.Array.from_buffers(pa.int8(), len(fates), [None, pa.py_buffer(fates)]))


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
        return cls(*(state[name] for name in cls.__dataclass_fields__))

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
