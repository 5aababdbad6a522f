"""Real examples to try a model on before round 1."""

from collections.abc import Iterator, Sequence

import numpy as np

from fedbeam.core.contracts.population import Population
from fedbeam.core.programs.batches import Batches
from fedbeam.core.stores.cache import ExampleCache
from fedbeam.core.stores.examples import Examples

_LOOKED_AT = 64
_MAX_SAMPLES = 8


def sample_clients(
    population: Population, cache: ExampleCache
) -> Iterator[tuple[np.ndarray, Examples]]:
    """A few readable clients, one at a time and the largest first. Always the same ones."""
    clients = np.flatnonzero(population.counts)[:_LOOKED_AT]
    by_size = clients[np.argsort(-population.counts[clients], kind="stable")]
    found = 0
    for client in by_size[:, None]:
        examples = cache.get(client)
        if examples.counts[0]:
            yield client, examples
            if (found := found + 1) == _MAX_SAMPLES:
                return


def sample_batches(examples: Examples, sizes: Sequence[Sequence[int]]) -> Batches:
    """For each of some made-up clients, batches of the given sizes from one real client's rows."""
    flat = np.concatenate(sizes, dtype=np.int64)
    rows = examples.starts[0] + np.arange(flat.sum()) % examples.counts[0]
    return Batches(rows, flat, np.array([len(of_client) for of_client in sizes]))
