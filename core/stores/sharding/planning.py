"""The third step of sharding: from a collection's surveys, its schema and where each row goes."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbeam.core.contracts import arrays
from fedbeam.core.contracts.population import RECORD
from fedbeam.core.stores import ids, schemas
from fedbeam.core.stores.readers import example_parsing, text_types
from fedbeam.core.stores.recipe import TEST_PIECE, Recipe
from fedbeam.core.stores.sharding import partitions, surveying
from fedbeam.core.stores.sharding.surveying import PieceSurvey
from fedbeam.core.task.checks.data_keys import RANDOM_PARTITIONS

ONE_PART_BYTES = 256 << 20
PART_BYTES = 64 << 20
MAX_PARTS = 4096


@dataclasses.dataclass(frozen=True)
class Routing:
    """The plan for one collection: its schema, and the client and the part of each row."""

    recipe: Recipe
    schema: pa.Schema
    records: bool
    """Whether the rows are serialized records, and not a table."""
    decisions: dict[str, text_types.TypeDecision]
    rows: int
    splitters: pa.Array
    """The least client id of each part but the first."""
    rows_before: dict[tuple[int, int], int]
    """How many rows precede each piece, by the piece's position."""
    labels: pa.Array
    labels_before: dict[tuple[int, int], np.ndarray]
    """How many examples of each of `labels` precede each piece, by the piece's position."""
    assignment: partitions.Assignment | None
    """The random partition, if the scheme is one."""

    @property
    def routed_schema(self) -> pa.Schema:
        stored = schemas.RECORDS if self.records else self.schema
        return stored.append(pa.field(schemas.CLIENT, pa.string()))

    def route(self, survey: PieceSurvey) -> Iterator[pa.Table]:
        """A piece's rows in the store's schema, with their clients' ids in a last column."""
        piece, rows_read = survey.piece, 0
        labels_seen = self.labels_before[piece.position].copy()
        for table in piece.tables():
            clients = self._clients(table, survey, rows_read, labels_seen)
            rows_read += table.num_rows
            if not self.records:
                typed = text_types.apply(table, self.decisions)
                table = schemas.conform(typed, self.schema, piece.spans[0].file.path)
            columns = [table[RECORD]] if self.records else table.columns
            yield pa.table([*columns, clients], schema=self.routed_schema)

    def _clients(
        self, table: pa.Table, survey: PieceSurvey, rows_read: int, labels_seen: np.ndarray
    ) -> pa.Array:
        """Returns each row's client id, and adds the rows' labels to `labels_seen`."""
        recipe, spans = self.recipe, survey.piece.spans
        if recipe.scheme in ("column", "named"):
            return surveying.partition_keys(table, recipe, survey, rows_read)
        rows = rows_read + np.arange(table.num_rows)
        if recipe.scheme in ("by_file", "FILE"):
            span_of = np.searchsorted(np.cumsum([span.rows for span in spans]), rows, side="right")
            if recipe.scheme == "by_file":
                return pa.array([span.file.stem for span in spans]).take(span_of)
            return ids.numbered(np.array([span.number for span in spans]) % recipe.clients).take(
                span_of
            )
        rows += self.rows_before[survey.piece.position]
        if self.assignment and recipe.column:
            found = surveying.partition_keys(table, recipe, survey, rows_read)
            labels = pc.index_in(found, self.labels).to_numpy()
            counts = np.bincount(labels, minlength=len(labels_seen))
            rows[arrays.stable_order(labels)] = arrays.ranges(labels_seen, counts)
            labels_seen += counts
            return ids.numbered(self.assignment.clients(labels, rows))
        if self.assignment:
            return ids.numbered(self.assignment.clients(np.zeros_like(rows), rows))
        if recipe.scheme == "test":
            return ids.numbered(rows // TEST_PIECE)
        return ids.numbered(rows % (recipe.clients if recipe.scheme == "DATA" else 1))


def plan(surveys: Iterable[PieceSurvey], recipe: Recipe) -> Routing:
    """Plans a collection from its pieces' surveys, which may come in any order, and repeat."""
    by_position = {survey.piece.position: survey for survey in surveys}
    positions = sorted(by_position)
    ordered = [by_position[position] for position in positions]
    records = RECORD in ordered[0].schema.names
    schema, decisions = (_features(ordered), {}) if records else _columns(ordered, recipe)
    starts = list(itertools.accumulate((survey.piece.rows for survey in ordered), initial=0))

    labels, _ = ids.rank(
        pa.array({name for survey in ordered for name in survey.labels}, pa.string())
    )
    totals, labels_before = np.zeros(len(labels), np.int64), {}
    for position, survey in zip(positions, ordered, strict=True):
        labels_before[position] = totals.copy()
        places = pc.index_in(pa.array(list(survey.labels), pa.string()), labels).to_numpy()
        totals[places] += np.array(list(survey.labels.values()), np.int64)
    assignment = None
    if recipe.scheme in RANDOM_PARTITIONS:
        options = getattr(recipe.data.partition, recipe.scheme)
        totals = totals if recipe.column else np.array(starts[-1:])
        assignment = partitions.draw(recipe.scheme, options, totals, recipe.seed)
    return Routing(
        recipe=recipe,
        schema=schema,
        records=records,
        decisions=decisions,
        rows=starts[-1],
        splitters=_splitters(ordered, recipe, starts[-1]),
        rows_before=dict(zip(positions, starts, strict=False)),
        labels=labels,
        labels_before=labels_before,
        assignment=assignment,
    )


def _features(surveys: list[PieceSurvey]) -> pa.Schema:
    features = example_parsing.FeatureSurvey()
    for survey in surveys:
        features.add(survey.features)
    schema = features.schema()
    return schema.remove(schema.get_field_index(RECORD)) if RECORD in schema.names else schema


def _columns(
    surveys: list[PieceSurvey], recipe: Recipe
) -> tuple[pa.Schema, dict[str, text_types.TypeDecision]]:
    cells: dict[str, text_types.ColumnSurvey] = collections.defaultdict(text_types.ColumnSurvey)
    for survey in surveys:
        names = schemas.respell(list(survey.cells), list(cells))
        for name, column in zip(names, survey.cells.values(), strict=True):
            cells[name].add(column)
    decisions = text_types.decide(cells, recipe.data, [recipe.data.partition.column])
    by_path = {
        survey.piece.spans[0].file.path: text_types.decided_schema(survey.schema, decisions)
        for survey in surveys
    }
    sparse = all(survey.piece.spans[0].file.format == "jsonl" for survey in surveys)
    schema = schemas.unify(by_path, sparse)
    if recipe.scheme != "test" and len(recipe.files) < 2:
        for name in recipe.data.types:
            schemas.find_column(schema, name, "data.types")
    return text_types.with_ambiguities(schema, decisions), decisions


def _splitters(surveys: list[PieceSurvey], recipe: Recipe, rows: int) -> pa.Array:
    """Cuts the sorted client ids into ranges that hold about PART_BYTES each."""
    # Each row also needs room for its client's id, and for its position while sorting.
    size = sum(survey.size for survey in surveys) + 32 * rows
    parts = 1 if size <= ONE_PART_BYTES else min(math.ceil(size / PART_BYTES), MAX_PARTS)
    cuts = np.arange(1, 1 if recipe.scheme == "OFF" else parts) / parts
    if recipe.scheme not in ("column", "named", "by_file"):
        clients = recipe.clients or math.ceil(rows / TEST_PIECE)
        return ids.numbered(np.unique((cuts * clients).astype(np.int64)))
    distinct, places = ids.rank(
        pa.array([client for survey in surveys for client in survey.clients], pa.string())
    )
    samples = [len(survey.clients) for survey in surveys]
    weights = np.repeat(np.array([survey.size for survey in surveys]) / samples, samples)
    running = np.cumsum(np.bincount(places, weights))
    return distinct.take(np.unique(np.searchsorted(running, cuts * running[-1])))
