"""Summarises a store's columns, for scales and vocabularies."""

from collections.abc import Iterable, Mapping, Sequence

import apache_beam as beam
import numpy as np

from fedbeam.core import user_code
from fedbeam.core.contracts.arrays import cut
from fedbeam.core.contracts.population import Population
from fedbeam.core.models.features import summaries
from fedbeam.core.models.features.summaries import Summaries, SummaryRequest
from fedbeam.core.processes import guest

PIECE_BYTES = 32 << 20
FAN_IN = 8


def pieces(population: Population, clients: np.ndarray) -> list[np.ndarray]:
    """The clients in runs that are read at once. They depend on the data alone."""
    clients = np.sort(clients)
    return np.split(clients, cut(population.sizes[clients], PIECE_BYTES)[1:-1])


class SummarizeColumns(beam.PTransform):
    """Gives one element: a Summary for each wanted column, over the clients' examples.

    Pieces are merged up a fixed tree, so the bits do not depend on the runner or its workers,
    and a worker holds one piece, or a few summaries, at a time.

    Args:
        population: A `fedbeam.Store`.
        clients: Their positions in it.
        requests: What to learn of each column, by its name.
        preprocess: The task's `model.preprocess`, which is applied first.
    """

    def __init__(
        self,
        population: Population,
        clients: np.ndarray,
        requests: Mapping[str, SummaryRequest],
        preprocess: str = "",
    ) -> None:
        super().__init__()
        self._pieces = pieces(population, clients)
        self._reader = Reader(population, requests, preprocess)

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        count, reader = len(self._pieces), self._reader
        parts = (
            begin
            | "Pieces" >> beam.Create(list(enumerate(self._pieces)))
            | "Summarize"
            >> beam.MapTuple(lambda index, piece: (index, guest.call(reader.summarize, piece)))
        )
        while count > 1:
            parts = (
                parts
                | f"Key{count}" >> beam.Map(lambda part: (part[0] // FAN_IN, part))
                | f"Group{count}" >> beam.GroupByKey()
                | f"Merge{count}" >> beam.MapTuple(_merge)
            )
            count = -(-count // FAN_IN)
        return parts | "Total" >> beam.Values()


class Reader:
    """Summarises some clients, on the launcher or on a worker."""

    def __init__(
        self, population: Population, requests: Mapping[str, SummaryRequest], preprocess: str
    ) -> None:
        self._population, self._requests, self._preprocess = population, dict(requests), preprocess
        self._code = user_code.Bundle.of([preprocess])

    def summarize(self, clients: np.ndarray) -> Summaries:
        self._code.install()
        columns: Sequence[str] = list(self._requests)
        if self._preprocess:
            columns = self._population.schema.names
        rows = self._population.read(clients, columns)
        owners = np.repeat(clients.astype(np.int64), np.diff(rows.offsets))
        return summaries.summarize(rows.table, self._requests, self._preprocess, owners)


def _merge(key: int, parts: Iterable[tuple[int, Summaries]]) -> tuple[int, Summaries]:
    return key, summaries.merge(part for _, part in sorted(parts, key=lambda part: part[0]))
