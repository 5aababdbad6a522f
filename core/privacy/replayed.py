"""How exposed the busiest client of a file of cohorts is."""

import numpy as np

from fedbeam.core.sampling.replay import Cohorts


def _turns(cohorts: Cohorts) -> tuple[np.ndarray, np.ndarray]:
    """The client and the round of each turn, by client and then by round."""
    clients = cohorts.ids.dictionary_encode().indices.to_numpy()
    order = np.argsort(clients, kind="stable")
    round_of = np.repeat(np.arange(len(cohorts.offsets) - 1), np.diff(cohorts.offsets))
    return clients[order].astype(np.int64), round_of[order]


def limits(cohorts: Cohorts) -> tuple[int, int]:
    """The most turns that any client has, and the fewest rounds that any sits out between two."""
    clients, round_of = _turns(cohorts)
    gaps = np.diff(round_of)[np.diff(clients) == 0]
    return int(np.bincount(clients).max()), int(gaps.min()) - 1 if len(gaps) else 0


def squared_sensitivities(cohorts: Cohorts, tree: bool) -> np.ndarray:
    """The greatest of any client, after 0, 1, 2, ... of the file's rounds."""
    clients, round_of = _turns(cohorts)
    rounds = len(cohorts.offsets) - 1
    positions = np.arange(len(clients))
    first_positions = np.maximum.accumulate(np.where(np.diff(clients, prepend=-1), positions, 0))
    if not tree:
        worst = np.zeros(rounds + 1, np.int64)
        np.maximum.at(worst, round_of + 1, positions - first_positions + 1)
        return np.maximum.accumulate(worst)
    # A node adds the square of a client's participations in it, in the round that completes it.
    span = 2 * rounds + 1
    nodes = [
        np.unique(clients * span + (((round_of >> height) + 1) << height), return_counts=True)
        for height in range(rounds.bit_length())
    ]
    events, counts = (np.concatenate(part) for part in zip(*nodes, strict=True))
    order = np.argsort(events, kind="stable")
    (owners, ends), squares = np.divmod(events[order], span), counts[order] ** 2
    totals = np.cumsum(squares)
    totals -= np.maximum.accumulate(np.where(np.diff(owners, prepend=-1), totals - squares, 0))
    worst = np.zeros(span, np.int64)
    np.maximum.at(worst, ends, totals)
    return np.maximum.accumulate(worst[: rounds + 1])
