"""Aggregates clients' uploads in Beam, with the same bits on any runner."""

import copy
import functools
import hashlib
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import apache_beam as beam
import numpy as np

from fedbeam.core.aggregation.intrinsics import Aggregation, IntrinsicTotals
from fedbeam.core.errors import InputError
from fedbeam.protos.plan_pb2 import ServerAggregationConfig

_by_key = operator.itemgetter(0)


class Aggregated(NamedTuple):
    result: beam.PCollection
    """One dict of the output tensors, even where there was no upload."""
    rejected: beam.PCollection
    """(client id, cause) for each upload that was left out."""


class AggregateUploads(beam.PTransform):
    """From (client id, tensors by name) to the outputs of a ServerPhaseV2's aggregations.

    Float addition depends on its order, which Beam's combiners leave open. Here the ids choose
    it: clients are hashed into `shards` groups, each group is added in the order of its ids, and
    then the groups in theirs. A worker holds one group's uploads at a time.

    Args:
        configs: A ServerPhaseV2's `aggregations`.
        state: The intrinsics' parameters, by the names of their state tensors.
        seed: For their noise.
        shards: The number of groups. It changes the order, and so the last bits.
    """

    def __init__(
        self,
        configs: Sequence[ServerAggregationConfig],
        state: Mapping[str, np.ndarray] | None = None,
        seed: int | None = None,
        shards: int = 64,
    ) -> None:
        super().__init__()
        if shards < 1:
            raise InputError(f"shards must be at least 1, but is {shards}")
        self._aggregation = Aggregation(configs, state, seed)
        self._shards = shards

    def expand(self, uploads: beam.PCollection) -> Any:
        """Returns Aggregated, which Beam warns of if it is given as a type hint."""
        added = (
            uploads
            | "KeyByShard" >> beam.Map(_key_by_shard, self._shards)
            | "GroupShards" >> beam.GroupByKey()
            | "AddShards"
            >> beam.FlatMap(_add_shard, self._aggregation).with_outputs("rejected", main="partials")
        )
        result = (
            uploads.pipeline
            | "Once" >> beam.Create([self._aggregation])
            | "Report" >> beam.Map(_report, beam.pvalue.AsIter(added.partials))
        )
        return Aggregated(result, added.rejected)


def _client_key(client: str) -> int:
    return int.from_bytes(hashlib.sha256(client.encode()).digest()[:8], "big")


def _key_by_shard(element: tuple[Any, Any], shards: int) -> tuple[int, tuple[str, Any]]:
    client, upload = element
    return _client_key(str(client)) % shards, (str(client), upload)


def _add_shard(
    group: tuple[int, Iterable[tuple[str, Any]]], aggregation: Aggregation
) -> Iterator[Any]:
    shard, uploads = group
    ordered = sorted(uploads, key=_by_key)
    for (client, _), (following, _) in itertools.pairwise(ordered):
        if client == following:
            raise InputError(f"client {client!r} has more than one upload; ids must differ")
    total, rejected = aggregation.collect((id, _client_key(id), upload) for id, upload in ordered)
    for pair in rejected.items():
        yield beam.pvalue.TaggedOutput("rejected", pair)
    if total:
        yield shard, total


def _report(
    aggregation: Aggregation, shards: Iterable[tuple[int, IntrinsicTotals]]
) -> dict[str, np.ndarray]:
    partials = [partial for _, partial in sorted(shards, key=_by_key)]
    if not partials:
        return aggregation.report(None)
    first = copy.deepcopy(partials[0])  # A side input is shared, and merging writes to the left.
    return aggregation.report(functools.reduce(aggregation.merge, partials[1:], first))
