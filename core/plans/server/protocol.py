"""The interface of a plan's server, of either version. It imports no TensorFlow."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from fedbeam.core import files
from fedbeam.core.aggregation.dense import Term
from fedbeam.core.contracts.computation import Conclusion, Tensors
from fedbeam.core.contracts.model_history import HISTORY
from fedbeam.core.contracts.names import SERVER_FILE
from fedbeam.core.contracts.tensors import Spec
from fedbeam.core.errors import RunError
from fedbeam.core.plans import checkpoints
from fedbeam.core.plans.graph.graph_defs import GraphError

Aggregate = TypeVar("Aggregate")
"""A server's partial aggregate of some uploads. Picklable."""

Rejections = dict[int, str]
"""Why the server rejected each of some uploads, by the client's position in its block."""


@dataclasses.dataclass(frozen=True)
class Sums:
    """Uploads that were added up as the clients ran."""

    terms: Mapping[Term, np.ndarray]
    count: int


class Upload(NamedTuple):
    """What one client sends to the server."""

    position: int
    """The client's position in its block."""
    key: int
    """The client's key, from which the server's random choices about it follow."""
    tensors: Tensors


class Server(Protocol[Aggregate]):
    """A plan's server phase. Thread-safe.

    `seed` is the round's, and every random choice follows from it.
    """

    upload_specs: dict[str, Spec]
    """The tensors that an upload must have."""
    terms: list[Term] | None
    """The sums that can stand in for the uploads; None where each upload must be seen."""
    runs_empty_rounds: bool
    """Whether it concludes a round that has no uploads. A server that adds noise must, or an
    unchanged state would show that nobody reported."""

    def broadcast(self, state: Tensors, seed: int) -> Tensors:
        """The round's download, which every block gets."""

    def collect(
        self, download: Tensors, sums: Sums | None, uploads: Iterable[Upload], seed: int, block: int
    ) -> tuple[Aggregate, Rejections]:
        """Aggregates one block: `sums` for some of its clients, and `uploads` for the others."""

    def merge(self, left: Aggregate, right: Aggregate) -> Aggregate:
        """Adds two aggregates. May reuse `left`'s memory, never `right`'s."""

    def conclude(self, state: Tensors, total: Aggregate | None, seed: int) -> Conclusion:
        """Applies the round's aggregate to the state. `total` is None if there is none."""

    def save(self, state: Tensors, folder: str) -> None:
        """Writes a run's final state into its folder."""
        entries = dict(state)
        history = entries.pop(HISTORY).item() if HISTORY in entries else b""
        checkpoints.write_v1(files.join(folder, SERVER_FILE), entries, history)


@contextlib.contextmanager
def step(name: str) -> Iterator[None]:
    """Turns a graph's failure into a RunError: unlike a client's, a server's ends the run."""
    try:
        yield
    except GraphError as error:
        raise RunError(f"the plan's server failed to {name}: {error}") from error


def metric_columns(values: Mapping[str, np.ndarray]) -> dict[str, float]:
    """A column for each number: `name`, or `name/0`, `name/1`, ... Strings are left out."""
    columns: dict[str, float] = {}
    for name, value in values.items():
        if value.dtype.kind in "biuf" and value.size == 1:
            columns[name] = float(value.item())
        elif value.dtype.kind in "biuf":
            columns |= {f"{name}/{index}": float(each) for index, each in enumerate(value.flat)}
    return columns
