"""Decides which clients train, and which are scored."""

import numpy as np

from fedbeam.core import randomness
from fedbeam.core.contracts.population import Population
from fedbeam.core.contracts.resolved_task import ClientSplit, EvaluationSet, ResolvedTask
from fedbeam.core.contracts.seeds import whole_seed
from fedbeam.core.errors import InputError


def split_clients(
    task: ResolvedTask, population: Population, test_set: Population | None = None
) -> ClientSplit:
    """The same for the same seed and client ids. `test_set` holds `evaluation.files`, if any."""
    everyone, nobody = np.arange(len(population.ids)), np.arange(0)
    match task.evaluation_set:
        case EvaluationSet.NONE:
            return ClientSplit(population, everyone, nobody, None, nobody)
        case EvaluationSet.TRAINING_CLIENTS:
            return ClientSplit(population, everyone, nobody, population, everyone)
        case EvaluationSet.TEST_FILES:
            assert test_set is not None
            return ClientSplit(population, everyone, nobody, test_set, np.arange(len(test_set.ids)))
        case EvaluationSet.HELD_OUT_CLIENTS:
            is_held_out = _draw_held_out(task, population)
            training, held_out = everyone[~is_held_out], everyone[is_held_out]
            return ClientSplit(population, training, held_out, population, held_out)


def _draw_held_out(task: ResolvedTask, population: Population) -> np.ndarray:
    """A flag for each client. At least one is held out."""
    total, share = len(population.ids), task.settings.evaluation.held_out_clients
    count = max(1, round(share * total))
    if count >= total:
        raise InputError(
            f"evaluation.held_out_clients: {share} of {total} clients leaves none to train"
        )
    draws = randomness.client_bits(population.keys, whole_seed(task.settings), "held out")
    is_held_out = np.zeros(total, bool)
    is_held_out[np.argpartition(draws, count)[:count]] = True
    return is_held_out
