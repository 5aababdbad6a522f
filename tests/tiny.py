"""A linear regression small enough to follow in NumPy, as a task."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

WEIGHTS = np.array([[0.5], [-0.25], [0.125]], np.float32)


def population(sizes, seed=0):
    """Client id -> (x, y)."""
    rng = np.random.default_rng(seed)
    features = [rng.normal(size=(size, 3)).astype(np.float32) for size in sizes]
    return {f"c{i:03d}": (x, x @ np.float32([1, 2, -1]) + 0.5) for i, x in enumerate(features)}


def write_table(path, clients):
    x = np.concatenate([x for x, _ in clients.values()])
    columns = {
        "user": [name for name, (_, y) in clients.items() for _ in y],
        "x": pa.FixedSizeListArray.from_arrays(x.ravel(), 3),
        "y": np.concatenate([y for _, y in clients.values()]),
    }
    pq.write_table(pa.table(columns), path)


def write_task(folder, clients, **sections):
    """Writes the data and the model, and returns the task. A section given is merged into it."""
    import keras

    folder.mkdir(parents=True, exist_ok=True)
    write_table(folder / "train.parquet", clients)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.set_weights([WEIGHTS, np.zeros(1)])
    model.save(folder / "linear.keras")
    task = {
        "data": {"files": str(folder / "train.parquet"), "partition": {"column": "user"}},
        "model": {
            "keras": str(folder / "linear.keras"),
            "features": "x",
            "label": "y",
            "loss": "mse",
        },
        "training": {
            "rounds": 3,
            "batch_size": 4,
            "shuffle": False,
            "client_optimizer": {"learning_rate": 0.05},
        },
    }
    return {"seed": 0} | task | {name: task.get(name, {}) | keys for name, keys in sections.items()}


def fedavg(clients, cohorts, rate=0.05, batch=4):
    """The kernel and bias, joined, after FedAvg over those cohorts."""
    server = np.append(WEIGHTS, 0).astype(np.float64)
    for cohort in filter(None, cohorts):
        trained = []
        for name in cohort:
            x, y = clients[name]
            x, local = np.column_stack([x, np.ones(len(y))]), server.copy()
            for start in range(0, len(y), batch):
                rows, labels = x[start : start + batch], y[start : start + batch]
                local -= rate * 2 * rows.T @ (rows @ local - labels) / len(labels)
            trained.append(local)
        server = np.average(trained, axis=0, weights=[len(clients[name][1]) for name in cohort])
    return server


def weights(run, round=None):
    state = run.state(round)
    return np.concatenate([state[n].ravel() for n in sorted(state) if n.startswith("model/")])


def assert_same_run(one, other):
    """The same bits in the state and in every table, but for the time taken."""
    assert {n: v.tobytes() for n, v in one.state().items()} == {
        n: v.tobytes() for n, v in other.state().items()
    }
    rows = [run.rounds.drop_columns("seconds").to_pylist() for run in (one, other)]
    assert rows[0] == rows[1]
    assert one.clients.equals(other.clients)
    assert one.evaluation.equals(other.evaluation)
