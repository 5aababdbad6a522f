"""A run as the report sees it: read once, so that its parts agree while the run goes on."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fedbeam.core import files
from fedbeam.core.contracts import tables
from fedbeam.core.contracts.names import ROUND_COLUMNS
from fedbeam.core.report import charts
from fedbeam.core.results.run import Run
from fedbeam.core.results.summary import BOOKKEEPING, is_headline, short_name

EVAL = "eval_"
CLIENT_MEAN = "_client_mean"
NON_FINITE = "non_finite"


@dataclasses.dataclass
class View:
    run: Run
    name: str
    color: str = charts.COLORS[0]

    @functools.cached_property
    def record(self) -> dict[str, Any]:
        return self.run.record

    @functools.cached_property
    def rounds(self) -> pa.Table:
        return self.run.rounds

    @property
    def is_analytics(self) -> bool:
        return "analytics" in self.record["task"] or "groups" in self.rounds.column_names

    def has(self, column: str) -> bool:
        return bool(len(self.values(column)) and not np.isnan(self.values(column)).all())

    def values(self, column: str) -> np.ndarray:
        """A column of `rounds/` as floats, with NaN where a round has no value."""
        if column not in self.rounds.column_names:
            return np.full(self.rounds.num_rows, np.nan)
        return self.rounds[column].cast(pa.float64(), safe=False).to_numpy()

    def total(self, column: str) -> float:
        return float(np.nansum(self.values(column)))

    def last(self, column: str) -> tuple[float | None, int]:
        """The latest value, and its round."""
        filled = np.flatnonzero(~np.isnan(values := self.values(column)))
        if not len(filled):
            return None, 0
        return float(values[filled[-1]]), int(self.values("round")[filled[-1]])

    @property
    def last_round(self) -> int:
        return self.last("round")[1]

    @functools.cached_property
    def measurements(self) -> list[str]:
        """The columns of `rounds/` that the task's model, plan, query or stages added."""
        return [
            field.name
            for field in self.rounds.schema
            if pa.types.is_floating(field.type) or pa.types.is_integer(field.type)
            if field.name not in (*BOOKKEEPING, *ROUND_COLUMNS) and self.has(field.name)
            if not self._is_repeat(field.name)
        ]

    @functools.cached_property
    def metrics(self) -> list[str]:
        """The measurements that score the model, without `eval_`."""
        names = [name for name in self.measurements if not name.endswith((CLIENT_MEAN, NON_FINITE))]
        if "model" in self.record["task"]:  # Its stages add columns of their own.
            twins = {
                name.removesuffix(CLIENT_MEAN) for name in self.measurements if name not in names
            }
            names = [n for n in names if n.startswith(EVAL) or n in twins or is_headline(n)]
        plain = dict.fromkeys(name.removeprefix(EVAL) for name in names)
        return sorted(plain, key=lambda name: not is_headline(name))

    def _is_repeat(self, name: str) -> bool:
        """A plan's metric `a/b` is also given as `b`."""
        short = self.values(short_name(name))
        return "/" in name and np.array_equal(self.values(name), short, equal_nan=True)

    def score(self, metric: str) -> str:
        """The column that tells best how good the model is: the evaluation's, if there is one."""
        return EVAL + metric if self.has(EVAL + metric) else metric

    @property
    def evaluated_on(self) -> str:
        evaluation = self.record["task"].get("evaluation", {})
        if "files" in evaluation:
            return "test set"
        return "held-out clients" if "held_out_clients" in evaluation else "evaluation"

    def columns_of(self, table: str) -> list[str]:
        for path in tables.parts(files.join(self.run.folder, table))[:1]:
            with files.open_read(path) as file:
                return pq.read_schema(file).names
        return []

    @functools.cached_property
    def settings(self) -> dict[str, str]:
        """The task, by dotted key."""
        return _flatten(self.record["task"])


def open_views(folders: Sequence[str]) -> list[View]:
    """Names each run by the part of its path that tells it from the others."""
    parents = zip(*(folder.split("/")[:-1] for folder in folders), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, parents)))
    return [
        View(Run(folder), "/".join(folder.split("/")[shared:]), charts.color(index))
        for index, folder in enumerate(folders)
    ]


def differing_keys(views: Sequence[View]) -> list[str]:
    keys = dict.fromkeys(key for view in views for key in view.settings)
    keys.pop("thresholds", None)
    return [key for key in keys if len({view.settings.get(key) for view in views}) > 1]


def all_metrics(views: Sequence[View]) -> list[str]:
    return list(dict.fromkeys(name for view in views for name in view.metrics))


def titled(title: str, view: View, views: Sequence[View]) -> str:
    return f"{title}: {view.name}" if len(views) > 1 else title


def prefixed(text: str, view: View, views: Sequence[View]) -> str:
    return f"{view.name}: {text}" if len(views) > 1 else text


def _flatten(mapping: dict[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in mapping.items():
        if isinstance(value, dict) and value:
            flat |= _flatten(value, f"{prefix}{key}.")
        else:
            value = value[0] if isinstance(value, list) and len(value) == 1 else value
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            flat[prefix + key] = text
    return flat
