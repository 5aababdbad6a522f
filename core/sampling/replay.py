"""Cohorts replayed from a JSON file: a list of client-id lists, one a round."""

import collections
import dataclasses
import functools
import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbeam.core import files
from fedbeam.core.errors import InputError
from fedbeam.core.sampling.pool import Pool
from fedbeam.core.sampling.samplers import Sampler
from fedbeam.protos.task_training_pb2 import Training

MAX_BYTES = 1 << 30
SHAPE = 'a list of client-id lists, one a round, such as [["a", "b"], ["b", "c"]]'


@dataclasses.dataclass(frozen=True)
class Cohorts:
    ids: pa.Array
    offsets: np.ndarray
    """Round r has the ids from `offsets[r - 1]` to `offsets[r]`."""


def read_cohorts(training: Training) -> Cohorts:
    """The whole of `training.cohorts`, which must cover the run. A cohort may be empty."""
    info = files.stat(training.cohorts)
    if info is None:
        raise InputError(f"training.cohorts: {training.cohorts} is not a file")
    cohorts = _parse(info)
    rounds = len(cohorts.offsets) - 1
    if rounds < training.rounds:
        raise InputError(
            f"training.cohorts: {info.path} has cohorts for {rounds} rounds, "
            f"but training.rounds is {training.rounds}"
        )
    return cohorts


@functools.lru_cache(maxsize=1)
def _parse(info: files.FileInfo) -> Cohorts:
    place = f"training.cohorts: {info.path}"
    if info.size > MAX_BYTES:
        raise InputError(f"{place} is larger than the limit of {MAX_BYTES >> 30} GiB")
    try:
        # A whole number stands for the id that is written the same way.
        rounds = json.loads(files.read(info.path), parse_int=str)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place} is not JSON ({error}); it must be {SHAPE}") from error
    if not isinstance(rounds, list):
        raise InputError(f"{place} must be {SHAPE}")
    for round, ids in enumerate(rounds, 1):
        if not isinstance(ids, list):
            raise InputError(f"{place}: round {round} is not a list; the file must be {SHAPE}")
        if set(map(type, ids)) - {str}:
            wrong = json.dumps(next(id for id in ids if not isinstance(id, str)))
            raise InputError(f"{place}: round {round} has {wrong:.40}, which is not a client id")
        if len(set(ids)) < len(ids):
            repeated = collections.Counter(ids).most_common(1)[0][0]
            raise InputError(f"{place}: round {round} names client {repeated!r} more than once")
    if not any(rounds):
        raise InputError(f"{place} names no client")
    try:
        lists = pa.array(rounds, pa.large_list(pa.large_string()))
    except UnicodeError as error:
        raise InputError(f"{place} has an id that is not valid text ({error})") from error
    return Cohorts(lists.flatten(), lists.offsets.to_numpy())


def replay(training: Training, ids: pa.Array, clients: np.ndarray) -> Sampler:
    """Returns a sampler that replays the cohorts file.

    `ids` are the whole population's, and `clients` are those that are not held out.
    """
    cohorts = read_cohorts(training)
    found = pc.index_in(cohorts.ids, ids.cast(cohorts.ids.type)).fill_null(-1)
    positions = found.to_numpy().astype(np.int64)
    wrong = np.flatnonzero(~np.isin(positions, clients))
    if len(wrong):
        first = wrong[0]
        cause = (
            f"is not in the data, whose ids look like {ids[:3].to_pylist()}"
            if positions[first] < 0
            else "is held out by evaluation.held_out_clients"
        )
        raise InputError(
            f"training.cohorts: {training.cohorts}: round "
            f"{np.searchsorted(cohorts.offsets, first, 'right')} names client "
            f"{cohorts.ids[first].as_py()!r}, which {cause}"
        )

    def sample(pool: Pool, rng: np.random.Generator) -> np.ndarray:
        return np.sort(positions[cohorts.offsets[pool.round - 1] : cohorts.offsets[pool.round]])

    return sample
