"""Checks of a task against its data and model, each made as early as it can be."""

from collections.abc import Sequence

import apache_beam as beam
import numpy as np
import pyarrow as pa

from fedbeam.core import user_code
from fedbeam.core.contracts.names import COUNTS, ROUND_COLUMNS
from fedbeam.core.errors import InputError, suggest
from fedbeam.core.models.features import selection
from fedbeam.core.rounds.job import computation_module, kind_of
from fedbeam.core.rounds.simulation import Simulation
from fedbeam.core.stores.readers.formats import peek_schema
from fedbeam.core.stores.schemas import find_column
from fedbeam.core.stores.store import Store
from fedbeam.core.task import stopping
from fedbeam.pipelines.runners.beam_runner import BeamRunner
from fedbeam.protos.task_pb2 import Task


def check_before_sharding(task: Task) -> bool:
    """Says whether the columns could be checked too. Their names are, before TensorFlow loads."""
    schema = peek_schema(task.data)
    if schema is not None and task.data.files and task.data.partition.column:
        find_column(schema, task.data.partition.column, "data.partition.column")
    if schema is not None and task.HasField("model") and not task.model.preprocess:
        selection.select(task, schema)
    computation_module(task)  # Loads TensorFlow, quietly, before the checks need it.
    if kind_of(task) == "plans":
        from fedbeam.core.plans.validation import check_plans

        check_plans(task)
    if schema is not None:
        check_columns(task, schema)
    return schema is not None


def check_test_columns(task: Task, store: Store) -> None:
    if kind_of(task) != "plans":  # An evaluation plan checks what it parses itself.
        try:
            check_columns(task, store.schema)
        except InputError as error:
            raise InputError(f"in evaluation.files: {error}") from error


def check_columns(task: Task, schema: pa.Schema) -> None:
    match kind_of(task):
        case "training":
            from fedbeam.pipelines.launch import fitting

            fitting.check_columns(task, schema)
        case "plans":
            from fedbeam.core.plans.validation import check_features

            check_features(task, schema)
        case _:
            from fedbeam.core.analytics.query_computation import check

            check(task, schema)


def selectors(task: Task) -> Sequence[bytes]:
    """The ExampleSelectors for which a user's provider is asked."""
    if not (task.HasField("plan") and task.data.provider):
        return ()
    from fedbeam.core.plans import validation

    return validation.selectors(task)


def check_test_set(encoder: str, store: Store, code: user_code.Bundle, runner: BeamRunner) -> None:
    """A bad row would silently take its whole piece of a central test set out of the score."""
    pieces = range(len(store.ids))
    check = beam.Map(_check_piece, encoder, store, code)
    runner.run("test set", lambda pipeline: pipeline | beam.Create(pieces) | check)


def _check_piece(piece: int, encoder_json: str, store: Store, code: user_code.Bundle) -> None:
    from fedbeam.core.models.features.encoder import Encoder
    from fedbeam.core.stores.cache import ExampleCache

    code.install()
    encoder = Encoder.from_json(encoder_json)
    examples = ExampleCache(store, encoder.columns, encoder.encode, 0).get(np.array([piece]))
    for _, cause in examples.failures.values():
        raise InputError(f"evaluation.files has an example that cannot be used: {cause}")


def check_metric_names(simulation: Simulation) -> None:
    """A misspelt metric is found now, and not after the last round."""
    task, columns = simulation.task, simulation.computation.columns
    if not columns:
        return
    scores = [f"eval_{name}" for name in (*columns, *COUNTS)] if task.HasField("evaluation") else []
    known = [*columns, *scores, *ROUND_COLUMNS, "failure_rate"]
    watched = {f"thresholds[{i}].metric": each.metric for i, each in enumerate(task.thresholds)}
    on_device = []
    if task.HasField("model") and any(name.startswith("tflite_") for name in watched.values()):
        from fedbeam.core.tflite.benchmark import DEVICE_METRICS

        on_device = [f"tflite_{name}" for name in (*DEVICE_METRICS, *columns)]
    if task.training.HasField("early_stopping"):
        watched["training.early_stopping.metric"] = stopping.watched_metric(task)
    for key, name in watched.items():
        names = known + on_device if key.startswith("thresholds") else known
        if name not in names:
            raise InputError(f"{key}: the run has no metric {name!r}; {suggest(name, names)}")
