"""The part of a round that decides who runs, and what each client is told afterwards."""

import dataclasses
from typing import Protocol

import numpy as np
import pyarrow as pa

from fedbeam.core.rounds.computation import Tensors
from fedbeam.core.rounds.outcomes import Outcomes


@dataclasses.dataclass(frozen=True)
class Cohort:
    round: int
    participants: np.ndarray
    """The clients who will run and report in time, in ascending order."""
    absent: Outcomes
    """Those who were selected but are not eligible, drop out or arrive late."""
    details: Tensors = dataclasses.field(default_factory=dict)
    """Whatever `close` needs to know."""


@dataclasses.dataclass(frozen=True)
class Closing:
    state: Tensors
    abandoned: bool
    """The uploads are thrown away: the server concludes as if nobody had reported."""
    round_columns: dict[str, float]
    client_columns: dict[str, np.ndarray | pa.Array]
    """In the order of the outcomes. Always has `retry_token` and `retry_delay_seconds`."""


class Scheduler(Protocol):
    """Pure: the same state gives the same cohort, and no argument is written to."""

    def initial_state(self) -> Tensors: ...

    def select(self, state: Tensors, round: int) -> Cohort: ...

    def close(self, state: Tensors, cohort: Cohort, outcomes: Outcomes) -> Closing:
        """`outcomes` has a row for everyone in the cohort, the absent too, in any order."""
