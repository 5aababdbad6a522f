"""Scores the model on a test set or on held-out clients, who may first fine-tune it."""

import dataclasses

import numpy as np

from fedbeam.core import randomness
from fedbeam.core.contracts.arrays import offsets_of
from fedbeam.core.contracts.computation import Conclusion, RunContext, Tensors
from fedbeam.core.contracts.population import Population
from fedbeam.core.programs.batches import Batches, Batching
from fedbeam.core.stores.cache import ExampleCache
from fedbeam.core.training import paths
from fedbeam.core.training.keras_phase import BlockClients, BlockSums, KerasPhase
from fedbeam.core.training.keras_programs import ScoringProgram
from fedbeam.core.training.local import LocalTraining
from fedbeam.core.training.probing import ModelFacts

_BATCH_FLOPS = 3e8
"""A larger batch is no faster, and its activations leave the cache."""
_MOST_BATCH = 256


class EvaluationPhase(KerasPhase):
    name = "evaluation"
    non_finite = "its loss is not finite"

    def __init__(
        self,
        context: RunContext,
        population: Population,
        cache: ExampleCache,
        local: LocalTraining,
        survey: ModelFacts,
    ) -> None:
        training, epochs = context.task.training, context.task.evaluation.fine_tune_epochs
        self._tuning = Batching(training.batch_size, epochs) if epochs else None
        usual = min(_BATCH_FLOPS / (1 + survey.flops), population.counts.mean(), _MOST_BATCH)
        self._scoring = Batching(training.batch_size if epochs else 1 + int(usual))
        flops = survey.flops * (1 + 3 * epochs)
        pads = survey.pads and not local.sparse
        demands = paths.CostModel(self._scoring, population.counts, flops, pads)
        program = ScoringProgram(local, tunes=bool(epochs))
        super().__init__(context, population, cache, local, program, demands, survey.columns)

    def conclude(self, state: Tensors, total: BlockSums | None, round: int) -> Conclusion:
        return Conclusion(state, self._scores(total))

    def _read(self, download: Tensors, readers: BlockClients) -> tuple[Batches, Tensors]:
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
