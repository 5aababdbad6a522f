"""The main job: run a task to its end, or continue it from its last checkpoint."""

import contextlib
import logging
import os
import signal
from collections.abc import Iterator, Sequence

from fedbeam.core import files
from fedbeam.core.contracts.resolved_task import ResolvedTask
from fedbeam.core.errors import RunError
from fedbeam.core.processes import interrupts
from fedbeam.core.results.record import Record
from fedbeam.core.results.run import Run
from fedbeam.core.rounds import driver, ending
from fedbeam.core.rounds.job import Job
from fedbeam.core.task import resolving
from fedbeam.core.task.reading import Overrides, TaskSource, load_task
from fedbeam.pipelines.launch import placement, thresholds
from fedbeam.pipelines.launch.prepare import prepared
from fedbeam.pipelines.launch.progress import ProgressDisplay
from fedbeam.pipelines.runners.beam_runner import BeamRunner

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
    checked, folder = checked_task(task, overrides), files.absolute(output)
    runner = BeamRunner(beam_flags, folder)
    with _opened(checked, folder, runner) as job:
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
    checked, folder = checked_task(task, overrides), files.absolute(output)
    with _opened(checked, folder, BeamRunner(beam_flags, folder), even_finished=True) as job:
        assert job is not None
        yield job


def checked_task(source: TaskSource, overrides: Overrides) -> ResolvedTask:
    task = resolving.checked(load_task(source, overrides))
    thresholds.check_baselines(task.settings)
    return task


@contextlib.contextmanager
def _opened(
    task: ResolvedTask, folder: str, runner: BeamRunner, even_finished: bool = False
) -> Iterator[Job | None]:
    with prepared(task, folder, runner, even_finished) as job:
        if job:
            with ending.recording_failure(job):
                yield job
                ending.finish(job)
        else:
            _log.info("The run in %s is already finished", folder)
            yield None
        thresholds.record_verdicts(task.settings, Run(folder))


def stopping_jobs(
    jobs: list[Job], runner: BeamRunner
) -> contextlib.AbstractContextManager[list[int]]:
    """On a signal, asks the jobs' workers to commit and stop. Yields the signals received."""

    def ask_to_stop(number: int) -> None:
        if runner.dataflow and number == signal.SIGTERM:  # It is the launcher that must go.
            raise interrupts.Interrupted(number, "the job goes on; the same command picks it up")
        for job in jobs:
            files.write(driver.stop_marker(job), b"")

    return interrupts.deferred(ask_to_stop)


def _run_rounds(job: Job, runner: BeamRunner) -> None:
    record, last = Record.of_launch(job.folder, job.launch), job.simulation().last_round
    where = placement.choose_placement(job, runner)
    record.save(placement=where)
    display = ProgressDisplay(record.fields["round"], last)
    driver.listeners[job.launch] = display.note
    try:
        with stopping_jobs([job], runner) as signals:
            while not ending.is_over(job, record):
                done = record.fields["round"]
                if signals:
                    raise interrupts.Interrupted(
                        signals[0], f"stopped after round {done}; the same command continues"
                    )
                runner.run(
                    "rounds",
                    placement.rounds_transform(job, where, done, runner).__ror__,
                    lambda: display.reach(Record(job.folder).fields["round"]),
                )
                record = Record.of_launch(job.folder, job.launch)
                if record.fields["round"] == done and record.fields["status"] != "failed":
                    raise RunError(f"the runner ended its job without running round {done + 1}")
                if where == "fan_out":
                    driver.drop_stale_files(job, driver.committed_state(job))
                display.reach(record.fields["round"])
    finally:
        del driver.listeners[job.launch]
        display.close()
