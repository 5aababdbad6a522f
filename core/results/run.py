"""A run's folder, opened for reading."""

import os
from typing import Any

import pyarrow as pa

from fedbeam.core import files
from fedbeam.core.errors import InputError
from fedbeam.core.results import checkpoints, tables
from fedbeam.core.results.record import NAME, Record
from fedbeam.core.rounds.computation import Tensors
from fedbeam.core.task import yaml_proto
from fedbeam.protos.task_pb2 import Task


class Run:
    """The tables are read when asked for, so they follow a run that is under way."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = files.absolute(folder)
        if not self.record:
            raise InputError(f"{self.folder} is not a run's folder: it has no {NAME}")

    @property
    def record(self) -> dict[str, Any]:
        """run.json."""
        return Record(self.folder).fields

    @property
    def task(self) -> Task:
        task = Task()
        yaml_proto.fill(task, self.record["task"])
        return task

    def table(self, name: str, columns: list[str] | None = None) -> pa.Table:
        """Any table in the folder. One that the run does not have is empty."""
        return tables.read_table(files.join(self.folder, name), columns)

    @property
    def rounds(self) -> pa.Table:
        return self.table("rounds")

    @property
    def clients(self) -> pa.Table:
        return self.table("clients")

    @property
    def evaluation(self) -> pa.Table:
        return self.table("evaluation")

    @property
    def result(self) -> pa.Table:
        return self.table("result")

    def state(self, round: int | None = None) -> Tensors:
        """The server's tensors at a checkpoint; by default, the last."""
        kept = self.record["checkpoints"]
        if not kept:
            raise InputError(f"{self.folder} has no checkpoint yet")
        round = kept[-1] if round is None else round
        if round not in kept:
            listed = ", ".join(map(str, kept[-20:]))
            raise InputError(f"{self.folder} has no checkpoint of round {round}; it has {listed}")
        path = files.join(self.folder, checkpoints.name_of(round))
        return checkpoints.read_checkpoint(path, round).server

    @property
    def model(self) -> Any:
        """The final Keras model."""
        from fedbeam.core.models.loading import trained_model

        path = files.join(self.folder, "model.keras")
        # While a run is being extended, the file is that of its earlier end.
        if self.record["status"] != "finished" or not files.stat(path):
            raise InputError(f"{self.folder} has no final model: it is not a finished Keras run")
        return trained_model(self.task.model, path)

    @property
    def metrics(self) -> dict[str, Any]:
        """The last value in each column of `rounds/`, and the whole run's `failure_rate`.

        A score that the last evaluation lacks is left out: an earlier model's cannot stand for it.
        """
        rounds = scores = self.rounds
        if "eval_example_count" in rounds.column_names:
            scores = rounds.filter(rounds["eval_example_count"].is_valid())[-1:]
        filled = {
            name: (scores if name.startswith("eval_") else rounds)[name].drop_null()
            for name in rounds.column_names
        }
        latest = {name: values[-1].as_py() for name, values in filled.items() if len(values)}
        if rounds.num_rows and (selected := rounds["selected"].to_numpy().sum()):
            latest["failure_rate"] = float(rounds["failed"].to_numpy().sum() / selected)
        return latest

    def __repr__(self) -> str:
        record = self.record
        return f"<Run {self.folder}: {record['status']}, round {record['round']}>"

    def _repr_html_(self) -> str:
        from fedbeam.core.report.notebook import html

        return html(self.folder)
