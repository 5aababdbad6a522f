"""Random partitions. Each is a deal, drawn from the labels' counts alone, that says who gets the
i-th example of each label. So any worker can place its rows, however the files were cut."""

import dataclasses
from typing import Any

import numpy as np

from fedbeam.core import randomness
from fedbeam.core.contracts import arrays
from fedbeam.core.errors import InputError

MAX_LABELS = 100_000
MAX_LABELS_TIMES_CLIENTS = 200_000_000

_MAX_DRAWS = 10_000
_MAX_DRAWN_SHARES = 20_000_000
_FEISTEL_ROUNDS = 6

Shares = list[tuple[np.ndarray, np.ndarray]]
"""For each label: the clients that get some of it, and how many examples each gets."""


@dataclasses.dataclass(frozen=True)
class Deal:
    """All examples stand in one line, by label and shuffled within it, which is cut into hands."""

    totals: np.ndarray
    ends: np.ndarray
    owners: np.ndarray
    seed: int

    def clients(self, labels: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """The client of each example, given its label and how many of that label precede it."""
        keys = randomness.client_bits(labels.astype(np.uint64), self.seed, "partition")
        places = arrays.offsets_of(self.totals)[labels] + permute(ranks, self.totals[labels], keys)
        return self.owners[np.searchsorted(self.ends, places, side="right")]


def draw(kind: str, options: Any, totals: np.ndarray, seed: int) -> Deal:
    """`options` is the message at `data.partition.<kind>`; `totals` has each label's count."""
    key = f"data.partition.{kind}"
    if len(totals) * options.clients > MAX_LABELS_TIMES_CLIENTS:
        raise InputError(
            f"{key}: {len(totals):,} labels times {options.clients:,} clients is over the limit of "
            f"{MAX_LABELS_TIMES_CLIENTS:,}"
        )
    if getattr(options, "min_examples", 0) * options.clients > totals.sum():
        raise InputError(
            f"{key}: {totals.sum():,} examples are too few for {options.clients:,} clients with "
            f"min_examples {options.min_examples:,}"
        )
    share = {"iid": _iid, "uneven": _uneven, "dirichlet": _dirichlet, "labels": _labels}[kind]
    shares = share(options, totals, randomness.stream(seed, "partition", kind))
    owners, counts = map(np.concatenate, zip(*shares, strict=True))
    return Deal(totals, np.cumsum(counts), owners, seed)


def _evenly(total: int, hands: int) -> np.ndarray:
    return total // hands + (np.arange(hands) < total % hands)


def _in_proportion(total: int, weights: np.ndarray) -> np.ndarray:
    running = np.cumsum(weights)
    return np.diff(np.rint(running / running[-1] * total).astype(np.int64), prepend=0)


def _iid(options: Any, totals: np.ndarray, random: np.random.Generator) -> Shares:
    return [(np.arange(options.clients), _evenly(totals[0], options.clients))]


def _uneven(options: Any, totals: np.ndarray, random: np.random.Generator) -> Shares:
    logs = random.normal(0, options.sigma, options.clients)
    spare = totals[0] - options.min_examples * options.clients
    counts = options.min_examples + _in_proportion(spare, np.exp(logs - logs.max()))
    return [(np.arange(options.clients), counts)]


def _dirichlet(options: Any, totals: np.ndarray, random: np.random.Generator) -> Shares:
    """Li et al., "Federated Learning on Non-IID Data Silos" (2022), distribution-based skew.

    Full clients are left out of the draw, where the paper's code zeroes their shares after it.
    The distribution is the same, and the shares can never all be zero.
    """
    draws = int(
        np.clip(_MAX_DRAWN_SHARES // (len(totals) * (options.clients + 200)), 1, _MAX_DRAWS)
    )
    everyone, even = np.arange(options.clients), totals.sum() / options.clients
    for _ in range(draws):
        held, shares = np.zeros(options.clients, np.int64), []
        for total in totals:
            takers = np.flatnonzero(held < even) if options.balance else everyone
            counts = _in_proportion(total, random.dirichlet(np.full(len(takers), options.alpha)))
            held[takers] += counts
            shares.append((takers[counts > 0], counts[counts > 0]))
        if held.min() >= options.min_examples:
            return shares
    raise InputError(
        f"data.partition.dirichlet: none of {draws:,} draws gave every client "
        f"{options.min_examples:,} examples; raise alpha, or lower min_examples or clients"
    )


def _labels(options: Any, totals: np.ndarray, random: np.random.Generator) -> Shares:
    """Clients take labels off shuffled decks, and each label is split evenly among its holders."""
    labels, each, clients = len(totals), options.per_client, options.clients
    if not each <= labels <= each * clients:
        raise InputError(
            f"data.partition.labels: the data has {labels:,} labels, so with {clients:,} clients "
            f"per_client must be from {-(-labels // clients):,} to {labels:,}; found {each:,}"
        )
    per_deck = -(-labels // each)
    decks = random.permuted(np.tile(np.arange(labels), (-(-clients // per_deck), 1)), axis=1)
    hands = decks[:, np.arange(per_deck * each) % labels].ravel()[: clients * each]
    holders = np.split(np.argsort(hands, kind="stable") // each, np.cumsum(np.bincount(hands))[:-1])
    return [
        (random.permutation(some), _evenly(total, len(some)))
        for some, total in zip(holders, totals, strict=True)
    ]


def permute(values: np.ndarray, sizes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Each value's image under the random permutation of `range(size)` that its key picks.

    A Feistel network, applied again until the result is in range (Black and Rogaway, 2002).
    """
    half = np.maximum((np.frexp(sizes - 1)[1] + 1) // 2, 2).astype(np.uint64)
    result, pending = values.astype(np.uint64), np.arange(len(values))
    while len(pending):
        bits, key = half[pending], keys[pending]
        mask = (np.uint64(1) << bits) - np.uint64(1)
        left, right = result[pending] >> bits, result[pending] & mask
        for step in range(_FEISTEL_ROUNDS):
            left, right = right, (left + randomness.mix(right + key + np.uint64(step << 56))) & mask
        result[pending] = moved = left << bits | right
        pending = pending[moved >= sizes[pending].astype(np.uint64)]
    return result.astype(np.int64)
