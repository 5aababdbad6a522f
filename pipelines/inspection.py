"""Explains a plan, a store, a run or a sweep."""

import os
from typing import Any

from fedbeam.core import files
from fedbeam.core.errors import InputError
from fedbeam.core.results import record, tables
from fedbeam.core.results.run import Run
from fedbeam.core.results.summary import summarize
from fedbeam.core.sweeps import comparison


def inspect(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A description in plain JSON values. It never loads TensorFlow."""
    path = files.absolute(path)
    if files.stat(path):
        from fedbeam.core.plans.describe import describe_plan

        return describe_plan(path)
    if files.stat(files.join(path, record.NAME)):
        run = Run(path)
        details = run.record
        return summarize(run) | {name: details[name] for name in ("checkpoints", "notes", "task")}
    if files.stat(files.join(path, comparison.NAME)):
        rows = tables.read_table(files.join(path, "comparison")).to_pylist()
        return {"folder": path, "comparison": rows}
    if not files.walk(path):
        raise InputError(f"there is no plan, store, run or sweep at {path}")
    from fedbeam.core.stores.store import Store

    return Store(path).describe()
