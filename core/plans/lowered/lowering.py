"""The lowered path: a block of a plan's clients in one call, on examples that are parsed once."""

import dataclasses

import numpy as np
import tensorflow as tf

from fedbeam.core.aggregation.dense import Term
from fedbeam.core.contracts.arrays import offsets_of
from fedbeam.core.contracts.computation import Tensors
from fedbeam.core.contracts.population import RECORD, Population
from fedbeam.core.contracts.tensors import Spec, misfit
from fedbeam.core.errors import InputError
from fedbeam.core.plans.client.whole_graph import Client
from fedbeam.core.plans.lowered import dissection
from fedbeam.core.plans.lowered.decoding import PASSED, SIZE
from fedbeam.core.plans.lowered.inlining import NotLoweredError
from fedbeam.core.plans.lowered.input_pipeline import require_end
from fedbeam.core.plans.server.protocol import Sums
from fedbeam.core.programs import runtime
from fedbeam.core.programs.block_runner import BlockInputs, BlockRunner, cause
from fedbeam.core.stores.cache import ExampleCache
from fedbeam.core.task.options.choice import PLAIN


@dataclasses.dataclass(frozen=True)
class Ran:
    """The clients of a block that ran to the end. Each array has a row for each of them."""

    positions: np.ndarray
    example_count: np.ndarray
    example_size_bytes: np.ndarray
    non_finite: np.ndarray
    sent: Tensors
    """Each uploaded number or, where there are no `sums`, every uploaded tensor."""
    sums: Sums | None


class Lowered:
    """Raises NotLoweredError. `download` is an example of those that it will be given.

    `turns` is how many clients the run will ask for in all.
    """

    def __init__(
        self,
        client: Client,
        specs: dict[str, Spec],
        terms: list[Term] | None,
        download: Tensors,
        population: Population,
        cache_bytes: int,
        turns: float,
    ) -> None:
        runtime.keep_freed_memory()
        self._terms = terms
        self._download = {name: Spec.of(value) for name, value in download.items()}
        self.download_bytes = sum(spec.nbytes for spec in self._download.values())
        self._program = dissection.PlanProgram(client, specs, terms)
        self.pipeline = self._program.pipeline
        self.population = population.select(self.pipeline.selector)
        self._cache = ExampleCache(
            self.population, [RECORD], self._program.decoder, cache_bytes, turns
        )
        self.runners = {
            "xla": BlockRunner(self._program, self.pipeline.batch_size or 1),
            PLAIN: BlockRunner(self._program),
        }

    def trace(self, runner: BlockRunner, download: Tensors) -> str | None:
        """Finds out now whether the graph can be rebuilt. Returns what keeps XLA from it."""
        none = np.zeros(0, np.int64)
        try:
            arrays, _ = self._program.decoder(self.population.read(none, [RECORD]).table)
            batches, _ = self.pipeline.batches(none, none, none)
            work = BlockInputs(download, _elements(arrays), batches, {dissection.SEED: none})
            runner.run(work)
            require_end(self.pipeline)  # Tracing has shown that the loop has no other way out.
            return runner.obstacle(work)
        except InputError:
            raise
        except (ValueError, TypeError, tf.errors.OpError) as error:
            raise NotLoweredError(
                f"it cannot be traced with fixed shapes: {cause(error)}"
            ) from error

    def accepts(self, download: Tensors) -> bool:
        return download.keys() == self._download.keys() and not misfit(self._download, download)

    def run(
        self, runner: BlockRunner, download: Tensors, clients: np.ndarray, seeds: np.ndarray
    ) -> Ran:
        """Leaves out each client that fails, or might: only the whole graph can say how."""
        examples = self._cache.get(clients)
        healthy = np.setdiff1d(np.arange(len(clients)), list(examples.failures))
        starts, counts, seeds = examples.starts[healthy], examples.counts[healthy], seeds[healthy]
        used, read = self.pipeline.batches(starts, counts, seeds, examples.arrays.get(PASSED))
        done = runner.run(
            BlockInputs(download, _elements(examples.arrays), used, {dissection.SEED: seeds})
        )
        kept = np.flatnonzero(done.rows.get(dissection.ACCEPTED, []))
        sizes = np.diff(offsets_of(examples.arrays[SIZE][read.rows])[offsets_of(read.sizes)])
        rows = {name: values[kept] for name, values in done.rows.items()}
        sums = None
        if self._terms is not None and len(kept):
            sums = Sums(dict(zip(self._terms, done.total, strict=True)), len(kept))
        return Ran(
            healthy[kept],
            read.sizes[kept],
            sizes[kept],
            rows.get(dissection.NON_FINITE, np.zeros(0, bool)),
            {
                n.removeprefix(dissection.SENT): v
                for n, v in rows.items()
                if n.startswith(dissection.SENT)
            },
            sums,
        )


def _elements(decoded: Tensors) -> Tensors:
    """What the dataset's elements are made of."""
    return {name: values for name, values in decoded.items() if name not in (SIZE, PASSED)}
