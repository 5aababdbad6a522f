"""Times the report of a run with ten million client rows.

python benchmarks/report.py [--rounds 1000] [--cohort 10000] [--clients 1000000]
"""

import argparse
import json
import os
import pathlib
import sys
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from measuring import apart, measure

from fedbeam.core.contracts import tables
from fedbeam.core.contracts.outcomes import Outcomes
from fedbeam.protos.fl_runner_pb2 import FLRunnerResult

ROUNDS_PER_PART = 100


def write_run(folder: pathlib.Path, rounds: int, cohort: int, clients: int) -> None:
    """Tables as a run writes them. It has no store, so client sizes need one more pass."""
    rng = np.random.default_rng(0)
    ids = pa.array(np.strings.add("user-", np.arange(clients).astype(str)))
    counts = 1 + rng.lognormal(3, 1, clients).astype(int)
    for table in ("rounds", "clients"):
        (folder / table).mkdir()
    for first in range(1, rounds + 1, ROUNDS_PER_PART):
        rows, turns = [], []
        for round in range(first, min(first + ROUNDS_PER_PART, rounds + 1)):
            chosen = rng.choice(clients, cohort, replace=False)
            loss = rng.gamma(4, 0.1 + 1 / np.sqrt(round), cohort)
            metrics = {"loss": loss, "accuracy": np.exp(-loss)}
            outcomes = Outcomes.success(chosen, counts[chosen], 80 * counts[chosen], metrics)
            outcomes.fail(rng.random(cohort) < 0.1, 0, "dropped out")
            cause = f"example {round}: column 'x' has a missing value"
            outcomes.fail(rng.random(cohort) < 0.01, FLRunnerResult.TENSORFLOW_ERROR, cause)
            means = {name: values.mean() for name, values in metrics.items()}
            rows.append({"round": round, "seconds": 0.1, **outcomes.totals(), **means})
            turns.append((round, outcomes, {}))
        part = f"part-{first:08d}.parquet"
        pq.write_table(tables.rounds_table(rows), folder / "rounds" / part)
        pq.write_table(tables.clients_table(ids, turns), folder / "clients" / part)
    record = {"format_version": 1, "status": "finished", "message": "", "round": rounds, "seed": 0}
    record |= {"task": {"training": {"rounds": rounds}}, "store": str(folder / "store")}
    record |= {"privacy": None, "thresholds": [], "versions": {}}
    (folder / "run.json").write_text(json.dumps(record))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("--cohort", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=1_000_000)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        apart(write_run, pathlib.Path(folder), given.rounds, given.cohort, given.clients)
        code = "import sys; from fedbeam.pipelines import report; report(sys.argv[1])"
        usage = measure([sys.executable, "-c", code, folder])
        size = os.path.getsize(os.path.join(folder, "report.html"))
    print(
        f"{given.rounds * given.cohort:,} client rows: {usage.seconds:.1f} s with imports, "
        f"{size / 1e3:.0f} kB page, {usage.peak_mb:.0f} MB peak memory"
    )


if __name__ == "__main__":
    main()
