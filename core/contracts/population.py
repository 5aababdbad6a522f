"""What a round asks of a store. Clients are addressed by their position in the population."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import pyarrow as pa

RECORD = "_record"
"""Ask for this column to get each example as a serialized record, as a plan reads it: the
original bytes where the input had them, and otherwise the row as a tf.train.Example."""


@dataclasses.dataclass(frozen=True)
class ClientRows:
    """The examples of several clients, one client after another, each in the files' order."""

    table: pa.Table
    offsets: np.ndarray
    """Client i of those asked for has rows `offsets[i]` to `offsets[i + 1]`."""
    unreadable: dict[int, str]
    """Why the store could not give client i's examples. Such a client has no rows here."""
    unparsable: dict[int, str]
    """The first record of client i that does not parse. Its row is null but for RECORD.
    Records are parsed only if a column other than RECORD is asked for."""


class Population(Protocol):
    """One collection of examples, over all clients. Safe to use from several threads."""

    @property
    def ids(self) -> pa.Array:
        """Each client's id, as text, sorted by length and then by bytes: "9" precedes "10"."""

    @property
    def keys(self) -> np.ndarray:
        """A uint64 hash of each id, for `randomness.client_bits`."""

    @property
    def counts(self) -> np.ndarray:
        """Each client's number of examples, as int64; may be 0."""

    @property
    def sizes(self) -> np.ndarray:
        """Each client's `example_size_bytes` for one pass over its examples, as int64."""

    @property
    def schema(self) -> pa.Schema:
        """The examples' columns, without RECORD."""

    @property
    def copied(self) -> bool:
        """Whether every client has the same rows, as under the shard policy OFF."""

    def read(self, clients: np.ndarray, columns: Sequence[str]) -> ClientRows:
        """Reads those clients, in that order, and little else."""

    def select(self, selector: bytes) -> "Population":
        """The collection that serves a plan's serialized ExampleSelector. InputError if none does.

        Where no collection has a name, the one that there is serves every selector.
        """
