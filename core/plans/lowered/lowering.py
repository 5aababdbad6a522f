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
from fedbeam.core.plans.lowered import plan_program
from fedbeam.core.plans.lowered.decoding import PASSED, SIZE
from fedbeam.core.plans.lowered.inlining import NotLoweredError
from fedbeam.core.plans.lowered.input_pipeline import require_end
from fedbeam.core.plans.server.protocol import Sums
from fedbeam.core.processes import allocator
from fedbeam.core.programs.block_runner import BlockInputs, BlockRunner, cause
from fedbeam.core.stores.cache import ExampleCache
from fedbeam.core.task.options.choice import PLAIN


@dataclasses.dataclass(frozen=True)
class LoweredResult:
    """The clients of a block that ran to the end. Each array has a row for each of them."""

    positions: np.ndarray
    example_count: np.ndarray
    example_size_bytes: np.ndarray
    non_finite: np.ndarray
    uploaded: Tensors
    """The scalar uploads or, where there are no `sums`, every uploaded tensor."""
    sums: Sums | None


class LoweredClient:
    """A plan's client phase, rebuilt as a program that runs a block of clients in one call.

    It is traced for downloads with the dtypes and shapes of `download`. For `specs` and `terms`,
    see PlanProgram. `expected_clients` is how many clients the run will draw in all, counting
    repeats, and guides the cache. Raises NotLoweredError.
    """

    def __init__(
        self,
        client: Client,
        specs: dict[str, Spec],
        terms: list[Term] | None,
        download: Tensors,
        population: Population,
        cache_bytes: int,
        expected_clients: float,
    ) -> None:
        allocator.keep_freed_memory()
        self._terms = terms
        self.sums_uploads = terms is not None
        self._download = {name: Spec.of(value) for name, value in download.items()}
        self.download_bytes = sum(spec.nbytes for spec in self._download.values())
        self._program = plan_program.PlanProgram(client, specs, terms)
        self.pipeline = self._program.pipeline
        self.population = population.select(self.pipeline.selector)
        self._cache = ExampleCache(
            self.population, [RECORD], self._program.decoder, cache_bytes, expected_clients
        )
        self.runners = {
            "xla": BlockRunner(self._program, self.pipeline.batch_size or 1),
            PLAIN: BlockRunner(self._program),
        }

    def trace(self, runner: BlockRunner, download: Tensors) -> str | None:
        """Traces the program, or raises NotLoweredError. Returns any obstacle to XLA."""
        no_clients = np.zeros(0, np.int64)
        try:
            arrays, _ = self._program.decoder(self.population.read(no_clients, [RECORD]).table)
            batches, _ = self.pipeline.batches(no_clients, no_clients, no_clients)
            work = BlockInputs(
                download, _element_arrays(arrays), batches, {plan_program.SEED: no_clients}
            )
            runner.run(work)
            require_end(self.pipeline)  # Tracing has shown that the loop has no other way out.
            return runner.why_not_compiled(work)
        except InputError:
            raise
        except (ValueError, TypeError, tf.errors.OpError) as error:
            raise NotLoweredError(
                f"it cannot be traced with fixed shapes: {cause(error)}"
            ) from error

    def accepts(self, download: Tensors) -> bool:
        """Whether a download has the names, dtypes and shapes that the program is traced for."""
        return download.keys() == self._download.keys() and not misfit(self._download, download)

    def run(
        self, runner: BlockRunner, download: Tensors, clients: np.ndarray, seeds: np.ndarray
    ) -> LoweredResult:
        """Runs the clients, leaving out each that fails or might.

        The caller runs those on the whole graph, which gives the outcome that a device would
        report.
        """
        examples = self._cache.get(clients)
        decodable = np.setdiff1d(np.arange(len(clients)), list(examples.failures))
        starts, counts, seeds = (
            examples.starts[decodable],
            examples.counts[decodable],
            seeds[decodable],
        )
        used, read = self.pipeline.batches(starts, counts, seeds, examples.arrays.get(PASSED))
        result = runner.run(
            BlockInputs(
                download, _element_arrays(examples.arrays), used, {plan_program.SEED: seeds}
            )
        )
        accepted = np.flatnonzero(result.rows.get(plan_program.ACCEPTED, []))
        sizes = np.diff(offsets_of(examples.arrays[SIZE][read.rows])[offsets_of(read.sizes)])
        rows = {name: values[accepted] for name, values in result.rows.items()}
        sums = None
        if self._terms is not None and len(accepted):
            sums = Sums(dict(zip(self._terms, result.total, strict=True)), len(accepted))
        return LoweredResult(
            decodable[accepted],
            read.sizes[accepted],
            sizes[accepted],
            rows.get(plan_program.NON_FINITE, np.zeros(0, bool)),
            {
                name.removeprefix(plan_program.UPLOADED): values
                for name, values in rows.items()
                if name.startswith(plan_program.UPLOADED)
            },
            sums,
        )


def _element_arrays(decoded: Tensors) -> Tensors:
    """The decoded arrays that make up the dataset's elements."""
    return {name: values for name, values in decoded.items() if name not in (SIZE, PASSED)}
