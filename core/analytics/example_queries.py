"""A plan's ExampleQuerySpec on a block of clients: from their results to the vectors uploaded.

A query's result is the first record of a client's collection, or is made by the task's SQL.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from google.protobuf.message import DecodeError

from fedbeam.core.aggregation.statistic import Uploads
from fedbeam.core.analytics.query import Query, prepare
from fedbeam.core.analytics.running import BlockQuery
from fedbeam.core.contracts.outcomes import Outcomes
from fedbeam.core.contracts.population import RECORD
from fedbeam.core.errors import InputError
from fedbeam.core.stores.store import Store
from fedbeam.protos.example_query_pb2 import ExampleQueryResult
from fedbeam.protos.fl_runner_pb2 import FLRunnerResult
from fedbeam.protos.plan_pb2 import ExampleQuerySpec
from fedbeam.protos.task_analytics_pb2 import Analytics

Vectors = dict[str, list[Any]]
"""One client's upload. Text is held as bytes, as a checkpoint holds it."""

_TYPE_NAMES = ExampleQuerySpec.OutputVectorSpec.DataType


@dataclasses.dataclass(frozen=True)
class _Reply:
    vectors: Vectors
    example_count: int
    size: int


@dataclasses.dataclass(frozen=True)
class _Failure:
    cause: str


def find_query(
    spec: ExampleQuerySpec.ExampleQuery, schema: pa.Schema, analytics: Analytics
) -> tuple[Query, dict[str, int]] | None:
    """The task's SQL for a query, if it has any, and where each vector is among its outputs."""
    uri = spec.example_selector.collection_uri
    if uri in analytics.collection_sql:
        sql, key = analytics.collection_sql[uri], f"analytics.collection_sql.{uri}"
    elif analytics.client_sql:
        sql, key = analytics.client_sql, "analytics.client_sql"
    else:
        return None
    if spec.direct_output_tensor_name or not spec.output_vector_specs:
        raise InputError(f"{key} has no effect, as the plan reads no vector of {uri!r}")
    query = prepare(sql, key, schema, analytics)
    vectors = sorted({vector.vector_name for vector in spec.output_vector_specs.values()})
    return query, {name: query.position(name, "the plan's vectors") for name in vectors}


