"""Runs whole jobs side by side."""

import logging

import apache_beam as beam

from fedbeam.core import files
from fedbeam.core.errors import FedbeamError
from fedbeam.core.processes import guest
from fedbeam.core.rounds import driver, ending
from fedbeam.core.rounds.job import Job
from fedbeam.transforms.rounds import count_totals

_log = logging.getLogger(__name__)


class RunTrials(beam.PTransform):
    """Runs each Job to its end inside one worker, and emits its folder.

    A trial that fails says why in its run.json, and the others go on.
    """

    def expand(self, jobs: beam.PCollection) -> beam.PCollection:
        return jobs | beam.Reshuffle() | "Run" >> beam.Map(_run_trial)


def _run_trial(job: Job) -> str:
    guest.call(_run_to_end, job, guest.callback(count_totals))
    return job.folder


def _run_to_end(job: Job, count: driver.Counter) -> None:
    name = job.folder.rpartition("/")[2]
    try:
        with ending.recording_failure(job):
            if not files.stat(driver.stop_marker(job)):
                driver.run_here(job, job.last_round, count)
                ending.finish(job)
                _log.info("Trial %s ended", name)
    except FedbeamError as error:
        _log.warning("Trial %s failed: %s", name, error)
    finally:
        job.release()
