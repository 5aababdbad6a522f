"""What a round asks of a plan's server phase, of either version."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from fedbeam.core.aggregation.dense import Term
from fedbeam.core.contracts.computation import Conclusion, Tensors
from fedbeam.core.contracts.tensors import Spec
from fedbeam.core.errors import RunError
from fedbeam.core.plans.graph.sessions import GraphError


@dataclasses.dataclass(frozen=True)
class Sums:
    """Uploads that were added up as the clients ran."""

    terms: Mapping[Term, np.ndarray]
    count: int


class Upload(NamedTuple):
    position: int
    """In the block."""
    key: int
    """The client's, from which its random choices follow."""
    tensors: Tensors


class Server(Protocol):
    """Thread-safe. `seed` is the round's, and every random choice follows from it."""

    upload_specs: dict[str, Spec]
    terms: list[Term] | None
    """The sums that can stand in for the uploads; None where each upload must be seen."""
    is_random: bool

    def broadcast(self, state: Tensors, seed: int) -> Tensors: ...

    def collect(
        self, download: Tensors, sums: Sums | None, uploads: Iterable[Upload], seed: int, block: int
    ) -> tuple[Any, dict[int, str]]:
        """A partial aggregate, and why each rejected upload was left out, by its position."""

    def merge(self, left: Any, right: Any) -> Any: ...

    def conclude(self, state: Tensors, total: Any | None, seed: int) -> Conclusion: ...


@contextlib.contextmanager
def step(name: str) -> Iterator[None]:
    """A failure of the server, unlike a client's, ends the run."""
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
