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
from fedbeam.core.contracts import names
from fedbeam.core.contracts.resolved_task import EvaluationSet, ResolvedTask, TaskKind
from fedbeam.core.errors import InputError
from fedbeam.core.programs import runtime
from fedbeam.core.results import ownership
from fedbeam.core.results.record import PENDING, Record
from fedbeam.core.rounds.job import Job
from fedbeam.core.rounds.simulation import Simulation
from fedbeam.core.stores.store import Store
from fedbeam.core.task import identity, yaml_proto
from fedbeam.core.task.bundling import code_references
from fedbeam.pipelines.launch import preflight, store_building
from fedbeam.pipelines.launch.earlier_stores import EarlierStores
from fedbeam.pipelines.runners.beam_runner import BeamRunner
from fedbeam.protos.task_pb2 import Task

_log = logging.getLogger(__name__)
_LIBRARIES = ("fedbeam", "apache-beam", "tensorflow", "keras", "numpy", "pyarrow")


@contextlib.contextmanager
def prepared(
    resolved: ResolvedTask,
    folder: str,
    runner: BeamRunner,
    even_finished: bool = False,
    stores: str = "",
    sweep: str = "",
) -> Iterator[Job | None]:
    """Yields a Job that owns the folder, or None where the run there is already finished.

    Stores are kept in the folder, unless the task or `stores` names another.
    """
    task = resolved.settings
    if runner.dataflow:
        runner.dataflow.check_task(task)
        runner.dataflow.join()
    with ownership.exclusive(folder):
        record = ownership.open_record(folder)
        resumes = record.fields.get("round", 0) > 0
        earlier = EarlierStores(record, stores or folder, task.data.store)
        if not task.HasField("seed"):
            task.seed = record.fields.get("seed", secrets.randbits(32))
        now: dict[str, Any] = {"task": identity.task_identity(task)}
        if resumes:
            _refuse_changes(record, "task", now)
            _refuse_fewer_rounds(record, task)
        store, test_store = _stores(resolved, stores or folder, runner, resumes)
        held = {"data": store, "evaluation": test_store}  # Held, they stay on disk.
        now["rules"] = earlier.check(held)
        now["data"] = {
            name: identity.data_identity(each.source) for name, each in held.items() if each
        }
        if resumes:
            _refuse_changes(record, "data", now)
            if _is_finished(record, task) and not even_finished:
                record.publish()
                yield None
                return
            _log.info("Resuming after round %d", record.fields["round"])
        if runner.dataflow:
            runner.dataflow.stage_inputs(task)
        job = Job(
            resolved,
            folder,
            launch=uuid.uuid4().hex,
            store=store.path,
            test_store=test_store.path if test_store else "",
            notes=record.fields["notes"] if resumes else {},
            code=_code(task, runner),
            sweep=sweep,
        )
        try:
            # A resumed run keeps the encoder that it began with, unless that names users' code.
            if resolved.kind is TaskKind.KERAS and (task.model.preprocess or not resumes):
                _write_encoder(job, store, test_store, runner)
            simulation = job.simulation()
            preflight.check_metric_names(simulation)
            _claim(record, job, simulation, now, resumes)
            yield dataclasses.replace(
                job, notes=simulation.computation.notes, last_round=simulation.last_round
            )
        finally:
            job.release()


def _refuse_changes(record: Record, part: str, now: dict[str, Any]) -> None:
    changes = list(
        itertools.islice(identity.differences(record.fields["identity"][part], now[part]), 4)
    )
    if changes:
        raise InputError(
            f"{record.folder} holds a run whose {part} differs: {'; '.join(changes)}. "
            "Choose another output folder, or undo the change to continue that run"
        )


def _refuse_fewer_rounds(record: Record, task: Task) -> None:
    if task.training.rounds < record.fields["round"]:
        raise InputError(
            f"{record.folder} holds a run that has done {record.fields['round']} rounds, and "
            f"training.rounds is {task.training.rounds}: choose another output folder"
        )


def _is_finished(record: Record, task: Task) -> bool:
    ended = record.fields["round"] == task.training.rounds or record.fields["stopped"]
    return record.fields["status"] == "finished" and bool(ended)


def _stores(
    task: ResolvedTask, home: str, runner: BeamRunner, resumes: bool
) -> tuple[Store, Store | None]:
    """The store and any test store, in `home`. A new run's task is checked against them."""
    settings = task.settings
    columns_checked = resumes or preflight.check_before_sharding(task)
    store = store_building.ensure_store(task, files.join(home, names.STORE), runner)
    if not columns_checked:
        preflight.check_columns(task, store.schema)
    if task.evaluation_set is not EvaluationSet.TEST_FILES:
        return store, None
    test_store = store_building.ensure_test_store(
        settings, store, files.join(home, names.TEST_STORE), runner
    )
    if not resumes:
        preflight.check_test_columns(task, test_store)
    return store, test_store


def _write_encoder(job: Job, store: Store, test_store: Store | None, runner: BeamRunner) -> None:
    runtime.load_tensorflow(job.task.settings.options)
    from fedbeam.pipelines.launch.fitting import fit_encoder

    encoder = fit_encoder(job.task.settings, store, job.clients().training, runner)
    if test_store:
        preflight.check_test_set(encoder, test_store, job.code, runner)
    files.write(files.join(job.folder, names.ENCODER_FILE), encoder.encode())


def _code(task: Task, runner: BeamRunner) -> user_code.Bundle:
    """What the rounds' workers need. The provider has been read by then."""
    if not runner.has_worker_processes:
        return user_code.Bundle.of()
    references = [name for _, name in code_references(task) if name != task.data.provider]
    return user_code.Bundle.of([*references, *user_code.keras_registry()])


def _claim(
    record: Record, job: Job, simulation: Simulation, now: dict[str, Any], resumes: bool
) -> None:
    """Names this launch in run.json, which shuts out any other, and clears what they left."""
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    versions["python"] = platform.python_version()
    if resumes and (changes := list(identity.differences(record.fields["versions"], versions))):
        _log.warning("The last bits may differ from an unbroken run's: %s", "; ".join(changes))
    start: dict[str, Any] = {
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "round": 0,
        "checkpoints": [],
        "interim": False,
        "contributed": False,
        "stopped": "",
    }
    privacy = None
    if assumptions := simulation.computation.privacy_assumptions:
        privacy = {"assumptions": assumptions}
    if ledger := simulation.ledger:
        _log.info("%s", ledger.assumptions)
        keys = ("noise_multiplier", "delta", "assumptions")
        privacy = {key: getattr(ledger, key) for key in keys}
    record.save(
        status="running",
        message="",
        **({} if resumes else start),
        seed=job.task.settings.seed,
        task=yaml_proto.to_mapping(job.task.settings),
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
