"""A checked task, with the facts that follow from it. The layers above only read these."""

import dataclasses
import enum

import numpy as np

from fedbeam.core.contracts.population import Population
from fedbeam.protos.task_pb2 import Task


class TaskKind(enum.Enum):
    """What the clients run."""

    KERAS = enum.auto()
    """Training of a Keras model."""
    PLAN = enum.auto()
    """A device plan whose clients run a graph."""
    QUERY = enum.auto()
    """The task's own SQL and statistics."""
    QUERY_PLAN = enum.auto()
    """A device plan whose clients answer example queries."""


class EvaluationSet(enum.Enum):
    """Whose examples the model is scored on."""

    NONE = enum.auto()
    TEST_FILES = enum.auto()
    HELD_OUT_CLIENTS = enum.auto()
    TRAINING_CLIENTS = enum.auto()
    """For an evaluation plan that names neither files nor held-out clients."""


@dataclasses.dataclass(frozen=True)
class ResolvedTask:
    settings: Task
    """The keys as the user gave them, with absolute paths."""
    kind: TaskKind
    evaluation_set: EvaluationSet
    stopping_metric: str
    """The column of `rounds/` that early stopping watches; empty without early stopping."""

    @property
    def evaluates(self) -> bool:
        return self.evaluation_set is not EvaluationSet.NONE

    @property
    def trains_a_model(self) -> bool:
        return self.kind in (TaskKind.KERAS, TaskKind.PLAN)

    @property
    def has_plan(self) -> bool:
        return self.kind in (TaskKind.PLAN, TaskKind.QUERY_PLAN)


@dataclasses.dataclass(frozen=True)
class ClientSplit:
    """Who trains and who is scored. A client is its position in its population."""

    population: Population
    training: np.ndarray
    held_out: np.ndarray
    """The rest of `population`, who never train."""
    evaluation_population: Population | None
    """The central test set cut into pieces, `population` itself, or None with no evaluation."""
    evaluated: np.ndarray
    """The clients of `evaluation_population` who are scored."""
