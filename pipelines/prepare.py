"""From a task to a Job: check it, shard the data, fit the preprocessing and claim the folder."""

import contextlib
import dataclasses
import datetime
import importlib.metadata
import itertools
import logging
import platform
import secrets
import uuid
from collections.abc import Iterator
from typing import Any

from fedbeam.core import files, user_code
from fedbeam.core.errors import InputError
from fedbeam.core.results import ownership
from fedbeam.core.results.record import PENDING, Record
from fedbeam.core.rounds.job import Job, computation_module, kind_of, split_clients
from fedbeam.core.rounds.simulation import Simulation
from fedbeam.core.stores.store import Store
from fedbeam.core.task import identity, yaml_proto
from fedbeam.pipelines import checks, sharding
from fedbeam.pipelines.runner import Runner
from fedbeam.protos.task_pb2 import Task

_log = logging.getLogger(__name__)
_LIBRARIES = ("fedbeam", "apache-beam", "tensorflow", "keras", "numpy", "pyarrow")


@contextlib.contextmanager
def prepared(
    task: Task, folder: str, runner: Runner, even_finished: bool = False, stores: str = ""
) -> Iterator[Job | None]:
    """Yields a Job that owns the folder, or None where the run there is already finished.

    Stores are kept in the folder, unless the task or `stores` names another.
    """
    if runner.dataflow:
        runner.dataflow.check_task(task)
        runner.dataflow.join()
    with ownership.exclusive(folder):
        record = ownership.open_record(folder)
        resumes = record.fields.get("round", 0) > 0
        if not task.HasField("seed"):
            task.seed = record.fields.get("seed", secrets.randbits(32))
        now: dict[str, Any] = {"task": identity.task_identity(task)}
        if resumes:
            _refuse_changes(record, "task", now)
            _refuse_fewer_rounds(record, task)
        else:
            computation_module(task)  # Loads TensorFlow, quietly, before the checks need it.
            checks.check_before_sharding(task)
        store, test_store = _stores(task, stores or folder, runner)  # Held, they stay on disk.
        held = {"data": store, "evaluation": test_store}
        now["data"] = {
            name: identity.data_identity(each.source) for name, each in held.items() if each
        }
        if resumes:
            _refuse_changes(record, "data", now)
            if _is_finished(record, task) and not even_finished:
                record.publish()
                yield None
                return
            _log.info("Resuming after round %d", record["round"])
        if runner.dataflow:
            runner.dataflow.stage_inputs(task)
        job = Job(
            task,
            folder,
            launch=uuid.uuid4().hex,
            store=store.path,
            test_store=test_store.path if test_store else "",
            encoder=_encoder(task, store, test_store, folder, runner, resumes),
            notes=record["notes"] if resumes else {},
            objects=_objects(task) if runner.has_worker_processes else {},
            module_folders=tuple(user_code.folders),
        )
        try:
            simulation = job.simulation()
            checks.check_metric_names(simulation)
            _claim(record, job, simulation, now, resumes)
            yield dataclasses.replace(job, notes=simulation.computation.notes)
        finally:
            job.release()


def _refuse_changes(record: Record, part: str, now: dict[str, Any]) -> None:
    changes = list(itertools.islice(identity.differences(record["identity"][part], now[part]), 4))
    if changes:
        raise InputError(
            f"{record.folder} holds a run whose {part} differs: {'; '.join(changes)}. "
            "Choose another output folder, or undo the change to continue that run"
        )


def _refuse_fewer_rounds(record: Record, task: Task) -> None:
    if task.training.rounds < record["round"]:
        raise InputError(
            f"{record.folder} holds a run that has done {record['round']} rounds, and "
            f"training.rounds is {task.training.rounds}: choose another output folder"
        )


def _is_finished(record: Record, task: Task) -> bool:
    ended = record["round"] == task.training.rounds or record["stopped"]
    return record["status"] == "finished" and bool(ended)


def _stores(task: Task, folder: str, runner: Runner) -> tuple[Store, Store | None]:
    store = sharding.ensure_store(
        task.data,
        task.options.distribute_options,
        task.seed,
        files.join(folder, "store"),
        runner,
        checks.selectors(task),
    )
    if not task.evaluation.files:
        return store, None
    where = files.join(folder, "test-store")
    return store, sharding.ensure_test_store(list(task.evaluation.files), task.data, where, runner)


def _encoder(
    task: Task, store: Store, test_store: Store | None, folder: str, runner: Runner, resumes: bool
) -> str:
    """The fitted preprocessing of a Keras task. A resumed run keeps the one it began with."""
    if not resumes:
        checks.check_stores(task, store, test_store)
    if kind_of(task) != "training":
        return ""
    path = files.join(folder, "encoder.json")
    if resumes and not task.model.preprocess:
        return files.read(path).decode()
    from fedbeam.pipelines.fitting import fit_encoder

    encoder = fit_encoder(task, store, split_clients(task, store)[0], runner)
    if test_store:
        checks.check_test_set(encoder, test_store, runner)
    files.write(path, encoder.encode())
    return encoder


def _objects(task: Task) -> dict[str, Any]:
    return {
        value: user_code.load(value, key)
        for key, message, field in yaml_proto.walk(task)
        if yaml_proto.rule_of(field).code
        for value in yaml_proto.values_of(message, field)
        if user_code.is_object(value)
    }


def _claim(
    record: Record, job: Job, simulation: Simulation, now: dict[str, Any], resumes: bool
) -> None:
    """Names this launch in run.json, which shuts out any other, and clears what they left."""
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    versions["python"] = platform.python_version()
    if resumes and (changes := list(identity.differences(record["versions"], versions))):
        _log.warning("The last bits may differ from an unbroken run's: %s", "; ".join(changes))
    start: dict[str, Any] = {
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "round": 0,
        "checkpoints": [],
        "interim": False,
        "contributed": False,
        "stopped": "",
    }
    privacy = simulation.computation.notes.get("privacy")
    if ledger := simulation.ledger:
        _log.info("%s", ledger.assumptions)
        names = ("noise_multiplier", "delta", "assumptions")
        privacy = {name: getattr(ledger, name) for name in names}
    record.save(
        status="running",
        message="",
        **({} if resumes else start),
        seed=job.task.seed,
        task=yaml_proto.to_mapping(job.task),
        versions=versions,
        store=job.store,
        test_store=job.test_store,
        module_folders=user_code.folders,
        notes=simulation.computation.notes,
        privacy=privacy,
        thresholds=[],
        launch=job.launch,
        identity=now,
    )
    record.publish()
    files.delete_folder(files.join(job.folder, PENDING))
