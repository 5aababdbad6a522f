"""`fedbeam shard`: splits a task's data into a store that many runs can use."""

import os
from collections.abc import Sequence

from fedbeam.core import files
from fedbeam.core.contracts.resolved_task import ResolvedTask
from fedbeam.core.errors import InputError
from fedbeam.core.processes import guest
from fedbeam.core.stores.store import Store
from fedbeam.core.task import resolving
from fedbeam.core.task.bundling import bundle_code
from fedbeam.core.task.reading import Overrides, TaskSource, read_task
from fedbeam.core.user_code import Bundle
from fedbeam.protos.task_pb2 import Task


def shard(
    task: TaskSource,
    output: str | os.PathLike[str] | None = None,
    overrides: Overrides = (),
    beam_flags: Sequence[str] = (),
) -> Store:
    """Splits a task's data into clients, as a store that runs can name as `data.store`.

    Args:
        task: As for `simulate`. Only its `data` need be complete.
        output: The store's folder; by default, `data.store`.
        overrides: As for `simulate`.
        beam_flags: As for `simulate`.

    Returns:
        The store. One that is already there, of the same files and settings, is reused.
    """
    loaded = read_task(task, overrides)
    data = loaded.settings.data
    if output:
        data.store = files.absolute(output)
    if not data.store:
        raise InputError("say where the store goes: give --output, or set data.store")
    resolved = resolving.checked_for_sharding(loaded.settings)
    code = bundle_code([Task(data=data)], loaded.folder)
    return Store(guest.call(_shard, resolved, code, list(beam_flags)))


def _shard(task: ResolvedTask, code: Bundle, beam_flags: list[str]) -> str:
    from fedbeam.pipelines.launch import store_building
    from fedbeam.pipelines.runners.beam_runner import BeamRunner

    runner = BeamRunner(beam_flags, task.settings.data.store)
    if runner.dataflow:
        runner.dataflow.check_task(task.settings)
        runner.dataflow.join()
    with code.installed():
        return store_building.ensure_store(task, task.settings.data.store, runner).path
