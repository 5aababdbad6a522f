"""Real examples of a run, to calibrate an exported model and to score it."""

import numpy as np

from fedbeam.core import randomness
from fedbeam.core.errors import InputError
from fedbeam.core.models.features.encoder import Encoder
from fedbeam.core.results.run import Run
from fedbeam.core.rounds.job import split_clients
from fedbeam.core.stores.schemas import find_column
from fedbeam.core.stores.store import Store

Arrays = dict[str, np.ndarray]

CALIBRATION_EXAMPLES = 200
_SPREAD = 10
"""A sample is drawn from clients that hold this many times its size, so that it spans more."""


def calibration_sample(run: Run, encoder: Encoder) -> Arrays:
    """Training examples only, so that the score of a quantised model is fair."""
    store = run.store()
    clients, _ = split_clients(run.task, store)
    return _draw(run, encoder, store, clients, CALIBRATION_EXAMPLES, "calibration")


def scoring_sample(run: Run, encoder: Encoder, size: int) -> tuple[str, Arrays]:
    """Which data it is from (test, held-out or training), and up to `size` examples."""
    if run.task.evaluation.files:
        store = run.store(test=True)
        kind, clients = "test", np.arange(len(store))
    else:
        store = run.store()
        training, held_out = split_clients(run.task, store)
        kind, clients = ("held-out", held_out) if len(held_out) else ("training", training)
    return kind, _draw(run, encoder, store, clients, size, "scoring")


def _draw(
    run: Run, encoder: Encoder, store: Store, clients: np.ndarray, size: int, purpose: str
) -> Arrays:
    stream = randomness.stream(run.record["seed"], "export", purpose)
    order = stream.permutation(clients)
    enough = np.searchsorted(np.cumsum(store.counts[order]), _SPREAD * size) + 1
    spelled = [find_column(store.schema, name, "model") for name in encoder.columns]
    table = store.read(np.sort(order[:enough]), spelled).table.rename_columns(encoder.columns)
    arrays, causes = encoder.encode(table.take(stream.permutation(table.num_rows)[:size]))
    if len(causes) == min(size, table.num_rows):
        cause = f": {causes[0]}" if causes else ""
        raise InputError(f"{store.path} has no usable example for {purpose}{cause}")
    return {name: np.delete(array, list(causes), axis=0) for name, array in arrays.items()}
