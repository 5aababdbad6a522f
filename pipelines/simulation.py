"""The main job: run a task to its end, or continue it from its last checkpoint."""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence

from fedbeam.core import files
from fedbeam.core.errors import FedbeamError, RunError
from fedbeam.core.results.record import PENDING, Record
from fedbeam.core.results.run import Run
from fedbeam.core.results.summary import commonest_failure
from fedbeam.core.rounds import driver
from fedbeam.core.rounds.job import Job
from fedbeam.core.task.consistency import check_consistency
from fedbeam.core.task.loading import Overrides, TaskSource, load_task
from fedbeam.pipelines import interrupts, placement, thresholds
from fedbeam.pipelines.prepare import prepared
from fedbeam.pipelines.progress import ProgressDisplay
from fedbeam.pipelines.runner import Runner
from fedbeam.protos.task_pb2 import Task

_log = logging.getLogger(__name__)


def simulate(
    task: TaskSource,
    output: str | os.PathLike[str],
    overrides: Overrides = (),
    beam_flags: Sequence[str] = (),
) -> Run:
    """Runs a task into a folder, or continues the run that is there.

    Raises InputError for a wrong task or file, and RunError for a run that fails. A missed
    threshold raises nothing: see `run.record["thresholds"]`.
    """
    runner = Runner(beam_flags)
    with _opened(_checked(task, overrides), files.absolute(output), runner) as job:
        if job:
            _run_rounds(job, runner)
    return Run(output)


@contextlib.contextmanager
def open_job(
    task: TaskSource,
    output: str | os.PathLike[str],
    overrides: Overrides = (),
    beam_flags: Sequence[str] = (),
) -> Iterator[Job]:
    """Prepares a run, and yields the Job that the transforms in `fedbeam.transforms` take.

    If your pipelines have run its last round, leaving the block writes the final model.
    """
    checked, runner = _checked(task, overrides), Runner(beam_flags)
    with _opened(checked, files.absolute(output), runner, even_finished=True) as job:
        assert job is not None
        yield job


def _checked(source: TaskSource, overrides: Overrides) -> Task:
    task = load_task(source, overrides)
    check_consistency(task)
    thresholds.check_baselines(task)
    return task


@contextlib.contextmanager
def _opened(
    task: Task, folder: str, runner: Runner, even_finished: bool = False
) -> Iterator[Job | None]:
    with prepared(task, folder, runner, even_finished) as job:
        if job:
            with _recording_failure(job):
                yield job
                _finish(job)
        else:
            _log.info("The run in %s is already finished", folder)
            yield None
        record = Record(folder)
        if record["status"] == "finished":
            verdicts = thresholds.judge(task, Run(folder))
            if verdicts != record["thresholds"]:
                record.save(thresholds=verdicts)


@contextlib.contextmanager
def _recording_failure(job: Job) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        with contextlib.suppress(FedbeamError, OSError):  # Taken over, or the disk is full.
            Record.of_launch(job.folder, job.launch).save(status=status, message=str(error))
        raise


def _is_over(job: Job, record: Record) -> bool:
    if record["status"] == "failed":
        raise RunError(record["message"])
    return record["round"] >= job.simulation().last_round or bool(record["stopped"])


def _run_rounds(job: Job, runner: Runner) -> None:
    record, last = Record.of_launch(job.folder, job.launch), job.simulation().last_round
    where = placement.choose_placement(job, runner)
    record.save(placement=where)
    display = ProgressDisplay(record["round"], last)
    driver.listeners[job.launch] = display.note
    try:
        with interrupts.deferred(lambda: files.write(driver.stop_marker(job), b"")) as signals:
            while not _is_over(job, record):
                done = record["round"]
                if signals:
                    raise interrupts.Interrupted(
                        signals[0], f"stopped after round {done}; the same command continues"
                    )
                runner.run("rounds", placement.rounds_transform(job, where, done).__ror__)
                record = Record.of_launch(job.folder, job.launch)
                if record["round"] == done and record["status"] != "failed":
                    raise RunError(f"the runner ended its job without running round {done + 1}")
                if where == "fan_out":
                    driver.drop_stale_files(job, driver.committed_state(job))
                display.reach(record["round"])
    finally:
        del driver.listeners[job.launch]
        display.close()


def _finish(job: Job) -> None:
    record = Record.of_launch(job.folder, job.launch)
    if not _is_over(job, record):
        record.save(status="interrupted", message=f"stopped after round {record['round']}")
        return
    if not record["contributed"]:
        raise RunError(f"no client contributed to any round: {_why_nobody(Run(job.folder))}")
    state = driver.committed_state(job)
    job.simulation().computation.save(state.server, job.folder)
    message = record["stopped"]
    if not message and state.round < job.task.training.rounds:
        message = f"another round would pass privacy.max_epsilon, {job.task.privacy.max_epsilon:g}"
    record.save(status="finished", message=message, commit={})
    driver.drop_stale_files(job, state)
    files.delete_folder(files.join(job.folder, PENDING))


def _why_nobody(run: Run) -> str:
    cause = commonest_failure(run)
    if run.metrics.get("abandoned"):
        return "rounds were abandoned with too few reports" + (f" ({cause})" if cause else "")
    return cause or "every cohort was empty"
