"""Chooses where a round's blocks run, and builds the Beam jobs that run the rounds."""

import apache_beam as beam

from fedbeam.core.rounds.job import Job
from fedbeam.pipelines.runners.beam_runner import BeamRunner
from fedbeam.transforms.rounds import RunRoundsFannedOut, RunRoundsInWorker

# Rough speeds of one core, good only for telling small rounds from large ones.
_FLOPS = 2e10
_SECONDS_PER_CLIENT = 2e-5
_SECONDS_PER_EXAMPLE = 1e-6
_FAN_OUT_SECONDS = 120
"""A round that takes one core less than this gains nothing from a cluster's shuffles."""
_DASK_LANES = 16
_LOCAL_JOB_BYTES = 256 << 20
"""The local runner holds every round's partials until its job ends."""


def choose_placement(job: Job, runner: BeamRunner) -> str:
    task = job.task.settings
    if task.execution.placement != "auto":
        return task.execution.placement
    if not runner.has_worker_processes:
        return "in_worker"
    simulation = job.simulation()
    workload, population = simulation.computation.workload, simulation.clients.population
    per_example = _SECONDS_PER_EXAMPLE + workload.flops_per_example / _FLOPS
    per_client = _SECONDS_PER_CLIENT + workload.examples(population.counts).mean() * per_example
    seconds = simulation.cohort_size * per_client
    return "fan_out" if seconds > _FAN_OUT_SECONDS else "in_worker"


def rounds_transform(job: Job, placement: str, done: int, runner: BeamRunner) -> beam.PTransform:
    """The next job's rounds, after `done` that are committed."""
    if placement == "in_worker":
        return RunRoundsInWorker(job)
    if runner.name == "DaskRunner":  # It would compute a side input again for each later round.
        return RunRoundsFannedOut(job, done + 1, done + 1, lanes=_DASK_LANES)
    count = job.task.settings.execution.rounds_per_job or _rounds_per_job(job, runner)
    return RunRoundsFannedOut(job, done + 1, min(done + count, job.last_round))


def _rounds_per_job(job: Job, runner: BeamRunner) -> int:
    if runner.dataflow:  # Each job takes minutes to start, so it holds all that its graph can.
        from fedbeam.pipelines.runners.dataflow import GRAPH_BYTES, graph_bytes

        empty = graph_bytes(RunRoundsFannedOut(job, 1, 0))
        one_round = graph_bytes(RunRoundsFannedOut(job, 0, 0)) - empty  # With any evaluation.
        task = job.task
        share = (1 + 1 / task.settings.evaluation.every) / 2 if task.evaluates else 1
        return max(1, int((GRAPH_BYTES - empty) / (one_round * share)))
    size = max(1, job.simulation().computation.workload.download_bytes)
    return max(1, min(10, _LOCAL_JOB_BYTES // (30 * size)))
