"""The steps of a round whose blocks are spread over workers, each as one function call.

Results pass between the steps pickled, so that a process which only carries them need not import
TensorFlow to read them.
"""

import pickle
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbeam.core.contracts.computation import Block, BlockResult, Tensors
from fedbeam.core.errors import InputError
from fedbeam.core.rounds import driver, merging
from fedbeam.core.rounds.job import Job
from fedbeam.core.training import client_state
from fedbeam.protos.fl_runner_pb2 import FLRunnerResult


def run_block(
    job: Job, evaluates: bool, download: Tensors, block: Block, count: driver.Counter
) -> bytes:
    # A shuffle lies between the round before and this block, so that round is not retried now.
    if block.index == 0 and not evaluates and client_state.deletion_is_due(download):
        driver.drop_stale_files(job, download)
    result = job.simulation().phase(evaluates).run(download, block)
    if not evaluates:
        count(result.outcomes.totals())
    return pickle.dumps(result)


def merge_group(job: Job, evaluates: bool, results: Sequence[bytes]) -> bytes:
    """Merges the results of neighbouring blocks, in the order given."""
    return pickle.dumps(_merged(job, evaluates, results))


def advance(
    job: Job, evaluates: bool, state: driver.DriverState, groups: Sequence[bytes]
) -> driver.DriverState:
    """Merges the groups, and takes the server's step."""
    return driver.advance(job, state, _merged(job, evaluates, groups))


def _merged(job: Job, evaluates: bool, results: Iterable[bytes]) -> BlockResult:
    return merging.merge_in_order(job.simulation().phase(evaluates), map(pickle.loads, results))


def run_clients(
    job: Job, ids: Sequence[str | int], count: driver.Counter
) -> list[tuple[str, FLRunnerResult, dict[str, float]]]:
    """Each client's id, outcome and metrics, from the job's last checkpoint. Commits nothing."""
    simulation, state = job.simulation(), driver.committed_state(job)
    known, phase = simulation.clients.population.ids, simulation.computation.training
    positions = pc.index_in(pa.array(map(str, ids), known.type), known)
    if positions.null_count:
        raise InputError(f"there is no client {ids[positions.to_pylist().index(None)]!r}")
    download = phase.broadcast(state.server, state.round + 1)
    results = []
    for index, clients in enumerate(phase.cut(np.sort(positions.to_numpy().astype(np.int64)))):
        outcomes = phase.run(download, Block(state.round + 1, index, clients)).outcomes
        count(outcomes.totals())
        for row, client_id in enumerate(known.take(outcomes.clients).to_pylist()):
            metrics = {name: float(values[row]) for name, values in outcomes.metrics.items()}
            results.append((client_id, outcomes.result(row), metrics))
    return results
