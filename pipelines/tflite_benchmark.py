"""`fedbeam bench-tflite`: the latency and the error of TFLite models on LiteRT."""

import logging
import os
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from fedbeam.core import files
from fedbeam.core.contracts.tables import read_part
from fedbeam.core.errors import InputError
from fedbeam.core.processes import guest
from fedbeam.core.tflite.benchmark import benchmark, row_path, write_row
from fedbeam.core.tflite.benchmark_files import BenchmarkSource, name_of

_log = logging.getLogger(__name__)


def bench_tflite(
    config: BenchmarkSource | Sequence[BenchmarkSource],
    output: str | os.PathLike[str],
    threads: int = 1,
    beam_flags: Sequence[str] = (),
) -> pa.Table:
    """Measures the latency and the error of TFLite models on LiteRT.

    Args:
        config: A TfliteBenchmarkConfig; the path of one, of an export's folder or of a .tflite
            file; or a list of these.
        output: The folder in whose `tflite/` each model gets a row.
        threads: For the interpreter.
        beam_flags: As for `simulate`.

    Returns:
        The models' rows.

    Raises:
        InputError: Some model cannot be run. The others' rows are written first.
    """
    sources: list[Any] = list(config) if isinstance(config, list | tuple) else [config]
    folder, names = output_folder(output), [name_of(source) for source in sources]
    if not sources:
        raise InputError("no model to benchmark was given")
    if len(set(names)) < len(names):
        raise InputError(f"{max(names, key=names.count)} is given twice")
    guest.call(_measure, sources, folder, threads, list(beam_flags))
    table = pa.concat_tables([read_part(row_path(folder, name)) for name in names])
    for row in table.to_pylist():
        _log.info("%s: %s", row["model"], _summary(row))
    return table


def output_folder(output: str | os.PathLike[str]) -> str:
    if files.stat(folder := files.absolute(output)):
        raise InputError(f"the output {folder} is a file, and must be a folder")
    return folder


def _summary(row: dict[str, Any]) -> str:
    text = (
        "median {latency_p50_ms:.3g} ms, 99th percentile {latency_p99_ms:.3g} ms, "
        "load {load_ms:.3g} ms, {model_bytes:,} bytes"
    )
    if row["total_error"] is not None:
        text += ", total error {total_error:.3g}, largest {max_error:.3g}"
    return text.format(**row)


def _measure(sources: list[Any], folder: str, threads: int, beam_flags: list[str]) -> None:
    if len(sources) == 1 and not beam_flags:  # Beam's import would take longer than the job.
        write_row(benchmark(sources[0], threads), folder)
    else:
        _run_on_beam(sources, folder, threads, beam_flags)


def _run_on_beam(sources: list[Any], folder: str, threads: int, beam_flags: Sequence[str]) -> None:
    import apache_beam as beam

    from fedbeam.pipelines.runners.beam_runner import BeamRunner
    from fedbeam.transforms.tflite import BenchmarkTflite

    def build(pipeline: beam.Pipeline) -> None:
        placed = [name_of(s) if isinstance(s, str | os.PathLike) else s for s in sources]
        rows, failed = pipeline | "Configs" >> beam.Create(placed) | BenchmarkTflite(threads)
        written = rows | "Write" >> beam.Map(write_row, folder)
        (
            failed
            | "GatherFailures" >> beam.combiners.ToList()
            | "Refuse" >> beam.Map(_refuse, beam.pvalue.AsList(written))
        )

    BeamRunner(beam_flags, folder).run("bench-tflite", build)


def _refuse(failures: list[str], written: list[None]) -> None:
    if failures:
        others = f" ({len(written)} other model(s) ran, and have their rows)" if written else ""
        raise InputError("; ".join(sorted(failures)) + others)