class ExampleQuery:
    """One of the plan's queries, with the collection that answers it."""

    def __init__(
        self, spec: ExampleQuerySpec.ExampleQuery, examples: Store, analytics: Analytics
    ) -> None:
        self._spec, self.examples = spec, examples
        self._vectors = {
            name: (vector.vector_name, _TYPE_NAMES.Name(vector.data_type).lower())
            for name, vector in sorted(spec.output_vector_specs.items())
        }
        self.types = {name: kind for name, (_, kind) in self._vectors.items()}
        """For each uploaded name: int32, int64, bool, float, double, bytes or string."""
        if "unspecified" in self.types.values():
            raise InputError("the plan has an output vector with no data type")
        if spec.direct_output_tensor_name:
            self.types = {spec.direct_output_tensor_name: "bytes"}
        self._sql = find_query(spec, examples.schema, analytics)
        if not (self._sql or examples.has_records or spec.direct_output_tensor_name):
            raise InputError(
                f"the plan's query of {spec.example_selector.collection_uri!r} finds a table, and "
                "no ExampleQueryResult records: give its SQL as analytics.client_sql"
            )

    def run(self, outcomes: Outcomes, uploads: list[Vectors], seed: int) -> None:
        """Adds to each client's upload and statistics, or fails the client."""
        positions = np.flatnonzero(outcomes.succeeded)
        if not len(positions):
            return
        clients = outcomes.clients[positions]
        replies = self._from_sql(*self._sql, clients, seed) if self._sql else self._stored(clients)
        for position, reply in zip(positions.tolist(), replies, strict=True):
            if isinstance(reply, _Failure):
                outcomes.fail(position, FLRunnerResult.EXAMPLE_ITERATOR_ERROR, reply.cause)
                continue
            uploads[position] |= reply.vectors
            outcomes.example_count[position] += reply.example_count
            outcomes.example_size_bytes[position] += reply.size
            least = self._spec.min_output_row_count
            if least and (rows := max(map(len, reply.vectors.values()), default=0)) < least:
                cause = f"insufficient data: {rows} rows, and the plan asks for {least}"
                outcomes.fail(position, FLRunnerResult.NOT_ELIGIBLE, cause)

    def _stored(self, clients: np.ndarray) -> Iterator[_Reply | _Failure]:
        rows = self.examples.read(clients, [RECORD])
        records, offsets = rows.table[RECORD].to_pylist(), rows.offsets.tolist()
        for position in range(len(clients)):
            own = records[offsets[position] : offsets[position + 1]]
            if position in rows.unreadable:
                yield _Failure(rows.unreadable[position])
            elif name := self._spec.direct_output_tensor_name:
                yield _Reply({name: own}, len(own), sum(map(len, own)))
            elif not own:
                yield _Failure("the client has no ExampleQueryResult")
            else:
                try:
                    yield self._reply(ExampleQueryResult.FromString(own[0]), len(own[0]))
                except DecodeError:
                    yield _Failure("the client's first record is not an ExampleQueryResult")

    def _from_sql(
        self, query: Query, outputs: dict[str, int], clients: np.ndarray, seed: int
    ) -> list[_Reply | _Failure]:
        block = BlockQuery(query, self.examples, clients, seed)
        counts = self.examples.counts[clients].tolist()
        answered = {
            position: self._reply_of_rows(columns, counts[position])
            for piece in block.uploads(outputs, ordered=True)
            for position, columns in _by_client(piece)
        }
        no_rows: Vectors = {name: [] for name in outputs}
        return [
            _Failure(block.failures[position])
            if position in block.failures
            else answered.get(position) or self._reply_of_rows(no_rows, count)
            for position, count in enumerate(counts)
        ]

    def _reply_of_rows(self, columns: Vectors, example_count: int) -> _Reply | _Failure:
        """By way of the message that a device's store would make, whose size is reported."""
        result = ExampleQueryResult(stats={"example_count_for_logs": example_count})
        for vector, kind in dict(self._vectors.values()).items():
            values = columns[vector]
            if None in values:
                return _Failure(f"column {vector!r} has a NULL, which a vector cannot hold")
            if kind in ("int32", "int64", "bool"):  # Other clients' floats may have widened them.
                values = [int(v) if type(v) is float and v.is_integer() else v for v in values]
            held = getattr(result.vector_data.vectors[vector], f"{kind}_values")
            held.SetInParent()
            try:
                held.value.extend(values)
            except (TypeError, ValueError):
                return _Failure(f"column {vector!r} has a value that is no {kind.upper()}")
        return self._reply(result, result.ByteSize())

    def _reply(self, result: ExampleQueryResult, size: int) -> _Reply | _Failure:
        vectors, found = {}, result.vector_data.vectors
        for name, (vector, kind) in self._vectors.items():
            if vector not in found:
                return _Failure(f"the ExampleQueryResult has no vector {vector!r}")
            if (held := found[vector].WhichOneof("values")) != f"{kind}_values":
                return _Failure(f"vector {vector!r} has {held}, and the plan wants {kind}_values")
            values = getattr(found[vector], held).value
            vectors[name] = list(map(str.encode, values) if kind == "string" else values)
        return _Reply(vectors, result.stats.example_count_for_logs, size)


def _by_client(uploads: Uploads) -> Iterator[tuple[int, Vectors]]:
    columns = {name: column.to_pylist() for name, column in uploads.columns.items()}
    owners, starts, counts = np.unique(uploads.owners, return_index=True, return_counts=True)
    for owner, start, end in zip(owners.tolist(), starts, starts + counts, strict=True):
        yield owner, {name: values[start:end] for name, values in columns.items()}
