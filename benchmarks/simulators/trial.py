"""A peer's run of one workload: its inputs and its clock. This needs only NumPy.

Each runner is started as `PYTHON run_PEER.py WORKLOAD_FOLDER RESULT.npz`.
"""

import pathlib
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np


class Trial:
    def __init__(self, folder: str | None = None) -> None:
        self.folder = pathlib.Path(folder or sys.argv[1])
        with np.load(self.folder / "weights.npz") as weights:
            self.names, self.weights = list(weights), list(weights.values())
        with np.load(self.folder / "arrays.npz") as arrays:
            self.network: str = arrays["network"].item()
            self.batch_size: int = arrays["batch_size"].item()
            self.learning_rate: float = arrays["learning_rate"].item()
            self.cohorts: list[list[int]] = arrays["cohorts"].tolist()
            self.sizes: np.ndarray = arrays["sizes"]
        self._began: float | None = None
        self._seconds: list[float] = []
        self._kept: dict[str, np.ndarray] = {}

    def clients(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The features and labels of each."""
        with np.load(self.folder / "arrays.npz") as arrays:
            xs, ys = (np.split(arrays[name], self.sizes.cumsum()[:-1]) for name in "xy")
        scaled = (x / np.float32(255) if x.dtype == np.uint8 else x for x in xs)
        return list(zip(scaled, ys, strict=True))

    def tick(self, weights: Callable[[], Iterable[Any]]) -> None:
        """Call it before the first round and after each. The last call writes the result."""
        if self._began is not None:
            self._seconds.append(time.perf_counter() - self._began)
        done, rounds = len(self._seconds), len(self.cohorts)
        if done == 1:
            print(f"Round 1 of {rounds}", flush=True)
            self._kept["first"] = _flat(weights())
        if done == rounds:
            np.savez(sys.argv[2], seconds=self._seconds, last=_flat(weights()), **self._kept)
        self._began = time.perf_counter()


def _flat(weights: Iterable[Any]) -> np.ndarray:
    return np.concatenate([np.ravel(weight) for weight in weights])
