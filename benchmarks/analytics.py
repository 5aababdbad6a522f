"""Times a private grouped sum in fedbeam, from a sharded store, and in PipelineDP.

    python -m venv PEER && PEER/bin/pip install pipeline-dp==0.3.1 apache-beam pyarrow
    python benchmarks/analytics.py [CASE ...] [--clients 1000000] [--peer PEER/bin/python]

Each client has 10 rows, and there is a group for every 10 clients. Both libraries keep 4 groups
of a client, clamp its sum in each to [0, 100], and spend half of epsilon 1 on choosing groups by
their number of clients. fedbeam's noise is twice as large, as its neighbours replace a client.

Each case is a process of its own, timed whole, with its imports and the writing of its tables.
fedbeam also writes a row for each client, the exact answer, and the errors of ten draws.
"""

import argparse
import json
import pathlib
import shutil
import sys
import tempfile
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

EPSILON, DELTA, MAX_GROUPS, LINF = 1.0, 1e-6, 4, 100
QUERIES = {
    "fedbeam": "SELECT page, SUM(seconds) AS seconds FROM examples GROUP BY page",
    # The same answer from a query that is not vectorised, and so runs once for each client.
    "fedbeam-sqlite": "SELECT page, SUM(abs(seconds)) AS seconds FROM examples GROUP BY page",
}
PEERS = ("pipeline-dp-local", "pipeline-dp-beam")


def generate(folder: pathlib.Path, clients: int) -> None:
    """Half of the rows fall on all groups alike, and half mostly on a few."""
    rng, rows, groups = np.random.default_rng(0), 10 * clients, clients // 10
    skewed = (groups ** rng.random(rows)).astype(np.int64) - 1
    page = np.where(rng.random(rows) < 0.5, rng.integers(groups, size=rows), skewed)
    table = {
        "user": rng.permutation(rows) % clients,
        "page": pa.array([f"page-{index}" for index in range(groups)]).take(page),
        "seconds": rng.integers(60, size=rows),
    }
    pq.write_table(pa.table(table), folder / "rows.parquet")


def fedbeam(folder: pathlib.Path, case: str) -> None:
    from fedbeam.pipelines import simulate

    bounds = {"seconds": {"linf": LINF, "non_negative": True}}
    privacy = {"epsilon": EPSILON, "delta": DELTA, "max_groups": MAX_GROUPS, "bounds": bounds}
    analytics = {"client_sql": QUERIES[case], "group_by": "page", "sum": "seconds"}
    analytics["privacy"] = privacy
    simulate(
        {"seed": 0, "data": {"store": folder / "store"}, "analytics": analytics}, folder / case
    )
    assert "tensorflow" not in sys.modules


def read_rows(path: pathlib.Path) -> Iterator[tuple]:
    for batch in pq.ParquetFile(path).iter_batches():
        yield from zip(*batch.to_pydict().values(), strict=True)


def pipeline_dp(folder: pathlib.Path, case: str) -> None:
    import pipeline_dp as dp

    def aggregate(rows: object, backend: object) -> object:
        accountant = dp.NaiveBudgetAccountant(EPSILON, DELTA)
        parameters = dp.AggregateParams(
            metrics=[dp.Metrics.SUM],
            noise_kind=dp.NoiseKind.LAPLACE,
            max_partitions_contributed=MAX_GROUPS,
            max_contributions_per_partition=10,
            min_sum_per_partition=0,
            max_sum_per_partition=LINF,
            partition_selection_strategy=dp.PartitionSelectionStrategy.LAPLACE_THRESHOLDING,
        )
        extractors = dp.DataExtractors(
            privacy_id_extractor=lambda row: row[0],
            partition_extractor=lambda row: row[1],
            value_extractor=lambda row: row[2],
        )
        sums = dp.DPEngine(accountant, backend).aggregate(rows, parameters, extractors)
        accountant.compute_budgets()
        return sums

    def write(sums: list) -> None:
        (folder / case / "result").mkdir(parents=True)
        table = pa.Table.from_pylist([{"page": key, "seconds": row.sum} for key, row in sums])
        pq.write_table(table, folder / case / "result" / "result.parquet")

    if case == "pipeline-dp-local":
        write(list(aggregate(read_rows(folder / "rows.parquet"), dp.LocalBackend())))
        return
    import apache_beam as beam
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner

    with beam.Pipeline(FnApiRunner()) as pipeline:
        rows = pipeline | beam.Create([folder / "rows.parquet"]) | beam.FlatMap(read_rows)
        aggregate(rows, dp.BeamBackend()) | beam.combiners.ToList() | beam.Map(write)


def step(name: str, folder: pathlib.Path, clients: int) -> None:
    if name == "generate":
        generate(folder, clients)
    elif name == "shard":
        from fedbeam.pipelines import shard

        data = {"files": folder / "rows.parquet", "partition": {"column": "user"}}
        shard({"data": data}, folder / "store")
    else:
        (fedbeam if name in QUERIES else pipeline_dp)(folder, name)


def measure(python: str, name: str, folder: pathlib.Path, clients: int) -> dict[str, object]:
    import measuring  # The peer's Python runs this file too, and has no fedbeam.

    step = ["--step", name, "--folder", folder, "--clients", clients]
    usage = measuring.measure([python, __file__, *step])
    times = {"seconds": round(usage.seconds, 1), "cpu_seconds": round(usage.cpu_seconds, 1)}
    return {"case": name, "clients": clients, **times, "mb": round(usage.peak_mb)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"of {', '.join([*QUERIES, *PEERS])}")
    parser.add_argument("--clients", type=int, default=1_000_000)
    parser.add_argument("--peer", help="a Python that has PipelineDP")
    parser.add_argument("--folder", type=pathlib.Path, help="keeps the data and store for reuse")
    parser.add_argument("--step", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.step:
        step(args.step, args.folder, args.clients)
        return
    cases = args.cases or [*QUERIES, *(PEERS if args.peer else ())]
    if set(cases) - {*QUERIES, *(PEERS if args.peer else ())}:
        parser.error("unknown case, or one of PipelineDP's with no --peer")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.folder or pathlib.Path(scratch)).absolute() / str(args.clients)
        if not (folder / "store").exists():
            folder.mkdir(parents=True, exist_ok=True)
            measure(sys.executable, "generate", folder, args.clients)
            print(json.dumps(measure(sys.executable, "shard", folder, args.clients)), flush=True)
        for case in cases:
            shutil.rmtree(folder / case, ignore_errors=True)
            row = measure(
                args.peer if case in PEERS else sys.executable, case, folder, args.clients
            )
            row["groups_released"] = pq.read_table(folder / case / "result").num_rows
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
