"""Checks of a task against its data and model, each made as early as it can be."""

from collections.abc import Sequence

import apache_beam as beam
import numpy as np
import pyarrow as pa

from fedbeam.core.errors import InputError, suggest
from fedbeam.core.rounds import stopping
from fedbeam.core.rounds.job import kind_of
from fedbeam.core.rounds.outcomes import Outcomes
from fedbeam.core.rounds.simulation import Simulation
from fedbeam.core.stores.formats import peek_schema
from fedbeam.core.stores.store import Store
from fedbeam.pipelines.runner import Runner
from fedbeam.protos.task_pb2 import Task

# Known only once the rounds have run.
_LATE_METRICS = ("failure_rate", "epsilon", "seconds", "simulated_seconds", "abandoned")


def check_before_sharding(task: Task) -> None:
    if task.data.collections and not task.HasField("plan"):
        raise InputError("data.collections is for plans, which select among them: use data.files")
    if kind_of(task) == "training":
        from fedbeam.core.algorithms.optimizer_settings import resolve
        from fedbeam.core.stages.conflicts import check_aggregation

        check_aggregation(task)
        resolve(task.training.client_optimizer, "client")
        resolve(task.training.server_optimizer, "server")
    elif kind_of(task) == "plans":
        from fedbeam.core.plans.checks import check_plans

        check_plans(task)
    if (schema := peek_schema(task.data)) is not None:
        _check_columns(task, schema)


def check_stores(task: Task, store: Store, test_store: Store | None) -> None:
    if peek_schema(task.data) is None:
        _check_columns(task, store.schema)
    if test_store and kind_of(task) != "plans":  # An evaluation plan checks what it parses itself.
        try:
            _check_columns(task, test_store.schema)
        except InputError as error:
            raise InputError(f"in evaluation.files: {error}") from error


def _check_columns(task: Task, schema: pa.Schema) -> None:
    match kind_of(task):
        case "training":
            from fedbeam.pipelines.fitting import check_columns

            check_columns(task, schema)
        case "plans":
            from fedbeam.core.plans.checks import check_features

            check_features(task, schema)
        case _:
            from fedbeam.core.analytics.computation import check

            check(task, schema)


def selectors(task: Task) -> Sequence[bytes]:
    """The ExampleSelectors for which a user's provider is asked."""
    if not task.HasField("plan"):
        return ()
    from fedbeam.core.plans import checks

    return checks.selectors(task)


def check_test_set(encoder: str, store: Store, runner: Runner) -> None:
    """A bad row would silently take its whole piece of a central test set out of the score."""
    pieces = range(len(store.ids))
    runner.run(
        "test set", lambda p: p | beam.Create(pieces) | beam.Map(_check_piece, encoder, store)
    )


def _check_piece(piece: int, encoder_json: str, store: Store) -> None:
    from fedbeam.core.features.cache import ExampleCache
    from fedbeam.core.features.encoder import Encoder

    encoder = Encoder.from_json(encoder_json)
    examples = ExampleCache(store, encoder.columns, encoder.encode, 0).get(np.array([piece]))
    for _, cause in examples.failures.values():
        raise InputError(f"evaluation.files has an example that cannot be used: {cause}")


def check_metric_names(simulation: Simulation) -> None:
    """A misspelt metric is found now, and not after the last round."""
    task, columns = simulation.task, simulation.computation.columns
    if not columns:
        return
    counts = Outcomes.concatenate([]).totals()
    scores = [f"eval_{name}" for name in (*columns, *counts)] if task.HasField("evaluation") else []
    known = [*columns, *scores, *counts, *_LATE_METRICS, "round", "download_bytes", "upload_bytes"]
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
