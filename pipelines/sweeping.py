"""Runs a grid or list of settings, times seeds, as one Beam pipeline."""

import json
import logging
import os
import secrets
import uuid
from collections.abc import Sequence

import apache_beam as beam

from fedbeam.core import files
from fedbeam.core.contracts import tables, trial_cache
from fedbeam.core.contracts.names import SWEEP_FILE
from fedbeam.core.contracts.resolved_task import ResolvedTask
from fedbeam.core.errors import InputError, RunError
from fedbeam.core.processes import interrupts
from fedbeam.core.report import comparison
from fedbeam.core.results import ownership
from fedbeam.core.results.record import FORMAT_VERSION, to_json
from fedbeam.core.results.run import Run
from fedbeam.core.rounds.job import Job
from fedbeam.core.stores.store import Store
from fedbeam.core.task import yaml_proto
from fedbeam.core.task.checks import data_keys
from fedbeam.core.task.reading import Overrides, TaskSource, load_task, parse_overrides
from fedbeam.core.task.sweeps import Trial, digest, expand
from fedbeam.pipelines.launch import thresholds
from fedbeam.pipelines.launch.prepare import prepared
from fedbeam.pipelines.runners.beam_runner import BeamRunner
from fedbeam.pipelines.simulating import checked_task, stopping_jobs
from fedbeam.protos.task_pb2 import Task
from fedbeam.transforms.trials import RunTrials

_log = logging.getLogger(__name__)


def sweep(
    task: TaskSource,
    output: str | os.PathLike[str],
    overrides: Overrides = (),
    beam_flags: Sequence[str] = (),
) -> comparison.SweepResult:
    """Runs the trials of the task's `sweep` that the folder lacks, and compares them all.

    Raises RunError only if no trial finishes.
    """
    base, folder = load_task(task, overrides), files.absolute(output)
    runner = BeamRunner(beam_flags, folder)
    if not base.HasField("sweep"):
        raise InputError("the task has no sweep: give sweep.grid, sweep.settings or sweep.repeats")
    with ownership.exclusive(folder):
        seed = _first_seed(base, folder)
        trials = expand(base.sweep, seed)
        fixed = {**parse_overrides(overrides), "sweep": None}
        tasks = [checked_task(task, fixed | t.setting | {"seed": t.seed}) for t in trials]
        listed = [{"name": t.name, "setting": t.setting, "seed": t.seed} for t in trials]
        record = {"format_version": FORMAT_VERSION, "seed": seed, "trials": listed}
        files.write(files.join(folder, SWEEP_FILE), to_json(record).encode())

        held: dict[str, Store] = {}
        token, pairs = uuid.uuid4().hex, zip(trials, tasks, strict=True)
        try:
            jobs = [_prepare(*pair, folder, runner, token, held) for pair in pairs]
            _run_all(sorted(filter(None, jobs), key=lambda job: job.store), len(trials), runner)
        finally:
            trial_cache.clear()
        runs = [Run(files.join(folder, "trials", trial.name)) for trial in trials]
        for each, run in zip(tasks, runs, strict=True):
            thresholds.record_verdicts(each.settings, run)
        table = comparison.compare(trials, runs)
        tables.write_part(files.join(folder, "comparison", "part-0.parquet"), table)
    if table["failed"].equals(table["trials"]):
        raise RunError(f"every trial failed; the first: {table['failure'][0]}")
    return comparison.SweepResult(folder, table, runs)


def _first_seed(task: Task, folder: str) -> int:
    path, drawn = files.join(folder, SWEEP_FILE), secrets.randbits(32)
    if files.stat(path):
        drawn = json.loads(files.read(path))["seed"]
    elif ownership.open_record(folder).fields or files.walk(files.join(folder, "comparison")):
        raise InputError(f"{folder} holds other results: choose another output folder")
    return task.seed if task.HasField("seed") else drawn


def _prepare(
    trial: Trial,
    resolved: ResolvedTask,
    folder: str,
    runner: BeamRunner,
    token: str,
    held: dict[str, Store],
) -> Job | None:
    """Trials whose clients are the same share a store.

    It is added to `held`, or a later trial's edition in the same folder would delete it.
    """
    task = resolved.settings
    is_random = data_keys.has_random_partition(task.data)
    sharding = [yaml_proto.to_mapping(m) for m in (task.data, task.options.distribute_options)]
    key = digest([sharding, list(task.evaluation.files), is_random and task.seed])
    if is_random and task.data.files:
        task.data.ClearField("store")  # One store cannot hold the partitions of several seeds.
    where, stores = files.join(folder, "trials", trial.name), files.join(folder, "stores", key)
    try:
        with prepared(resolved, where, runner, stores=stores, sweep=token) as job:
            if job and job.store not in held:
                held[job.store] = Store(job.store)
            return job
    except InputError as error:
        raise InputError(f"with {trial.label or 'seed ' + str(trial.seed)}: {error}") from error


def _run_all(jobs: list[Job], total: int, runner: BeamRunner) -> None:
    _log.info("Running %d of %d trials", len(jobs), total)
    with stopping_jobs(jobs, runner) as signals:
        if jobs:
            runner.run("sweep", lambda p: p | beam.Create(jobs, reshuffle=False) | RunTrials())
    if signals:
        raise interrupts.Interrupted(signals[0], "stopped; the same command continues the sweep")
