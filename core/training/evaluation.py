"""Scores the model on a test set or on held-out clients, who may first fine-tune it."""

import dataclasses

import numpy as np

from fedbeam.core import randomness
from fedbeam.core.features.cache import ExampleCache
from fedbeam.core.programs.batches import Batches, Reading
from fedbeam.core.rounds.computation import Conclusion, Setting, Tensors
from fedbeam.core.stores.arrays import offsets_of
from fedbeam.core.stores.population import Population
from fedbeam.core.training import paths
from fedbeam.core.training.local import LocalTraining
from fedbeam.core.training.phase import KerasPhase, Partial, Readers
from fedbeam.core.training.programs import ScoringProgram
from fedbeam.core.training.survey import Survey

_BATCH_FLOPS = 3e8
"""A larger batch is no faster, and its activations leave the cache."""
_MOST_BATCH = 256


class Evaluation(KerasPhase):
    name = "evaluation"
    non_finite = "its loss is not finite"

    def __init__(
        self,
        setting: Setting,
        population: Population,
        cache: ExampleCache,
        local: LocalTraining,
        survey: Survey,
    ) -> None:
        training, epochs = setting.task.training, setting.task.evaluation.fine_tune_epochs
        self._tuning = Reading(training.batch_size, epochs) if epochs else None
        usual = min(_BATCH_FLOPS / (1 + survey.flops), population.counts.mean(), _MOST_BATCH)
        self._scoring = Reading(training.batch_size if epochs else 1 + int(usual))
        flops = survey.flops * (1 + 3 * epochs)
        pads = survey.pads and not local.sparse
        demands = paths.Demands(self._scoring, population.counts, flops, pads)
        program = ScoringProgram(local, tunes=bool(epochs))
        super().__init__(setting, population, cache, local, program, demands, survey.columns)

    def conclude(self, state: Tensors, total: Partial | None, round: int) -> Conclusion:
        return Conclusion(state, self._scores(total))

    def _read(self, download: Tensors, readers: Readers) -> tuple[Batches, Tensors]:
        clients, starts, counts = readers.clients, readers.starts, readers.counts
        if not self._tuning:
            return self._scoring.batches(starts, counts), {}
        task, shuffles = self._task, self._task.training.shuffle
        # A client's examples are divided the same way in every round, and some are always scored.
        fixed = randomness.client_bits(self._population.keys[clients], task.seed, "fine-tuning")
        order = self._scoring.batches(starts, counts, fixed if shuffles else None).rows
        tuned = np.minimum(np.rint(counts * task.evaluation.fine_tune_share), counts - 1).astype(
            int
        )
        firsts = offsets_of(counts)[:-1]
        tuning = self._tuning.batches(firsts, tuned, readers.bits if shuffles else None)
        both = tuning.then(self._scoring.batches(firsts + tuned, counts - tuned))
        own = {"tuning_steps": tuning.steps.astype(np.int32)}
        return dataclasses.replace(both, rows=order[both.rows]), own
