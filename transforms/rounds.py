"""Rounds as Beam transforms. Each takes the Job that `fedbeam.open_job` yields."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics

from fedbeam.core.contracts.computation import Tensors
from fedbeam.core.errors import InputError
from fedbeam.core.processes import guest
from fedbeam.core.rounds import driver, fan_out, merging
from fedbeam.core.rounds.driver import DriverState
from fedbeam.core.rounds.job import Job
from fedbeam.core.rounds.simulation import evaluates_after
from fedbeam.protos.fl_runner_pb2 import FLRunnerResult

_Numbered = tuple[int, Any]
"""A value, after the number that gives its place in the order of merging."""
_Grouped = tuple[int, Iterable[_Numbered]]

_SERVER = -1
"""The number of the server's state, which sorts it before the groups of blocks."""
_COUNTERS = {"clients": "selected", "examples": "example_count", "failures": "failed"}
"""Beam's counters, each with the column of `rounds/` that it adds up."""


def count_totals(totals: Mapping[str, int]) -> None:
    for counter, column in _COUNTERS.items():
        Metrics.counter("fedbeam", counter).inc(totals[column])


class RunRoundsInWorker(beam.PTransform):
    """Runs a job's rounds inside one DoFn, with the blocks on threads.

    Apply it to a pipeline. Rows and checkpoints are committed to the job's folder, and the output
    is that folder's path.

    Args:
        job: From `fedbeam.open_job`.
        until: The last round to run; by default, the task's last.
    """

    def __init__(self, job: Job, until: int | None = None) -> None:
        super().__init__()
        self._job, self._until = job, until or job.last_round

    def expand(self, pipeline: beam.Pipeline) -> beam.PCollection:
        return (
            pipeline
            | beam.Create([b""], reshuffle=False)
            | "Rounds" >> beam.Map(_run_rounds, self._job, self._until)
        )


def _run_rounds(_: bytes, job: Job, until: int) -> str:
    guest.call(driver.run_here, job, until, guest.callback(count_totals))
    return job.folder


class RunRoundsFannedOut(beam.PTransform):
    """Runs rounds with each one's blocks spread over the runner's workers.

    Otherwise it is like `RunRoundsInWorker`, bit for bit.

    Args:
        job: From `fedbeam.open_job`.
        first: The round after the job's last commit.
        last: The last round to run. Each round adds its steps to the pipeline's graph.
        lanes: The number of elements to start from, for a runner such as Dask on which a job stays
            as parallel as its first step.
    """

    def __init__(self, job: Job, first: int, last: int, lanes: int = 1) -> None:
        super().__init__()
        self._job, self._first, self._last, self._lanes = job, first, last, lanes

    def expand(self, pipeline: beam.Pipeline) -> beam.PCollection:
        job, folder = self._job, self._job.folder
        lanes = pipeline | beam.Create(range(self._lanes), reshuffle=False)
        state = lanes | "Start" >> beam.FlatMap(_start, job, self._last)
        for round in range(self._first, self._last + 1):
            state = state | f"Round {round}" >> _RunExchange(job, evaluates=False)
            if evaluates_after(job.task, round, job.last_round):
                state = state | f"Evaluation {round}" >> _RunExchange(job, evaluates=True)
        return state | "End" >> beam.Map(lambda _: folder)


def _start(lane: int, job: Job, until: int) -> list[DriverState]:
    return [guest.call(driver.start, job, until)] if lane == 0 else []


class _RunExchange(beam.PTransform):
    """From one DriverState to the next: scatters the blocks, runs them and merges them in order."""

    def __init__(self, job: Job, evaluates: bool) -> None:
        super().__init__()
        self._job, self._evaluates = job, evaluates

    def expand(self, state: beam.PCollection) -> beam.PCollection:
        job, evaluates = self._job, self._evaluates
        download = beam.pvalue.AsSingleton(state | "Download" >> beam.Map(_download))
        groups = (
            state
            | "SplitIntoBlocks" >> beam.FlatMap(_blocks, evaluates)
            | "Scatter" >> beam.GroupByKey()
            | "RunClients" >> beam.Map(_run_block, job, evaluates, download)
            | "Gather" >> beam.GroupByKey()
            | "Merge" >> beam.Map(_merge_group, job, evaluates)
        )
        return (
            (state | "KeepServerState" >> beam.Map(_without_download), groups)
            | beam.Flatten()
            | "JoinWithServer" >> beam.GroupByKey()
            | "ServerStep" >> beam.Map(_advance, job, evaluates)
        )


def _download(state: DriverState) -> Tensors:
    return state.exchange.download if state.exchange else {}


def _blocks(state: DriverState, evaluates: bool) -> Iterator[tuple[int, tuple[int, Any]]]:
    """Each block under its own key, with the number of the group that it is merged in."""
    if state.exchange is None:
        return
    if state.exchange.evaluates != evaluates:
        raise InputError("RunRoundsFannedOut: `first` must be the round after the last commit")
    blocks = state.exchange.blocks
    for block in blocks:
        yield block.index, (block.index // merging.group_size(len(blocks)), block)


def _without_download(state: DriverState) -> tuple[int, _Numbered]:
    """The download reaches the blocks as a side input, and need not pass this shuffle."""
    if state.exchange:
        exchange = dataclasses.replace(state.exchange, download={})
        state = dataclasses.replace(state, exchange=exchange)
    return 0, (_SERVER, state)


def _run_block(
    grouped: _Grouped, job: Job, evaluates: bool, download: Tensors
) -> tuple[int, _Numbered]:
    index, copies = grouped
    group, block = next(iter(copies))
    count = guest.callback(count_totals)
    return group, (index, guest.call(fan_out.run_block, job, evaluates, download, block, count))


def _merge_group(grouped: _Grouped, job: Job, evaluates: bool) -> tuple[int, _Numbered]:
    group, results = grouped
    return 0, (group, guest.call(fan_out.merge_group, job, evaluates, _in_order(results)))


def _advance(grouped: _Grouped, job: Job, evaluates: bool) -> DriverState:
    _, parts = grouped
    state, *groups = _in_order(parts)
    return guest.call(fan_out.advance, job, evaluates, state, groups)


def _in_order(numbered: Iterable[_Numbered]) -> list[Any]:
    """An element that the runner has duplicated counts once."""
    return [value for _, value in sorted(dict(numbered).items())]


class RunClients(beam.PTransform):
    """Runs each client id of the input from the job's last checkpoint, and commits nothing.

    Emits `(client_id, FLRunnerResult, metrics)`.

    Args:
        job: From `fedbeam.open_job`.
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
) -> list[tuple[str, FLRunnerResult, dict[str, float]]]:
    return guest.call(fan_out.run_clients, job, ids, guest.callback(count_totals))
