"""Explains a plan, a store, a run or a sweep."""

import os
from typing import Any

from fedbeam.core import files
from fedbeam.core.contracts import tables
from fedbeam.core.contracts.names import SWEEP_FILE
from fedbeam.core.errors import InputError
from fedbeam.core.results import record
from fedbeam.core.results.run import Run
from fedbeam.core.results.summary import summarize
from fedbeam.core.stores import folders
from fedbeam.core.stores.store import Store

_TAKES = "`inspect` takes a plan, or the folder of a store, a run or a sweep"


def inspect(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Explains a plan, a store, a run or a sweep. It never loads TensorFlow.

    Args:
        path: A plan's file, or the folder of one of the others.

    Returns:
        A description in plain JSON values.
    """
    path = files.absolute(path)

    def has(name: str) -> bool:
        return files.stat(files.join(path, name)) is not None

    if files.stat(path):
        from fedbeam.core.plans.describe import describe_plan

        try:
            return describe_plan(path)
        except InputError as error:
            raise InputError(f"{error}; {_TAKES}") from error
    if has(record.NAME):  # The outcome comes last, where a terminal keeps it in view.
        run = Run(path)
        details = run.record
        return {name: details[name] for name in ("task", "notes", "checkpoints")} | summarize(run)
    if has(SWEEP_FILE):
        rows = tables.read_table(files.join(path, "comparison")).to_pylist()
        return {"folder": path, "comparison": rows}
    if has(folders.POINTER) or has(folders.MANIFEST):
        return Store(path).describe()
    raise InputError(f"there is nothing to explain at {path}; {_TAKES}")
