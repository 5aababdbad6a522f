"""Benchmarks many TFLite models, each on whichever worker it reaches."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import apache_beam as beam

from fedbeam.core.errors import InputError
from fedbeam.core.tflite.benchmark import benchmark
from fedbeam.core.tflite.benchmark_files import BenchmarkSource


class Benchmarked(NamedTuple):
    rows: beam.PCollection
    """A dict for each model, with the columns of `core.tflite.benchmark.SCHEMA`."""
    failed: beam.PCollection
    """A message for each model that could not be run, which names it and the cause."""


class BenchmarkTflite(beam.PTransform):
    """From TfliteBenchmarkConfigs, or paths of configs or of .tflite files, to their figures.

    A worker process runs one model at a time.

    Args:
        threads: For the interpreter.
    """

    def __init__(self, threads: int = 1) -> None:
        super().__init__()
        self._threads = threads

    def expand(self, configs: beam.PCollection) -> Any:
        """Returns Benchmarked, which Beam warns of if it is given as a type hint."""
        results = (
            configs
            | "Spread" >> beam.Reshuffle()
            | "Run" >> beam.FlatMap(_run, self._threads).with_outputs("failed", main="rows")
        )
        return Benchmarked(results.rows, results.failed)


def _run(source: BenchmarkSource, threads: int) -> Iterator[Any]:
    try:
        yield benchmark(source, threads)
    except InputError as error:
        yield beam.pvalue.TaggedOutput("failed", str(error))
