"""Checks a Keras task against its data, and fits its preprocessing."""

import dataclasses
import logging
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor

import apache_beam as beam
import numpy as np
import pyarrow as pa

from fedbeam.core import files
from fedbeam.core.errors import InputError
from fedbeam.core.models.features import selection, summaries
from fedbeam.core.models.features.matching import Matching
from fedbeam.core.models.features.sample import Sample
from fedbeam.core.models.features.summaries import Summaries, SummaryRequest
from fedbeam.core.stores.store import Store
from fedbeam.core.task.options import budgets
from fedbeam.pipelines.runners.beam_runner import BeamRunner
from fedbeam.protos.task_pb2 import Task
from fedbeam.transforms import fit

_log = logging.getLogger(__name__)


def check_columns(task: Task, schema: pa.Schema) -> None:
    """Raises InputError for whatever the columns' names and types alone show to be wrong."""
    if task.model.preprocess:
        return
    matching = Matching(task, schema.empty_table(), schema)
    if not matching.requests and not matching.needs_sample:
        matching.encoder({})


def fit_encoder(
    task: Task, store: Store, clients: np.ndarray, runner: BeamRunner, all_words: bool = False
) -> str:
    """The Encoder as JSON, fitted on those clients only and tried on a sample of their rows.

    With `all_words`, free text keeps the words of a single client by default, as up to 0.2.0.
    """
    preprocess, columns = task.model.preprocess, store.schema.names
    if not preprocess:
        columns = selection.select(task, store.schema).columns
    sample = Sample.draw(store, clients, columns, preprocess)
    schema = sample.table.schema if preprocess else store.schema
    matching = Matching(task, sample.table, schema)
    if matching.requests and not store.counts[clients].any():
        raise InputError("model.encode has nothing to be fitted on: the clients have no examples")
    fitted = (
        _summarize(store, clients, matching.requests, preprocess, runner)
        if matching.requests
        else {}
    )
    if not all_words:
        count = int(np.count_nonzero(store.counts[clients]))
        fitted = {name: dataclasses.replace(each, clients=count) for name, each in fitted.items()}
    encoder = matching.encoder(fitted)
    sample.check(encoder)
    _log.info("Features: %s", encoder.describe_features())
    if preprocess:
        encoder = dataclasses.replace(encoder, preprocess=preprocess, preprocess_columns=columns)
    return encoder.to_json()


def _summarize(
    store: Store,
    clients: np.ndarray,
    requests: dict[str, SummaryRequest],
    preprocess: str,
    runner: BeamRunner,
) -> Summaries:
    if len(pieces := fit.pieces(store, clients)) <= fit.FAN_IN:  # The job's one merge, but sooner.
        with ThreadPoolExecutor(budgets.cores()) as pool:
            return summaries.merge(
                pool.map(fit.Reader(store, requests, preprocess).summarize, pieces)
            )
    shared = tempfile.gettempdir() if runner.is_local else runner.settings["temp_location"]
    path = files.join(shared or store.path, f"fit-{uuid.uuid4().hex}.json")

    def build(pipeline: beam.Pipeline) -> None:
        total = pipeline | fit.SummarizeColumns(store, clients, requests, preprocess)
        total | "Write" >> beam.Map(lambda t: files.write(path, summaries.to_json(t).encode()))

    try:
        runner.run("fit", build)
        return summaries.from_json(files.read(path))
    finally:
        files.delete(path)
