"""Random partitions of examples among clients.

A partition is drawn from the labels' counts alone, and says which client gets the i-th example of
each label. So any worker can place its rows, however the files were cut.
"""

import dataclasses
import math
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

LabelCounts = list[tuple[np.ndarray, np.ndarray]]
"""For each label: the clients that get some of it, and how many examples each gets."""


@dataclasses.dataclass(frozen=True)
class Assignment:
    """Which client gets each example.

    The examples are ordered by label, and shuffled within each label. That order is cut into
    segments, and each segment goes to one client.

    Attributes:
        totals: The number of examples with each label.
        ends: Where each segment ends.
        owners: The client of each segment.
        seed: Decides the shuffle.
    """

    totals: np.ndarray
    ends: np.ndarray
    owners: np.ndarray
    seed: int

    def clients(self, labels: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """The client of each example, given its label and how many of that label precede it."""
        keys = randomness.client_bits(labels.astype(np.uint64), self.seed, "partition")
        places = arrays.offsets_of(self.totals)[labels] + permute(ranks, self.totals[labels], keys)
        return self.owners[np.searchsorted(self.ends, places, side="right")]


def draw(kind: str, options: Any, totals: np.ndarray, seed: int) -> Assignment:
    """Draws a partition. `options` is the message at `data.partition.<kind>`.

    `totals` has each label's count, or just the number of examples if the kind ignores labels.
    """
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
    allocate = {"iid": _iid, "uneven": _uneven, "dirichlet": _dirichlet, "labels": _labels}[kind]
    by_label = allocate(options, totals, randomness.stream(seed, "partition", kind))
    owners, counts = map(np.concatenate, zip(*by_label, strict=True))
    return Assignment(totals, np.cumsum(counts), owners, seed)


def _split_evenly(total: int, parts: int) -> np.ndarray:
    return total // parts + (np.arange(parts) < total % parts)


def _split_in_proportion(total: int, weights: np.ndarray) -> np.ndarray:
    running = np.cumsum(weights)
    return np.diff(np.rint(running / running[-1] * total).astype(np.int64), prepend=0)


def _iid(options: Any, totals: np.ndarray, rng: np.random.Generator) -> LabelCounts:
    return [(np.arange(options.clients), _split_evenly(totals[0], options.clients))]


def _uneven(options: Any, totals: np.ndarray, rng: np.random.Generator) -> LabelCounts:
    logs = rng.normal(0, options.sigma, options.clients)
    spare = totals[0] - options.min_examples * options.clients
    counts = options.min_examples + _split_in_proportion(spare, np.exp(logs - logs.max()))
    return [(np.arange(options.clients), counts)]


def _dirichlet(options: Any, totals: np.ndarray, rng: np.random.Generator) -> LabelCounts:
    """Li et al., "Federated Learning on Non-IID Data Silos" (2022), distribution-based skew.

    Full clients are left out of the draw, where the paper's code zeroes their shares after it.
    The distribution is the same, and the shares can never all be zero.
    """
    draws = int(
        np.clip(_MAX_DRAWN_SHARES // (len(totals) * (options.clients + 200)), 1, _MAX_DRAWS)
    )
    all_clients, mean_size = np.arange(options.clients), totals.sum() / options.clients
    for _ in range(draws):
        sizes, by_label = np.zeros(options.clients, np.int64), []
        for total in totals:
            candidates = np.flatnonzero(sizes < mean_size) if options.balance else all_clients
            counts = _split_in_proportion(
                total, rng.dirichlet(np.full(len(candidates), options.alpha))
            )
            sizes[candidates] += counts
            by_label.append((candidates[counts > 0], counts[counts > 0]))
        if sizes.min() >= options.min_examples:
            return by_label
    raise InputError(
        f"data.partition.dirichlet: none of {draws:,} draws gave every client "
        f"{options.min_examples:,} examples; raise alpha, or lower min_examples or clients"
    )


def _labels(options: Any, totals: np.ndarray, rng: np.random.Generator) -> LabelCounts:
    """Gives each client `per_client` labels, and splits each label evenly among its clients.

    Clients take their labels in turn from shuffles of all labels, so that every label is used.
    """
    labels, per_client, clients = len(totals), options.per_client, options.clients
    if not per_client <= labels <= per_client * clients:
        raise InputError(
            f"data.partition.labels: the data has {labels:,} labels, so with {clients:,} clients "
            f"per_client must be from {math.ceil(labels / clients):,} to {labels:,}; "
            f"found {per_client:,}"
        )
    clients_per_shuffle = math.ceil(labels / per_client)
    shuffles = rng.permuted(
        np.tile(np.arange(labels), (math.ceil(clients / clients_per_shuffle), 1)), axis=1
    )
    client_labels = shuffles[:, np.arange(clients_per_shuffle * per_client) % labels].ravel()[
        : clients * per_client
    ]
    holders = np.split(
        np.argsort(client_labels, kind="stable") // per_client,
        np.cumsum(np.bincount(client_labels))[:-1],
    )
    return [
        (rng.permutation(label_holders), _split_evenly(total, len(label_holders)))
        for label_holders, total in zip(holders, totals, strict=True)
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
