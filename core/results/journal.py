"""Commits rows and a checkpoint together, so that a crash at any moment loses and doubles nothing.

Files are staged under private names. Replacing run.json commits them all at once, and only then
are they moved to where readers look. Whoever opens the folder next finishes those moves.
"""

import uuid
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fedbeam.core import files
from fedbeam.core.contracts import tables
from fedbeam.core.contracts.round_state import RoundReport, RoundState
from fedbeam.core.results import round_checkpoints
from fedbeam.core.results.record import PENDING, Record


def commit(
    folder: str,
    launch: str,
    ids: pa.Array,
    state: RoundState,
    reports: Sequence[RoundReport],
    keep: bool,
) -> None:
    """Makes `state` permanent, with the reports of the rounds since the last commit.

    Without `keep`, the checkpoint lasts only until the next one. Rounds that another attempt at
    the same work has already committed are skipped.
    """
    while True:  # If another attempt saves first, `try_save` fails and the record is read again.
        record = Record.of_launch(folder, launch)
        if record.fields["round"] >= state.round:
            return
        staged = _StagedFiles(folder)
        staged.add_rows(
            ids, [report for report in reports if report.row["round"] > record.fields["round"]]
        )
        round_checkpoints.write_checkpoint(
            staged.path(round_checkpoints.name_of(state.round)), state
        )
        dropped = record.fields["checkpoints"][-1:] if record.fields["interim"] else []
        record.try_save(
            round=state.round,
            checkpoints=[
                *(round for round in record.fields["checkpoints"] if round not in dropped),
                state.round,
            ],
            interim=not keep,
            contributed=state.progress.contributed,
            stopped=state.progress.stopped,
            commit={"move": staged.moves, "delete": list(map(round_checkpoints.name_of, dropped))},
        )


class _StagedFiles:
    """The files of one commit."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.moves: list[tuple[str, str]] = []

    def path(self, name: str) -> str:
        """Where to write the file that will be published as `name`."""
        # No extension, so that a reader's `**/*.parquet` passes it by.
        private = files.join(PENDING, uuid.uuid4().hex)
        self.moves.append((private, name))
        return files.join(self._folder, private)

    def add_rows(self, ids: pa.Array, reports: Sequence[RoundReport]) -> None:
        part = f"part-{reports[0].row['round']:08d}.parquet"
        self._add_part("rounds", part, tables.rounds_table([report.row for report in reports]))
        trained = [
            (report.row["round"], report.clients, report.client_columns) for report in reports
        ]
        self._add_part("clients", part, tables.clients_table(ids, trained))
        scored: list[Any] = [
            (report.row["round"], report.evaluation, {}) for report in reports if report.evaluation
        ]
        if scored:
            self._add_part("evaluation", part, tables.clients_table(ids, scored))

    def _add_part(self, table: str, part: str, rows: pa.Table) -> None:
        """Stages a table's next file. If it adds a column, the earlier files are rewritten too.

        Readers take a table's columns from its first file.
        """
        earlier = tables.parts(files.join(self._folder, table))
        known = rows.schema
        if earlier:
            with files.open_read(earlier[0]) as file:
                known = pq.read_schema(file)
        schema = pa.unify_schemas([known, rows.schema], promote_options="permissive")
        if schema != known:
            for path in earlier:
                self._write(table, path.rpartition("/")[2], tables.read_part(path), schema)
        self._write(table, part, rows, schema)

    def _write(self, table: str, part: str, rows: pa.Table, schema: pa.Schema) -> None:
        text = [field.name for field in schema if pa.types.is_string(field.type)]
        with files.writing(self.path(files.join(table, part))) as draft:
            pq.write_table(tables.widen(rows, schema), draft, use_dictionary=text)
