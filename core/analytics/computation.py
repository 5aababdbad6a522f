"""Builds the Computation of an `analytics` task, or of a plan that has an ExampleQuerySpec."""

import pyarrow as pa

from fedbeam.core.analytics.collecting import Collection, Question
from fedbeam.core.errors import InputError
from fedbeam.core.rounds.computation import Computation, Setting, Workload
from fedbeam.protos.task_pb2 import Task

_BYTES_PER_VALUE = 8


def check(task: Task, schema: pa.Schema) -> None:
    """Raises InputError for any mistake that the task and the data's columns show."""
    Question(task.analytics, schema)


def build(setting: Setting) -> Computation:
    task, population = setting.task, setting.population
    question = Question(task.analytics, population.schema)
    phase = Collection(question, population, task.seed)
    if phase.budget and task.training.HasField("early_stopping"):
        raise InputError(
            "training.early_stopping voids the privacy guarantee, as `rounds/` is not private"
        )
    if not setting.notes:  # Workers and resumed runs get the notes, and need not try again.
        phase.try_out()
    rows = population.counts.mean() if task.analytics.group_by else 1
    workload = Workload(
        download_bytes=len(task.analytics.client_sql.encode()),
        upload_bytes=round(_BYTES_PER_VALUE * len(question.outputs) * rows),
        examples=lambda counts: counts,
    )
    columns = ["contributors", "groups", "groups_released"]
    columns += ["relative_error", "epsilon", "delta"] if phase.budget else []
    notes = {"key_columns": list(task.analytics.group_by)}
    return Computation(phase.initial_state, phase, None, workload, phase.save, columns, notes=notes)
