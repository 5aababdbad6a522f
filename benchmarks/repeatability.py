"""Checks that one task gives the same bits however it is run, and however often it is killed.

python benchmarks/repeatability.py [modes] [kills]
"""

import argparse
import hashlib
import json
import pathlib
import random
import subprocess
import sys
import tempfile
import time

import pyarrow.parquet as pq

from fedbeam.core.results.run import Run
from fedbeam.core.synthetic import synthetic

FEDBEAM = pathlib.Path(sys.executable).with_name("fedbeam")
MODES = [
    ("in_memory", 1),
    *(("multi_threading", workers) for workers in (1, 2, 3, 4)),
    *(("multi_processing", workers) for workers in (1, 2, 3, 4)),
]


def write_task(folder: pathlib.Path) -> pathlib.Path:
    import keras

    pq.write_table(synthetic(clients=300)[1], folder / "train.parquet")
    layers = [keras.layers.Dense(64, "relu"), keras.layers.Dropout(0.1), keras.layers.Dense(10)]
    keras.Sequential([keras.Input((60,)), *layers]).save(folder / "model.keras")
    loss = {"name": "sparse_categorical_crossentropy", "from_logits": True}
    task = {
        "seed": 0,
        "data": {"files": "train.parquet", "partition": {"column": "user"}, "store": "store"},
        "model": {"keras": "model.keras", "features": "x", "label": "y", "loss": loss},
        "training": {"clients_per_round": 100, "server_optimizer": {"name": "adam"}},
        "privacy": {"clip_norm": 1, "noise_multiplier": 1, "adaptive_clip": {}},
        "evaluation": {"every": 2, "held_out_clients": 0.1},
        "execution": {"checkpoint_seconds": 0.01},
    }
    (folder / "task.yaml").write_text(json.dumps(task))
    return folder / "task.yaml"


def launch(task: pathlib.Path, name: str, rounds: int, *flags: str) -> subprocess.Popen[bytes]:
    command = [FEDBEAM, "run", task, "--output", task.with_name(name), *flags]
    command += ["--set", f"training.rounds={rounds}"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)


def finish(task: pathlib.Path, name: str, rounds: int, *flags: str) -> str:
    """Runs to the end, and returns a digest of the state and the tables."""
    process = launch(task, name, rounds, *flags)
    _, log = process.communicate()
    if process.returncode:
        sys.exit(log.decode())
    run = Run(task.with_name(name))
    tables = [run.rounds.drop_columns("seconds"), run.clients, run.evaluation]
    digest = hashlib.sha256(repr([table.to_pydict() for table in tables]).encode())
    for tensor in run.state().values():
        digest.update(tensor.tobytes())
    return digest.hexdigest()[:16]


def modes(task: pathlib.Path) -> set[str]:
    digests = set()
    for placement, some in ("fan_out", MODES), ("in_worker", MODES[::4]):
        for mode, workers in some:
            flags = [f"--direct_running_mode={mode}", f"--direct_num_workers={workers}"]
            name = f"{placement}-{mode}-{workers}"
            digest = finish(task, name, 4, *flags, f"--set=execution.placement={placement}")
            digests.add(digest)
            print(f"{name:32} {digest}", flush=True)
    return digests


def kills(task: pathlib.Path, count: int = 20, rounds: int = 400) -> set[str]:
    def committed() -> int:
        return Run(folder).record["round"] if (folder / "run.json").exists() else 0

    folder, rng = task.with_name("killed"), random.Random(0)
    for number in range(count):
        done, placement = committed(), rng.choice(["in_worker", "in_worker", "fan_out"])
        process = launch(task, "killed", rounds, f"--set=execution.placement={placement}")
        while process.poll() is None and committed() == done:
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.3))
        if process.poll() is not None:
            sys.exit(f"the run ended before kill {number + 1}: {process.communicate()[1].decode()}")
        process.kill()
        process.communicate()
        print(f"killed {placement} after round {committed()}", flush=True)
    return {finish(task, "killed", rounds), finish(task, "unbroken", rounds)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = {"modes": modes, "kills": kills}
    parser.add_argument("checks", nargs="*", default=list(known))
    checks = parser.parse_args().checks
    if unknown := set(checks) - set(known):
        parser.error(f"there is no check {unknown.pop()}")
    with tempfile.TemporaryDirectory() as scratch:
        task = write_task(pathlib.Path(scratch))
        for name in checks:
            if len(digests := known[name](task)) > 1:
                sys.exit(f"{name}: the results differ: {digests}")
            print(f"{name}: identical")


if __name__ == "__main__":
    main()
