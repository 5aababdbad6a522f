"""Rounds as Beam transforms. Each takes the Job that `fedbeam.pipelines.open_job` yields."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from apache_beam.metrics import Metrics

from fedbeam.core.contracts.computation import Block, BlockResult, Tensors
from fedbeam.core.contracts.outcomes import Outcomes
from fedbeam.core.errors import InputError
from fedbeam.core.rounds import driver, merging
from fedbeam.core.rounds.job import Job
from fedbeam.core.rounds.simulation import evaluates_after
from fedbeam.protos.fl_runner_pb2 import FLRunnerResult

_Grouped = tuple[int, Iterable[Any]]

_STEP = -1
"""Sorts the waiting step before the groups of blocks."""


def count_outcomes(outcomes: Outcomes) -> None:
    totals = outcomes.totals()
    for name, column in (
        ("clients", "selected"),
        ("examples", "example_count"),
        ("failures", "failed"),
    ):
        Metrics.counter("fedbeam", name).inc(totals[column])


class RunRoundsInWorker(beam.PTransform):
    """Runs a job up to round `until` inside one DoFn, with blocks on threads.

    Rows and checkpoints are committed to the job's folder. The output is that folder's path.
    """

    def __init__(self, job: Job, until: int | None = None) -> None:
        super().__init__()
        self._job, self._until = job, until or job.task.settings.training.rounds

    def expand(self, pipeline: beam.Pipeline) -> beam.PCollection:
        return (
            pipeline
            | beam.Create([b""], reshuffle=False)
            | "Rounds" >> beam.Map(_run_here, self._job, self._until)
        )


def _run_here(_: bytes, job: Job, until: int) -> str:
    driver.run_here(job, until, count_outcomes)
    return job.folder


class RunRoundsFannedOut(beam.PTransform):
    """Unrolls rounds `first` to `last`, each with its blocks spread over the runner's workers.

    `first` is the round after the job's last commit. Otherwise like RunRoundsInWorker, bit for bit.
    `lanes` is for a runner, such as Dask, on which a job stays as parallel as its first step.
    """

    def __init__(self, job: Job, first: int, last: int, lanes: int = 1) -> None:
        super().__init__()
        self._job, self._first, self._last, self._lanes = job, first, last, lanes

    def expand(self, pipeline: beam.Pipeline) -> beam.PCollection:
        job, last, folder = self._job, self._last, self._job.folder
        lanes = pipeline | beam.Create(range(self._lanes), reshuffle=False)
        step = lanes | "Start" >> beam.FlatMap(_start, job, last)
        for round in range(self._first, last + 1):
            step = step | f"Round {round}" >> _Exchange(job, evaluates=False)
            if evaluates_after(job.task, round, job.simulation().last_round):
                step = step | f"Evaluation {round}" >> _Exchange(job, evaluates=True)
        return step | "End" >> beam.Map(lambda _: folder)


def _start(lane: int, job: Job, until: int) -> list[driver.DriverState]:
    return [] if lane else [driver.start(job, until)]


class _Exchange(beam.PTransform):
    """From one step to the next: scatter the blocks, run them, and merge them in a fixed order."""

    def __init__(self, job: Job, evaluates: bool) -> None:
        super().__init__()
        self._job, self._evaluates = job, evaluates

    def expand(self, step: beam.PCollection) -> beam.PCollection:
        job, evaluates = self._job, self._evaluates
        download = beam.pvalue.AsSingleton(step | "Download" >> beam.Map(_download))
        groups = (
            step
            | "Cut" >> beam.FlatMap(_blocks, evaluates)
            | "Scatter" >> beam.GroupByKey()
            | "Run" >> beam.Map(_run_block, job, evaluates, download)
            | "Gather" >> beam.GroupByKey()
            | "Merge" >> beam.Map(_merge_group, job, evaluates)
        )
        return (
            (step | "Wait" >> beam.Map(_waiting), groups)
            | beam.Flatten()
            | "Join" >> beam.GroupByKey()
            | "Conclude" >> beam.Map(_advance, job, evaluates)
        )


def _download(step: driver.DriverState) -> Tensors:
    return step.exchange.download if step.exchange else {}


def _blocks(step: driver.DriverState, evaluates: bool) -> Iterator[tuple[int, Any]]:
    if step.exchange and step.exchange.evaluates != evaluates:
        raise InputError("RunRoundsFannedOut: `first` must be the round after the last commit")
    blocks = step.exchange.blocks if step.exchange else []
    for block in blocks:
        yield block.index, (block.index // merging.group_size(len(blocks)), block)


def _waiting(step: driver.DriverState) -> tuple[int, Any]:
    if step.exchange:  # The download has its own way to the blocks.
        step = dataclasses.replace(step, exchange=dataclasses.replace(step.exchange, download={}))
    return 0, (_STEP, step)


def _run_block(copies: _Grouped, job: Job, evaluates: bool, download: Tensors) -> tuple[int, Any]:
    group, block = next(iter(copies[1]))
    result = job.simulation().phase(evaluates).run(download, block)
    if not evaluates:
        count_outcomes(result.outcomes)
    return group, (block.index, result)


def _in_order(numbered: Iterable[tuple[int, Any]]) -> list[Any]:
    """A duplicated element counts once."""
    return [value for _, value in sorted(dict(numbered).items())]


def _merge_group(grouped: _Grouped, job: Job, evaluates: bool) -> tuple[int, Any]:
    group, results = grouped
    return 0, (group, merging.merge_in_order(job.simulation().phase(evaluates), _in_order(results)))


def _advance(grouped: _Grouped, job: Job, evaluates: bool) -> driver.DriverState:
    step, *groups = _in_order(grouped[1])
    result = merging.merge_in_order(job.simulation().phase(evaluates), groups)
    return driver.advance(job, step, result)


class RunClients(beam.PTransform):
    """Runs each client id of the input from the job's last checkpoint, and commits nothing.

    Emits `(client_id, FLRunnerResult, metrics)`.
    """

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job

    def expand(self, ids: beam.PCollection) -> beam.PCollection:
        return (
            ids
            | beam.BatchElements(min_batch_size=1000, max_batch_size=1000)
            | "Run" >> beam.FlatMap(_run_clients, self._job)
        )


def _run_clients(
    ids: list[str | int], job: Job
) -> Iterator[tuple[str, FLRunnerResult, dict[str, float]]]:
    simulation, state = job.simulation(), driver.committed_state(job)
    known, phase = simulation.clients.population.ids, simulation.computation.training
    positions = pc.index_in(pa.array(map(str, ids), known.type), known)
    if positions.null_count:
        raise InputError(f"there is no client {ids[positions.to_pylist().index(None)]!r}")
    download = phase.broadcast(state.server, state.round + 1)
    for index, clients in enumerate(phase.cut(np.sort(positions.to_numpy().astype(np.int64)))):
        result: BlockResult = phase.run(download, Block(state.round + 1, index, clients))
        outcomes = result.outcomes
        count_outcomes(outcomes)
        for row, client_id in enumerate(known.take(outcomes.clients).to_pylist()):
            metrics = {name: float(values[row]) for name, values in outcomes.metrics.items()}
            yield client_id, outcomes.result(row), metrics
