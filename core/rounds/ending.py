"""How a launch ends: finished, interrupted or failed."""

import contextlib
from collections.abc import Iterator

from fedbeam.core import files
from fedbeam.core.contracts.resolved_task import TaskKind
from fedbeam.core.errors import FedbeamError, RunError
from fedbeam.core.results.record import PENDING, Record, Status
from fedbeam.core.results.run import Run
from fedbeam.core.results.summary import commonest_failure
from fedbeam.core.rounds import driver
from fedbeam.core.rounds.job import Job


@contextlib.contextmanager
def recording_failure(job: Job) -> Iterator[None]:
    """Notes in run.json why the block ended early, where that can still be written."""
    try:
        yield
    except BaseException as error:
        status: Status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        with contextlib.suppress(FedbeamError, OSError):  # Taken over, or the disk is full.
            Record.of_launch(job.folder, job.launch).save(status=status, message=str(error))
        raise


def is_over(job: Job, record: Record) -> bool:
    """Whether no round remains. Raises RunError where a worker recorded that the run diverged."""
    if record.fields["status"] == "failed":
        raise RunError(record.fields["message"])
    return record.fields["round"] >= job.last_round or bool(record.fields["stopped"])


def finish(job: Job) -> None:
    """Writes the final product if the last round is committed, and records the status."""
    record = Record.of_launch(job.folder, job.launch)
    if not is_over(job, record):
        record.save(status="interrupted", message=f"stopped after round {record.fields['round']}")
        return
    if not record.fields["contributed"]:
        raise RunError(f"no client contributed to any round: {_why_nobody(job)}")
    state = driver.committed_state(job)
    job.simulation().computation.save(state.server, job.folder)
    message = record.fields["stopped"]
    if not message and state.round < job.task.settings.training.rounds:
        budget = job.task.settings.privacy.max_epsilon
        message = f"another round would pass privacy.max_epsilon, {budget:g}"
    record.save(status="finished", message=message, commit={})
    driver.drop_stale_files(job, state)
    files.delete_folder(files.join(job.folder, PENDING))


def _why_nobody(job: Job) -> str:
    """Why no client contributed."""
    run = Run(job.folder)
    cause = commonest_failure(run)
    if run.metrics.get("abandoned"):
        return "rounds were abandoned with too few reports" + (f" ({cause})" if cause else "")
    if "not finite" in cause and job.task.kind is TaskKind.KERAS:
        return f"{cause}; lower the client's learning rate, or scale the features in model.encode"
    return cause or "every cohort was empty"
