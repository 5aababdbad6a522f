"""A user's own sampler: a function from `Candidates` to the positions of those it selects."""

import dataclasses
import functools

import numpy as np

from fedbeam.core import user_code
from fedbeam.core.contracts.population import Population
from fedbeam.core.errors import InputError
from fedbeam.core.sampling.fleet.race import Fate
from fedbeam.core.sampling.history import token
from fedbeam.core.sampling.pool import Pool
from fedbeam.core.sampling.samplers import Sampler
from fedbeam.protos.task_training_pb2 import Training

KEY = "training.sampler"


@dataclasses.dataclass(frozen=True)
class Candidates:
    """The clients that a user's sampler may select from in one round. There is at least one.

    A sampler returns the positions of those that it selects:

        def longest_waiting(candidates):
            return np.argsort(candidates.last_rounds, kind="stable")[: candidates.size]

    It must depend on nothing else, as a round can be repeated, resumed or run elsewhere. The
    properties are arrays with an element for each candidate.

    Attributes:
        round: The round, counted from 1.
        time: The virtual clock, in seconds.
        size: `training.clients_per_round`, but no more than there are candidates.
        rng: This round's random generator, from the task's seed.
    """

    round: int
    time: float
    size: int
    rng: np.random.Generator
    _clients: np.ndarray
    _pool: Pool
    _population: Population

    def __len__(self) -> int:
        return len(self._clients)

    @functools.cached_property
    def ids(self) -> np.ndarray:
        """Each candidate's client id."""
        return self._population.ids.take(self._clients).to_numpy(zero_copy_only=False)

    @functools.cached_property
    def example_counts(self) -> np.ndarray:
        """How many examples each candidate holds."""
        return self._population.counts[self._clients]

    @functools.cached_property
    def participations(self) -> np.ndarray:
        """How many rounds have used each one's report."""
        return self._pool.history.column("participations", self._clients)

    @functools.cached_property
    def last_rounds(self) -> np.ndarray:
        """The round in which each was last selected, or 0."""
        return self._pool.history.column("last_round", self._clients)

    @functools.cached_property
    def retry_tokens(self) -> np.ndarray:
        """The token that each was given after its last turn, or "" before its first."""
        last_fates = self._pool.history.column("last_fate", self._clients)
        # Few pairs of a round and a fate occur, so each token is formatted once.
        distinct, inverse = np.unique(
            self.last_rounds * len(Fate) + last_fates, return_inverse=True
        )
        pairs = (divmod(code, len(Fate)) for code in distinct.tolist())
        tokens = [token(round, fate) if round else "" for round, fate in pairs]
        return np.array(tokens)[inverse]


def _check_positions(answer: object, count: int, place: str) -> np.ndarray:
    wanted = f"it must return distinct positions among the {count} candidates, from 0"
    try:
        positions = np.asarray(answer)
    except ValueError:  # Ragged.
        positions = np.asarray(None)
    if positions.ndim != 1 or (positions.size and positions.dtype.kind not in "iu"):
        raise InputError(f"{place} returned {answer!r:.60}; {wanted}")
    positions = np.sort(positions.astype(np.int64))
    outside = positions[(positions < 0) | (positions >= count)]
    if len(outside):
        raise InputError(f"{place} returned {outside[0]}; {wanted}")
    repeated = positions[1:][np.diff(positions) == 0]
    if len(repeated):
        raise InputError(f"{place} returned {repeated[0]} more than once; {wanted}")
    return positions


def custom_sampler(training: Training, population: Population) -> Sampler:
    choose = user_code.load(training.sampler, KEY)
    if not callable(choose):
        raise InputError(f"{KEY}: {training.sampler} must be a function of the candidates")

    def sample(pool: Pool, rng: np.random.Generator) -> np.ndarray:
        clients = pool.admitted()
        if not len(clients):
            return clients
        size = min(training.clients_per_round or len(clients), len(clients))
        place = f"{KEY}: in round {pool.round}, {training.sampler}"
        try:
            answer = choose(Candidates(pool.round, pool.time, size, rng, clients, pool, population))
        except Exception as error:
            raise InputError(f"{place} raised {type(error).__name__}: {error}") from error
        return clients[_check_positions(answer, len(clients), place)]

    return sample
