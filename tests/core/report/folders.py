"""Run folders whose every number is known."""

import html.parser
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fedbeam.core.contracts import tables
from fedbeam.core.contracts.outcomes import Outcomes
from fedbeam.core.stores.writing import write_store
from fedbeam.core.task import identity
from fedbeam.protos.fl_runner_pb2 import FLRunnerResult

HOSTILE = "<script>alert(1)</script>"
IDS = ["a", "b", "c", HOSTILE, "e"]


def write(folder, name, table):
    (folder / name).mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(table), folder / name / "part-00000001.parquet")


def make_run(folder, rounds=20, rate=0.1, columns=None, **record):
    """Client i scores (i + 1) / 10, but for the hostile id, at 0.01; client e always fails."""
    store = write_store(
        folder / "store",
        {name: pa.table({"y": ["cat"] * (i + 1) + [HOSTILE]}) for i, name in enumerate(IDS)},
    )
    rows, turns = [], []
    for round in range(1, rounds + 1):
        outcomes = Outcomes.success(np.arange(5), 7, 70, {"accuracy": [0.1, 0.2, 0.3, 0.01, 0]})
        outcomes.fail(4, FLRunnerResult.TENSORFLOW_ERROR, f"example {round}: no <b>label</b>")
        row = {"round": round, "seconds": 0.5, **outcomes.totals(), "upload_bytes": 4000}
        row |= {"download_bytes": 5000, "loss": 1 / round, "accuracy": rate * round / rounds}
        row |= {"eval_accuracy": rate + 0.0123} if round % 10 == 0 else {}
        rows.append(row | {name: step * round for name, step in (columns or {}).items()})
        turns.append((round, outcomes, {}))
    if rounds:
        write(folder, "rounds", tables.rounds_table(rows))
        write(folder, "clients", tables.clients_table(pa.array(IDS), turns))
    task = {
        "seed": 0,
        "model": {"keras": "m.keras"},
        "data": {"partition": {"labels": {"label": "y", "clients": 5}}},
        "training": {"rounds": 20, "client_optimizer": {"learning_rate": rate}},
        "evaluation": {"files": ["test.csv"]},
    }
    fields = {"format_version": 1, "status": "finished", "message": "", "round": rounds, "seed": 0}
    fields |= {"task": task, "store": store.path, "privacy": None, "thresholds": [], "versions": {}}
    fields |= {"identity": {"data": {"data": identity.data_identity(store.source)}}}
    fields |= {"started": "2026-01-01T00:00:00+00:00"}
    (folder / "run.json").write_text(json.dumps(fields | record))
    return folder


class Page(html.parser.HTMLParser):
    """The tags of a page, its text, and its tables and tiles as rows of text."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.rows, self.links, self.text, self._open = set(), [], [], "", ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]
        self._open = tag
        if tag in ("tr", "dt"):
            self.rows.append([])

    def handle_endtag(self, tag):
        self._open = ""

    def handle_data(self, data):
        if self._open not in ("style", "text"):
            self.text += data
        if self._open in ("td", "th", "dt", "strong"):
            self.rows[-1].append(data)
